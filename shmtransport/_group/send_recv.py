"""A group's `send` and `recv`, in both blocking and posted (non-blocking) forms.

A message starts with the name of its dtype, so that the receiver can detect a mismatch.
"""

from __future__ import annotations

import contextlib
import functools
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shmtransport._errors import MismatchError
from shmtransport._group.buffers import DTYPE_BYTES, as_bytes, dtype_of
from shmtransport._group.p2p.frames import ANNOUNCED_FROM_BYTES, USER, ReceivedMessage
from shmtransport._group.p2p.in_place import Destination
from shmtransport._group.p2p.matching import Key
from shmtransport._group.p2p.router import PostedReceive
from shmtransport._group.state import GroupState
from shmtransport._options import Deadline, whole_number
from shmtransport._os.tasks import Task

if TYPE_CHECKING:
    from shmtransport._native import Buffer

_SMALL_BYTES = 64 << 10
_DTYPE = struct.Struct(f"{DTYPE_BYTES}s")


class Receive:
    """A receive whose arguments have been checked. It calls `on_filled` once the buffer is full."""

    def __init__(
        self,
        state: GroupState,
        buffer: Buffer,
        source: int | None,
        tag: int,
        dtype: str | None,
        on_filled: Callable[[], object] = object,
    ) -> None:
        self._state = state
        self._target = as_bytes(buffer, writable=True)
        self._dtype = dtype_of(dtype, buffer)
        source = None if source is None else _rank(state, "source", source)
        self._key: Key = USER, _tag(tag), source
        self._on_filled = on_filled

    def run(self, timeout: float | None) -> int:
        """Wait for the message, and return its sender. A timeout or Ctrl-C loses nothing."""
        router = self._state.router
        sender = router.receive(self._key, self._unpack, Deadline(timeout), self._destination())
        if sender is None:
            raise self.timeout_error()
        return sender

    def post(self, task: Task[int]) -> Callable[[], bool] | None:
        """Post the receive without waiting. `task` finishes with the sender's rank.

        If no message was there yet, return a function that cancels the receive, and says
        whether it was in time.
        """
        router = self._state.router
        entry = router.post(self._key, PostedReceive(task, self._unpack, self._destination()))
        return entry and functools.partial(router.cancel, entry)

    def _destination(self) -> Destination | None:
        # With no source, another rank's message could be copied in while the buffer is half full.
        if len(self._target) < ANNOUNCED_FROM_BYTES or self._key[2] is None:
            return None
        return Destination(_DTYPE.pack(self._dtype.encode()), self._target)

    def timeout_error(self) -> TimeoutError:
        """Return the error for a message that has not arrived in time."""
        _, tag, source = self._key
        sender = "any rank" if source is None else self._state.router.names[source]
        return TimeoutError(f"timed out: no message with tag {tag} came from {sender}")

    def _unpack(self, message: ReceivedMessage) -> int:
        data = message.content[_DTYPE.size :] if message.data is None else message.data
        sent = len(data), _DTYPE.unpack_from(message.content)[0].rstrip(b"\0").decode()
        if sent != (wanted := (len(self._target), self._dtype)):
            names = self._state.router.names
            raise MismatchError(
                f"the ranks disagree: {names[message.source]} sent {sent[0]} bytes of {sent[1]}, "
                f"and {names[self._state.rank]} takes {wanted[0]} bytes of {wanted[1]}"
            )
        if data is not self._target:
            self._target[:] = data
        self._on_filled()
        return message.source


class Send:
    """A send whose arguments have been checked. It keeps `owner`, which backs the buffer, alive."""

    def __init__(
        self,
        state: GroupState,
        buffer: Buffer,
        to: int,
        tag: int,
        dtype: str | None,
        owner: object = None,
    ) -> None:
        self._state = state
        self._data, self._owner = as_bytes(buffer), owner
        self._to, self._tag = _rank(state, "to", to), _tag(tag)
        self._header = _DTYPE.pack(dtype_of(dtype, buffer).encode())

    def run(self) -> None:
        """Send, after any posted sends to that rank. After a timeout or Ctrl-C, nothing arrives."""
        state, deadline = self._state, Deadline(self._state.timeout)
        if self._to in state.send_queues and not state.send_queues[self._to].await_idle(deadline):
            raise TimeoutError(
                f"timed out: {state.router.names[self._to]} has not taken every message"
            )
        self._send(deadline)

    def post(self) -> Task[Any]:
        """Send without waiting for free space. The buffer is in use until the task is done."""
        send_queue, task = self._state.send_queues[self._to], Task[Any]()
        if not send_queue.jobs and len(self._data) <= _SMALL_BYTES:
            with contextlib.suppress(TimeoutError):
                self._send(Deadline(0))
                task.run(object)
                return task
        self._state.router.check_open()
        return send_queue.submit(lambda: self._send(Deadline(self._state.timeout)), task)

    def _send(self, deadline: Deadline) -> None:
        self._state.router.send(self._to, USER, self._tag, deadline, self._header, self._data)
        self._state.count_sent(self._to, len(self._data))


def _rank(state: GroupState, name: str, rank: int) -> int:
    return whole_number(name, rank, 0, len(state.router.names) - 1)


def _tag(tag: int) -> int:
    return whole_number("tag", tag, -(1 << 63), (1 << 63) - 1)
