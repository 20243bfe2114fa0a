"""Waiting for a descriptor in the running event loop."""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext

from shmtransport._options import Deadline


def time_limit(timeout: float | None) -> AbstractAsyncContextManager[object]:
    """Like `asyncio.timeout`, but it checks the number as a blocking call does."""
    return nullcontext() if timeout is None else asyncio.timeout(Deadline(timeout).left())


class Waiters:
    """The tasks that wait for one descriptor. It is registered only while there are any.

    A loop takes one callback for each descriptor, so they share that, and all wake together.
    With an `owner`, which keeps the descriptor open, it stays registered until the woken tasks have
    run. They then answer sooner, and one that waits again need not register it again.
    """

    def __init__(self, descriptor: int, owner: object = None, *, writes: bool = False) -> None:
        self._descriptor, self._owner, self._writes = descriptor, owner, writes
        self._futures: list[asyncio.Future[None]] = []
        self._loop: asyncio.AbstractEventLoop | None = None  # where the descriptor is registered
        self._has_just_woken = False

    async def wait(self) -> None:
        """Return when the descriptor is ready, at a call of `wake`, or early."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            if self._futures:
                raise RuntimeError(
                    "a task of another event loop is waiting on this pipe or listener"
                )
            self.wake()
            add = loop.add_writer if self._writes else loop.add_reader
            add(self._descriptor, self._on_ready if self._owner else self.wake)
            self._loop = loop
        self._futures.append(future := loop.create_future())
        try:
            await future
        finally:
            if future in self._futures:  # it was cancelled, and the others wait again
                self.wake()

    def wake(self) -> None:
        """Wake every task. Call this before the descriptor is closed."""
        self._resume_tasks()
        self._unregister_if_idle()

    def _on_ready(self) -> None:
        # The loop polls once more before the tasks run, and so reports the same event twice.
        # Ignoring a report is safe, because it repeats for as long as the descriptor is ready.
        self._has_just_woken = not self._has_just_woken
        if self._has_just_woken:
            self._resume_tasks()
            asyncio.get_running_loop().call_soon(self._unregister_if_idle)

    def _resume_tasks(self) -> None:
        futures, self._futures = self._futures, []
        for future in futures:
            if not (future.cancelled() or future.get_loop().is_closed()):
                future.set_result(None)

    def _unregister_if_idle(self) -> None:
        if (loop := self._loop) and not self._futures:
            self._loop, self._has_just_woken = None, False
            if not loop.is_closed():
                (loop.remove_writer if self._writes else loop.remove_reader)(self._descriptor)
