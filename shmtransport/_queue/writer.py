"""The writer's end of a queue."""

import contextlib
import copy
import functools
import os
import sys
import threading
from collections.abc import Callable

from shmtransport._errors import MessageTooLargeError, TransportError
from shmtransport._native import Enqueuer
from shmtransport._objects import Packer
from shmtransport._options import DEFAULT_MAX_MESSAGE_BYTES, Deadline, Options
from shmtransport._queue.backlog import Backlog
from shmtransport._queue.failures import failure
from shmtransport._queue.handle import Handle, Reader
from shmtransport._queue.outlets import Outlet, RingOutlet
from shmtransport._queue.seating import Seating
from shmtransport._reception import Reception
from shmtransport._server_socket import ServerSocket

MOST_BACKLOG_BYTES = 1 << 30
_LOOK_SECONDS = 0.01
_RING_WAIT_SECONDS = 0.1


class Writer(Enqueuer):
    """`_sole_ring` is set while all readers share one ring, and nothing is waiting for it."""

    def __init__(
        self, server: ServerSocket, handle: Handle, count: int, max_chunks: int, options: Options
    ) -> None:
        self._owner = os.getpid()
        self.max_chunks = max_chunks
        self._most_unread = max_chunks - 1  # before one more
        self._packer = packer = Packer()
        super().__init__(packer.pickler, packer.stream, packer.buffers, self._most_unread)
        self._failure: Exception | None = None
        self._ready = False
        self._closed = threading.RLock()
        self._delivering: int | None = None  # the thread
        self._after_delivering: Callable[[], None] | None = None
        self._backlog = Backlog(self.fail)
        self._seating = Seating(handle, count, options, self)
        self._reception_closed = threading.Lock()
        with self._backlog.lock:  # a reader may come before this thread knows the reception
            self._reception = Reception(server, self._seating)
        if not count:
            self.all_seated()

    @property
    def readers(self) -> list[Reader]:
        return sorted(self._seating.readers, key=lambda reader: reader.rank)

    def all_seated(self) -> None:
        with self._backlog.lock:
            self._ready = True
            self._backlog.open(self._seating.outlets)
        self._stop_listening()

    def _stop_listening(self) -> None:
        if self._reception_closed.acquire(blocking=False):
            self._reception.close()

    def fail(self, error: Exception) -> None:
        """The first failure is the answer to every later call."""
        self._failure = self._failure or copy.copy(error)  # a traceback would keep the queue alive
        self._sole_ring = None

    def _check(self) -> None:
        if os.getpid() != self._owner:
            raise failure("forked")
        if self._backlog.closing:
            raise failure("closed")
        for outlet in () if self._failure else tuple(self._seating.outlets):
            if error := outlet.loss():
                self.fail(error)
                break
        if self._failure:
            raise copy.copy(self._failure)

    def wait_until_ready(self, timeout: float | None) -> None:
        deadline = Deadline(timeout)
        while not self._ready:
            self._check()
            if deadline.passed:
                raise TimeoutError(f"timed out: {self._seating.missing()} have not joined")
            self._pause(deadline)

    def _pause(self, deadline: Deadline) -> None:
        self._backlog.await_change(deadline.left(at_most=_LOOK_SECONDS))

    def _refuse(self) -> None:
        raise failure("busy-sending")

    def _deliver(self, timeout: float | None) -> None:
        try:
            self._delivering = threading.get_ident()
            self._deliver_by(Deadline(timeout))
        finally:
            self._delivering = None
            close, self._after_delivering = self._after_delivering, None
            if close:
                close()

    def _deliver_by(self, deadline: Deadline) -> None:
        ring = self._sole_ring
        seconds = deadline.left(at_most=_RING_WAIT_SECONDS)
        if ring and ring._await_readers(self._most_unread, seconds) and self._try_again():
            return
        parts = self._packer.parts()
        size = sum(map(len, parts))
        if size > DEFAULT_MAX_MESSAGE_BYTES:
            raise MessageTooLargeError(
                f"a message of {size} bytes is above the limit of {DEFAULT_MAX_MESSAGE_BYTES}"
            )
        self._await_room(size, deadline)
        self._sole_ring = None
        self._backlog.add(parts, size, deadline)
        match self._seating.outlets:
            case [RingOutlet() as outlet] if not (
                self._backlog or self._failure or self._backlog.closing
            ):
                self._sole_ring = outlet.end

    def _await_room(self, size: int, deadline: Deadline) -> None:
        while True:
            self._check()
            if not (slow := self._too_slow(size)):
                return
            if deadline.passed:
                raise TimeoutError(f"timed out, and the message was not enqueued: {slow}")
            if self._backlog.size() or self._backlog:
                self._pause(deadline)
                continue
            for outlet in self._seating.outlets:
                if isinstance(outlet, RingOutlet):
                    seconds = deadline.left(at_most=_RING_WAIT_SECONDS)
                    if not outlet.end._await_readers(self._most_unread, seconds):
                        with contextlib.suppress(TransportError):  # `_check` raises it
                            outlet.look_for_hang_ups()
                        break

    def _too_slow(self, size: int) -> str:
        """Who keeps one more message out, in words."""
        backlog = self._backlog
        with backlog.lock:
            too_large = backlog.size() > max(MOST_BACKLOG_BYTES - size, 0)
            newest = backlog.newest()
            needed = newest - self._most_unread
            if not self._ready:
                full = too_large or needed > 0
                return f"{self._seating.missing()} have not joined" if full else ""
            whole = [outlet for outlet in self._seating.outlets if not outlet.broken]
            slow = _lacking(whole, needed) if needed > 0 else []
            if too_large:
                slow = _lacking(backlog.owed(), sys.maxsize)
        limit = f"{MOST_BACKLOG_BYTES} bytes" if too_large else f"max_chunks={self.max_chunks}"
        return f"{' and '.join(slow)} fell behind by {limit}" if slow else ""

    def close(self, timeout: float | None, *, goodbye: bool = True) -> None:
        """With no goodbye, the readers get every message, and then see a death."""
        if os.getpid() != self._owner:
            return
        if self._delivering == threading.get_ident():  # a signal's handler, in mid-message
            self._backlog.closing, self._sole_ring = True, None
            self._after_delivering = functools.partial(self.close, timeout, goodbye=goodbye)
            return
        deadline = Deadline(timeout)
        with self._closed, contextlib.ExitStack() as finally_:
            with self._backlog.lock:
                self._backlog.closing, self._sole_ring = True, None
            finally_.callback(self._close_outlets, deadline, goodbye=goodbye)
            finally_.callback(self._stop_listening)
            while owed := self._owed():
                if deadline.passed:
                    raise TimeoutError(f"timed out, and messages are lost: {owed}")
                self._pause(deadline)

    def _owed(self) -> str:
        if not self._ready:
            waits = self._backlog.newest() and not self._failure
            return f"{self._seating.missing()} have not joined" if waits else ""
        if outlets := self._backlog.owed():
            slow = " and ".join(_lacking(outlets, sys.maxsize)) or "its readers"
            return f"{slow} did not take what waited in the writer's memory"
        return ""

    def _close_outlets(self, deadline: Deadline, *, goodbye: bool) -> None:
        outlets, owed = list(self._seating.outlets), self._backlog.owed()
        if not self._ready and self._backlog.newest():
            owed = outlets
        self.fail(failure("closed"))
        rings = [outlet for outlet in outlets if isinstance(outlet, RingOutlet)]

        def close(outlet: Outlet) -> None:
            try:
                outlet.close(deadline.left(), goodbye=goodbye and outlet not in owed)
            finally:
                outlet.broken = True

        # A ring goes before its detours, or its readers would take their end for a death.
        with contextlib.ExitStack() as in_reverse:
            for outlet in [*(detour for ring in rings for detour in ring.detours), *outlets]:
                in_reverse.callback(close, outlet)


def _lacking(outlets: list[Outlet], number: int) -> list[str]:
    return list(dict.fromkeys(peer for outlet in outlets for peer in outlet.lacking(number)))
