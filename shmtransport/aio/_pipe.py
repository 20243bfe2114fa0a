"""A pipe in an event loop: a blocking pipe, whose calls are made only when they need not wait.

The task itself takes a message or commits a send, and then returns without another `await`. So a
cancellation always comes before that step, and can neither lose a message nor deliver one.

A wait has three stages. It spins for a few microseconds, then polls between iterations of the loop,
and then sleeps on the pipe's descriptor. The first two are skipped for as long as they fail.
"""

import asyncio
import concurrent.futures
import os
from collections.abc import Callable, Coroutine, Sequence
from contextvars import copy_context
from time import monotonic
from typing import Any, Self

from shmtransport import _native, _objects
from shmtransport._errors import PeerClosedError, TransportError
from shmtransport._options import Deadline
from shmtransport._os.finalizers import FAILURE_SECONDS
from shmtransport._os.unwinding import Ending, ending_after, escaping_error
from shmtransport._pipe import pipe
from shmtransport._selection import Selection
from shmtransport.aio._waiters import Waiters, time_limit

_READABLE, _WRITABLE = 1, 2  # as in _core/shmtransport.h
_SLICE_SECONDS = 200e-6  # how long calls that need not wait may keep the loop from other tasks
_POLL_SECONDS = 100e-6  # enough for a sleeping peer to wake and to answer
_THREAD_BYTES = 4 << 20  # copying or unpickling more than this is left to a thread
_MAX_SKIPS = 255
_CLOSE_PAUSE_SECONDS = 0.005


class Pipe:
    """One end of a duplex connection, for the tasks of one event loop.

    `connect` and `Listener.accept` make pipes. Each call has the arguments and errors of its
    namesake in `shmtransport.Pipe`. Tasks that send take turns, and a second receiver gets
    `BusyError`. Leaving an `async with` block closes the pipe. `async for` yields each message as
    bytes until the peer closes, and raises `PeerDiedError` if the peer dies.
    """

    def __init__(self, blocking: pipe.Pipe) -> None:
        self._pipe = blocking
        try:
            self._waiters = Waiters(blocking._join_loop(), blocking)
        except OSError:
            blocking._abort()
            raise
        self._turn = asyncio.Lock()
        self._senders = self._yielding_senders = 0  # that have asked for the turn, or are about to
        self._is_receiving = False
        self._loading: asyncio.Future[Any] | None = None  # the object of the next message
        self._interests = 0  # of the tasks that sleep on the descriptor
        self._slice_end = 0.0
        self._polls_to_skip = self._poll_penalty = 0

    @property
    def closed(self) -> bool:
        """Whether this end is closed. It says nothing of the peer."""
        return self._pipe.closed

    @property
    def transport(self) -> str:
        """The name of the transport that was selected, one of `TRANSPORTS`."""
        return self._pipe.transport

    @property
    def selection(self) -> Selection:
        """Each transport that was tried, in order, and why it was or was not selected."""
        return self._pipe.selection

    @property
    def ring_bytes(self) -> int | None:
        """The size of the ring in each direction, or None on a socket."""
        return self._pipe.ring_bytes

    @property
    def stats(self) -> pipe.Stats:
        """The counts of messages and bytes so far."""
        return self._pipe.stats

    async def send(self, buffer: "_native.Buffer", timeout: float | None = None) -> None:
        """Send a contiguous buffer as one message. Do not change it until this returns.

        After a cancellation or a timeout, it is never delivered, and the pipe stays usable.
        """
        _native.check_values(buffer)
        await self._send((buffer,), timeout)

    async def send_object(self, obj: object, timeout: float | None = None) -> None:
        """Pickle an object and `send` it. Do not change its arrays until this returns."""
        copies: list[_objects.Copy] = []
        parts = _objects.dump(obj, copies.append)
        if copies and sum(map(len, parts)) <= _THREAD_BYTES:
            _make(copies)
            copies.clear()
        await self._send(parts, timeout, copies)

    async def recv(self, timeout: float | None = None) -> bytes:
        """Return the next message as bytes. A cancellation or a timeout loses nothing."""
        await self._fetch(timeout)
        self._loading = None
        return self._pipe.recv(0)

    async def recv_object(self, timeout: float | None = None) -> Any:
        """Receive the next message and unpickle it. A cancellation or a timeout loses nothing."""
        await self._fetch(timeout)
        if self._pipe._pending_bytes() > _THREAD_BYTES:
            pieces = _objects.split(self._pipe._whole_message())
            if len(pieces[0]) > _THREAD_BYTES:
                if not self._loading or self._loading.get_loop() is not asyncio.get_running_loop():
                    self._loading = _start_thread(_objects.load_in_steps, *pieces)
                if self._loading:
                    return await self._take_loaded(self._loading)
        return self._pipe.recv_object(0)

    def close(self, timeout: float | None = None) -> Coroutine[Any, Any, None]:
        """Deliver what was sent, and close. Tasks that wait on this end get `ClosedError`.

        The peer gets `PeerDiedError` if an exception or a cancellation is passing through the
        caller. Only `tcp` has to wait. If that is cancelled, call this again to wait for the rest.
        """
        return self._close_after(escaping_error(), timeout)  # a task of its own would not see it

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        await self._close_after(error, None)

    def __repr__(self) -> str:
        return repr(self._pipe).replace(".", ".aio.", 1)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            return await self.recv()
        except PeerClosedError:
            raise StopAsyncIteration from None

    async def _send(
        self, parts: tuple[Any, ...], timeout: float | None, copies: Sequence[_objects.Copy] = ()
    ) -> None:
        if timeout is not None:
            Deadline(timeout)  # which refuses a bad one, even if this call need not wait
        # Before the turn, or every other sender would queue, and each take an iteration to send.
        if self._yielding_senders or monotonic() > self._slice_end:
            self._yielding_senders += 1  # so that no later send overtakes this one
            try:
                await self._end_slice()
            finally:
                self._yielding_senders -= 1
        if is_first := not self._senders:
            self._pipe._abandon()  # whatever a cancelled send left unfinished
            if not copies and self._pipe._offer(parts, 0):
                return
        # A view keeps other tasks from resizing a buffer. An array of dates cannot give one.
        views = [part if hasattr(part, "dtype") else memoryview(part) for part in parts]
        self._senders += 1
        try:
            async with time_limit(timeout), self._turn:
                if not is_first:
                    self._pipe._abandon()
                if copies:
                    await _make_in_thread(copies)
                await self._repeat(lambda: self._pipe._offer(tuple(views), 0), _WRITABLE)
        except TimeoutError:
            raise self._pipe._failure("send-timeout", sum(view.nbytes for view in views)) from None
        finally:
            self._senders -= 1
            views.clear()  # or a traceback would keep them

    async def _fetch(self, timeout: float | None) -> None:
        """Return once a receive would not wait. What has been read stays in the blocking pipe."""
        if timeout is not None:
            Deadline(timeout)  # as in `_send`
        if self._is_receiving:
            raise self._pipe._failure("busy-receiving", 0)
        self._is_receiving = True
        try:
            if monotonic() > self._slice_end:
                await self._end_slice()
            if not (self._try_fetch() or (self._pipe._spin(_READABLE) and self._try_fetch())):
                async with time_limit(timeout):
                    await self._repeat(self._try_fetch, _READABLE)
        except TimeoutError:
            raise self._pipe._failure("receive-timeout", 0) from None
        finally:
            self._is_receiving = False

    async def _take_loaded(self, loading: asyncio.Future[Any]) -> Any:
        """The message stays in the blocking pipe meanwhile, and the next call resumes the wait."""
        self._is_receiving = True
        try:
            await asyncio.wait([loading])
        finally:
            self._is_receiving = False
        self._loading = None
        self._pipe.recv(0)
        return loading.result()

    def _try_fetch(self) -> bool:
        is_whole = self._pipe._peek() is not None and self._pipe.poll()
        if self._interests:  # a message from `reserve` reads the socket, with a sender's wake-up
            self._pipe._arm(self._interests)
        return is_whole

    async def _repeat(self, attempt: Callable[[], bool], interest: int) -> None:
        while True:
            if monotonic() > self._slice_end:
                await self._end_slice()
            if attempt():
                return
            if not (self._pipe._spin(interest) or await self._poll(interest)):
                await self._sleep(interest)

    async def _end_slice(self) -> None:
        await asyncio.sleep(0)
        self._slice_end = monotonic() + _SLICE_SECONDS

    async def _poll(self, interest: int) -> bool:
        """Return whether the ring gets ready soon, which saves both ends a wake-up."""
        self._polls_to_skip -= 1
        if self._polls_to_skip >= 0 or not self.ring_bytes:
            return False
        end = monotonic() + _POLL_SECONDS
        while True:
            os.sched_yield()  # the peer may be waiting for this CPU
            if monotonic() > end:
                break
            if self._pipe._spin(interest):
                self._poll_penalty //= 2
                return True
            await self._end_slice()
        self._polls_to_skip = self._poll_penalty = min(2 * self._poll_penalty + 1, _MAX_SKIPS)
        return False

    async def _sleep(self, interest: int) -> None:
        self._interests |= interest
        try:
            self._pipe._arm(self._interests)
            await self._waiters.wait()
        finally:
            self._interests &= ~interest
        self._slice_end = monotonic() + _SLICE_SECONDS

    async def _close_after(self, error: BaseException | None, timeout: float | None) -> None:
        ending = ending_after(error)
        has_failed = ending is Ending.FAILED
        deadline = Deadline(FAILURE_SECONDS if has_failed and timeout is None else timeout)
        self._waiters.wake()
        self._loading = None
        try:
            while True:
                self._pipe._close(None, ending is Ending.FINISHED, False)
                if self.closed or deadline.passed:
                    break
                await asyncio.sleep(_CLOSE_PAUSE_SECONDS)
        except TransportError:
            if not has_failed:  # raising would hide `error`
                raise
        self._pipe._close_after(error, 0)  # which reports what is still not delivered


def _make(copies: Sequence[_objects.Copy]) -> None:
    for copy in copies:
        copy()


async def _make_in_thread(copies: Sequence[_objects.Copy]) -> None:
    if not (copying := _start_thread(_make, copies)):
        return _make(copies)
    try:
        await asyncio.shield(copying)
    except asyncio.CancelledError:
        await asyncio.wait([copying])  # the caller may free the arrays once the send has returned
        raise


def _start_thread(call: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any] | None:
    """Return the future of a call on a new thread, or None if no thread can start.

    The loop's own executor may be shut down, or full of calls that wait for this very message.
    """
    try:
        executor, loop = concurrent.futures.ThreadPoolExecutor(1), asyncio.get_running_loop()
        future = loop.run_in_executor(executor, copy_context().run, call, *arguments)
    except RuntimeError:  # as when the main thread has ended
        return None
    executor.shutdown(wait=False)
    return future
