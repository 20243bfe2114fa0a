"""The writer's end of a queue."""

import contextlib
import copy
import os
import threading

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
        self._max_chunks = max_chunks
        self._most_unread = max_chunks - 1  # before one more
        self._packer = packer = Packer()
        super().__init__(packer.pickler, packer.stream, packer.buffers, self._most_unread)
        self._failure: Exception | None = None
        self._ready = self._closing = False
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
        if self._closing:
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
        deadline, ring = Deadline(timeout), self._sole_ring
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
            case [RingOutlet() as outlet] if not (self._backlog or self._failure or self._closing):
                self._sole_ring = outlet.end

    def _await_room(self, size: int, deadline: Deadline) -> None:
        while True:
            self._check()
            if not (slow := self._too_slow(size)):
                return
            if deadline.passed:
                raise TimeoutError(f"timed out, and the message was not enqueued: {slow}")
            if self._backlog:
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
            if not self._ready:
                full = too_large or backlog.waiting() > self._most_unread
                return f"{self._seating.missing()} have not joined" if full else ""
            slow: list[str] = []
            for outlet in self._seating.outlets:
                waiting = backlog.waiting(outlet)
                most_unread = 0 if too_large and waiting else self._most_unread
                slow += outlet.holding(most_unread - waiting) if not outlet.broken else ()
        limit = f"{MOST_BACKLOG_BYTES} bytes" if too_large else f"max_chunks={self._max_chunks}"
        return f"{' and '.join(slow)} fell behind by {limit}" if slow else ""

    def close(self, timeout: float | None) -> None:
        if os.getpid() != self._owner or self._closing:
            return
        deadline = Deadline(timeout)
        self._closing, self._sole_ring = True, None
        with contextlib.ExitStack() as finally_:
            finally_.callback(self._close_outlets, deadline)
            finally_.callback(self._stop_listening)
            while self._backlog.waiting() and (self._ready or not self._failure):
                if deadline.passed:
                    raise TimeoutError(f"timed out, and messages are lost: {self._owed()}")
                self._pause(deadline)

    def _owed(self) -> str:
        if not self._ready:
            return f"{self._seating.missing()} have not joined"
        outlets = [each for each in self._seating.outlets if self._backlog.waiting(each)]
        slow = [peer for each in outlets if not each.broken for peer in each.holding(-1)]
        return f"{' and '.join(slow)} did not take what waited in the writer's memory"

    def _close_outlets(self, deadline: Deadline) -> None:
        def close(outlet: Outlet) -> None:
            seconds = deadline.left(at_most=threading.TIMEOUT_MAX)
            outlet.close(seconds, goodbye=not self._backlog.waiting(outlet))

        with contextlib.ExitStack() as each:
            for outlet in self._seating.outlets:
                each.callback(close, outlet)
