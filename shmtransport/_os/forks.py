"""Descriptors that a forked child does not keep.

With a socket, it would hide this process's death from the peer. With a segment, it would hold the
memory for as long as it lives.
"""

import os
import weakref
from typing import Protocol

from shmtransport._os.locks import RLock


class _Closable(Protocol):
    def close(self) -> None: ...


# Held while a descriptor is between owners, so that no fork falls into the gap.
no_fork = RLock()
_open: set[weakref.ref[_Closable]] = set()  # Ctrl-C would be lost in the callback of a WeakSet


def close_in_children(resource: _Closable) -> None:
    """Have every forked child close its copy. Hold `no_fork` from before it is opened."""
    _open.add(weakref.ref(resource, _open.discard))


def _close_inherited() -> None:
    for reference in _open.copy():
        if (inherited := reference()) is not None:
            inherited.close()
    no_fork.release()


os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_close_inherited
)
