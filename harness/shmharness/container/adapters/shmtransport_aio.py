"""The adapter for `shmtransport.aio`. Each call runs in an event loop, and a timeout cancels it."""

import asyncio
import functools
import os
from collections.abc import Coroutine
from typing import Any

from shmharness.adapter import Feature, Options
from shmharness.container.adapters.shmtransport import SHM_PREFIX, classify
from shmtransport import aio

__all__ = ["FEATURES", "SHM_PREFIX", "classify", "connect", "listen"]

FEATURES = frozenset(Feature) - {Feature.RECV_INTO, Feature.SELECT}


@functools.cache
def _loop_of(_pid: int) -> asyncio.AbstractEventLoop:
    """Return the process's loop. A forked child may not use its parent's."""
    return asyncio.new_event_loop()


def _run(call: Coroutine[Any, Any, Any]) -> Any:
    result = _loop_of(os.getpid()).run_until_complete(call)
    return _Blocking(result) if isinstance(result, aio.Pipe | aio.Listener) else result


class _Blocking:
    """A pipe or a listener whose methods run to their end."""

    def __init__(self, end: aio.Pipe | aio.Listener) -> None:
        self._end = end
        self.buffered = isinstance(end, aio.Pipe) and end.transport == "tcp"

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._end, name)
        return (lambda *arguments: _run(member(*arguments))) if callable(member) else member


def listen(address: str, options: Options) -> Any:
    """Listen with the options."""
    return _run(aio.listen(address, **vars(options)))


def connect(address: str, timeout: float, options: Options) -> Any:
    """Connect with the options."""
    return _run(aio.connect(address, timeout, **vars(options)))
