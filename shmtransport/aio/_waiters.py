"""Waiting for a descriptor in the running event loop."""

import asyncio
import functools
from collections.abc import Callable

from shmtransport._options import Deadline


def time_limit(timeout: float | None) -> asyncio.Timeout:
    """Like `asyncio.timeout`, but it checks the number as a blocking call does."""
    return asyncio.timeout(None if timeout is None else Deadline(timeout).left())


class Waiters:
    """The tasks that wait for one descriptor. It is registered only while there are any.

    A loop takes one callback for each descriptor, so they share that, and all wake together.
    """

    def __init__(self, descriptor: int, *, for_writing: bool = False) -> None:
        self._descriptor, self._for_writing = descriptor, for_writing
        self._futures: list[asyncio.Future[None]] = []
        self._unregister: Callable[[], object] = object

    async def wait(self) -> None:
        """Return when the descriptor is ready, or at a call of `wake`."""
        loop = asyncio.get_running_loop()
        if not self._futures:
            add = loop.add_writer if self._for_writing else loop.add_reader
            remove = loop.remove_writer if self._for_writing else loop.remove_reader
            add(self._descriptor, self.wake)
            self._unregister = functools.partial(remove, self._descriptor)
        self._futures.append(future := loop.create_future())
        try:
            await future
        finally:
            if future in self._futures:
                self._remove(future)

    def wake(self) -> None:
        """Wake every task. Call this before the descriptor is closed."""
        for future in self._futures.copy():
            self._remove(future)
            if not future.cancelled():
                future.set_result(None)

    def _remove(self, future: asyncio.Future[None]) -> None:
        self._futures.remove(future)
        if not self._futures:
            self._unregister()
