"""Waiting for a descriptor in the running event loop."""

import asyncio

from shmtransport._options import Deadline


def time_limit(timeout: float | None) -> asyncio.Timeout:
    """Like `asyncio.timeout`, but it checks the number as a blocking call does."""
    return asyncio.timeout(None if timeout is None else Deadline(timeout).left())


class Waiters:
    """The tasks that wait for one descriptor. It is registered only while there are any.

    A loop takes one callback for each descriptor, so they share that, and all wake together.
    """

    def __init__(self, descriptor: int, *, writes: bool = False) -> None:
        self._descriptor, self._writes = descriptor, writes
        self._futures: list[asyncio.Future[None]] = []

    async def wait(self) -> None:
        """Return when the descriptor is ready, at a call of `wake`, or early."""
        loop = asyncio.get_running_loop()
        if not self._futures:
            add = loop.add_writer if self._writes else loop.add_reader
            add(self._descriptor, self.wake)
        elif self._futures[0].get_loop() is not loop:
            raise RuntimeError("a task of another event loop is waiting on this pipe or listener")
        self._futures.append(future := loop.create_future())
        try:
            await future
        finally:
            if future in self._futures:  # it was cancelled, and the others wait again
                self.wake()

    def wake(self) -> None:
        """Wake every task. Call this before the descriptor is closed."""
        futures, self._futures = self._futures, []
        if futures and not (loop := futures[0].get_loop()).is_closed():
            remove = loop.remove_writer if self._writes else loop.remove_reader
            remove(self._descriptor)
            for future in futures:
                if not future.cancelled():
                    future.set_result(None)
