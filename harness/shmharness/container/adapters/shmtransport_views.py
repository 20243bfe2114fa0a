"""The adapter for shmtransport's `reserve` and `recv_view`.

It keeps a varying number of views, so that the pool runs both free and empty, and fails if one of
them changes. It also overwrites each buffer after sending it, which the peer must not see.
"""

import collections
from typing import Any

import shmtransport
from shmharness.adapter import Feature, Options
from shmharness.container.adapters.shmtransport import SHM_PREFIX, classify

__all__ = ["FEATURES", "SHM_PREFIX", "classify", "connect", "listen"]

FEATURES = frozenset(Feature)
_MOST_KEPT = 12  # more than a pool has
_CHECKED_BYTES = 64


class _Wrapper:
    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)


class _Pipe(_Wrapper):
    def __init__(self, pipe: shmtransport.Pipe) -> None:
        super().__init__(pipe)
        self.buffered = pipe.transport == "tcp"
        self._kept: collections.deque[tuple[memoryview, bytes]] = collections.deque()

    def send(self, message: memoryview, timeout: float | None = None) -> None:
        with self._wrapped.reserve(len(message), timeout) as buffer:
            kept = buffer[:_CHECKED_BYTES]
            buffer[:] = message
        kept[:] = bytes(len(kept))

    def recv(self, timeout: float | None = None) -> bytes:
        if any(view != start for view, start in self._kept):
            raise AssertionError("a view that was kept has changed")
        if len(self._kept) == _MOST_KEPT:
            self._kept.clear()
        with self._wrapped.recv_view(timeout) as view:
            self._kept.append((view[:_CHECKED_BYTES], bytes(view[:_CHECKED_BYTES])))
            return bytes(view)

    def close(self, timeout: float | None = None) -> None:
        self._kept.clear()
        self._wrapped.close(timeout)


class _Listener(_Wrapper):
    def accept(self, timeout: float) -> _Pipe:
        return _Pipe(self._wrapped.accept(timeout))


def listen(address: str, options: Options) -> _Listener:
    """Listen with the options, each of which is a keyword of the library."""
    return _Listener(shmtransport.listen(address, **vars(options)))


def connect(address: str, timeout: float, options: Options) -> _Pipe:
    """Connect with the options."""
    return _Pipe(shmtransport.connect(address, timeout, **vars(options)))
