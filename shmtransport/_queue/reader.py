"""A reader's end of a queue, and its side of the handshake."""

import contextlib
import dataclasses
import functools
import os
import socket
from collections.abc import Iterable
from typing import Any

from shmtransport._errors import PeerDiedError, TransportError
from shmtransport._net.sockets import adopt
from shmtransport._options import Deadline, Options, make_options
from shmtransport._os import cgroup, segments
from shmtransport._os.forks import no_fork
from shmtransport._os.waiting import WaitLogger
from shmtransport._pipe.connect import connect_to_listening
from shmtransport._pipe.negotiation import authenticated, select_transport
from shmtransport._protocol.handshake import Role
from shmtransport._queue.errors import QueuePipe, failure
from shmtransport._queue.handle import Handle, Reader, side_of, spec_of
from shmtransport._queue.registration import candidates_for, fallback_pipe

_CONNECT_SECONDS = 60.0
# Once connected, wait much longer: a slow handshake may only mean that a process is stopped.
_JOIN_SECONDS = 1800.0
_BUSY_POLL_SECONDS = 0.01
_MAX_BUSY_POLL_SECONDS = 0.025  # the core's SHMT_CHECK_INTERVAL, after which any wait sleeps


class ViaFallbackError(Exception):
    """The ring held an empty marker, so the message itself comes over the socket fallback."""


class ReaderEnd(QueuePipe):
    """The pipe from the writer, which is a shared ring or a socket.

    No pickle is empty, so empty messages serve as markers. The first says that all readers have
    joined. Any later one says that the next message comes over the socket `fallback`. `is_direct`
    is true while neither is awaited, and lets `dequeue` skip `receive`.

    The state is derived from the two pipes' message counts. The C core keeps those, so Ctrl-C
    cannot make them wrong.
    """

    is_direct = False
    reader: Reader
    fallback: QueuePipe | None = None
    _counts_awaiting_fallback: tuple[int, int] | None = None

    # `end[timeout]` receives an object. Python runs no signal handler after a subscript, so this
    # protects the result as `call_last` does, without the cost of that call.
    __getitem__ = QueuePipe._recv_object

    def _counts(self) -> tuple[int, int]:
        """Return the messages received here and on the fallback, whose own marker always counts."""
        by_fallback = self.fallback.stats.messages_received if self.fallback else 0
        return self.stats.messages_received, max(by_fallback, 1)

    def _load(self, message: Any) -> Any:
        """Unpickle a message for the C core, which handles plain pickles by itself."""
        if memoryview(message):
            return super()._load(message)
        direct, by_fallback = self._counts()
        self.is_direct, self._counts_awaiting_fallback = False, (direct + 1, by_fallback)
        raise ViaFallbackError

    def wait_until_ready(self, timeout: float | None) -> None:
        """Wait for the marker that says that all readers have joined."""
        if not self.stats.messages_received:
            cause = f"{self.peer} still waits for other readers to join"
            if not WaitLogger(lambda: cause).during(self._receive_ready, Deadline(timeout)):
                raise TimeoutError(f"timed out: {cause}")

    def _receive_ready(self, timeout: float) -> bool:
        deadline = Deadline(timeout)
        try:
            self.recv(timeout)
        except TimeoutError:
            if not deadline.passed:  # then a signal handler raised this error
                raise
            return False
        return True

    def receive(self, deadline: Deadline) -> Any:
        """Return the next object, from whichever pipe it comes over."""
        self.wait_until_ready(deadline.left())
        if self._counts() != self._counts_awaiting_fallback:
            self.is_direct = True
            try:
                return self.recv_object(deadline.left())
            except ViaFallbackError:
                pass
        if not self.fallback:
            raise failure("corrupt", self.peer)
        if not self.fallback.stats.messages_received:  # it starts with an empty message too
            self.fallback.recv(deadline.left())
        return self.fallback.recv_object(deadline.left())

    def is_readable(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether a message or an error is there to receive."""
        if not self.is_direct:
            if self._counts() == self._counts_awaiting_fallback:
                return True
            if not self.stats.messages_received and self.poll(seconds):
                self.wait_until_ready(0)
        return self.poll(seconds) and bool(self.stats.messages_received)

    def disconnect(self, *, finished: bool) -> None:
        """Close both pipes. Unless `finished`, the writer gets PeerDiedError."""
        for pipe in filter(None, (self, self.fallback)):
            with contextlib.suppress(TransportError, TimeoutError):  # a reader has nothing to lose
                pipe._close(0, finished)
        # A writer that was killed during the handshake leaves its segment in /dev/shm.
        if self.transport == "shm-posix":
            segments.reclaim_orphans()


def busy_poll_seconds(given: float | None) -> float:
    """Check the argument `busy_poll`, or work out its default."""
    source = "busy_poll" if given is not None else "SHMTRANSPORT_BUSY_POLL"
    value = given if given is not None else os.environ.get(source, "").strip()
    if value == "":  # under a CPU quota, polling would use up time that the program needs
        return 0.0 if cgroup.usable_cpus() < len(os.sched_getaffinity(0)) else _BUSY_POLL_SECONDS
    with contextlib.suppress(ValueError):
        if 0 <= float(value) <= _MAX_BUSY_POLL_SECONDS:
            return float(value)
    raise ValueError(f"{source} must be from 0 to {_MAX_BUSY_POLL_SECONDS} seconds, not {value!r}")


def join(
    handle: Handle, rank: int, transports: Iterable[str] | None, busy_poll: float
) -> ReaderEnd:
    """Connect to the writer that `handle` names, and run the handshake as that rank."""
    options = make_options(transports).with_secret(handle._authkey)
    deadline = Deadline(_CONNECT_SECONDS)

    async def run_handshake(sock: socket.socket) -> ReaderEnd:
        deadline.restart(_JOIN_SECONDS)
        return await _handshake(handle, rank, options, busy_poll, sock)

    addresses = [handle._address, *handle._other_addresses]
    try:
        return connect_to_listening(addresses, run_handshake, deadline)
    except (ConnectionRefusedError, FileNotFoundError) as error:
        raise PeerDiedError(
            f"{_writer_name(handle)} is not at {' or '.join(addresses)}: it has died or shut "
            "down, or all its readers have joined. If it is in another container or host, count "
            "this reader as remote, or give the writer address="
        ) from error


def _writer_name(handle: Handle) -> str:
    rank = handle._writer_rank
    return "the writer" if rank is None else f"the writer, rank {rank}"


async def _handshake(
    handle: Handle, rank: int, options: Options, busy_poll: float, sock: socket.socket
) -> ReaderEnd:
    side = side_of(handle, rank)
    attach = functools.partial(spec_of(handle).attach, side) if side else None
    with contextlib.ExitStack() as cleanup:
        control = await authenticated(sock, Role.CONNECTOR, options, cleanup)
        await control.send("join", rank=rank)
        link, selection, agreed = await select_transport(
            control, Role.CONNECTOR, options, cleanup, candidates_for(attach)
        )
        agreed = dataclasses.replace(agreed, peer=f"{_writer_name(handle)} ({agreed.peer})")
        fallback = None
        if link.mapping:
            with no_fork:
                duplicate = cleanup.enter_context(adopt(link.control.sock.dup()))
            fallback = fallback_pipe(duplicate, agreed)
        end = ReaderEnd(dataclasses.replace(link, busy_poll_seconds=busy_poll), selection, agreed)
        end.reader, end.fallback = Reader(rank, end.transport, selection), fallback
        return end
