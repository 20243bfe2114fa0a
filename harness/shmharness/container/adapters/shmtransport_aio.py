"""The adapter for `shmtransport.aio`. Each call runs in an event loop, and a timeout cancels it."""

import asyncio
import os
from collections.abc import Coroutine
from typing import Any

from shmharness.adapter import Feature, Options
from shmharness.container.adapters.shmtransport import SHM_PREFIX, classify
from shmtransport import aio

__all__ = ["FEATURES", "SHM_PREFIX", "classify", "connect", "listen"]

FEATURES = frozenset(Feature) - {Feature.RECV_INTO, Feature.SELECT}


class _Blocking:
    """A pipe or a listener, with a loop of its own, which closes with it."""

    def __init__(self, end: aio.Pipe | aio.Listener) -> None:
        self._end: Any = end
        self._loop, self._owner = asyncio.new_event_loop(), os.getpid()
        self.buffered = getattr(end, "transport", None) == "tcp"

    def __getattr__(self, name: str) -> Any:
        return getattr(self._end, name)

    def _run(self, call: Coroutine[Any, Any, Any]) -> Any:
        if self._loop.is_closed() or os.getpid() != self._owner:
            return asyncio.run(call)
        return self._loop.run_until_complete(call)

    def accept(self, timeout: float) -> "_Blocking":
        return _Blocking(self._run(self._end.accept(timeout)))

    def send(self, message: memoryview, timeout: float) -> None:
        self._run(self._end.send(message, timeout))

    def recv(self, timeout: float) -> Any:
        return self._run(self._end.recv(timeout))

    def close(self, *timeout: float) -> None:
        try:
            self._run(self._end.close(*timeout))
        finally:
            if os.getpid() == self._owner:  # a child shares the parent's epoll set
                self._loop.close()


def listen(address: str, options: Options) -> _Blocking:
    """Listen with the options."""
    return _Blocking(asyncio.run(aio.listen(address, **vars(options))))


def connect(address: str, timeout: float, options: Options) -> _Blocking:
    """Connect with the options."""
    return _Blocking(asyncio.run(aio.connect(address, timeout, **vars(options))))
