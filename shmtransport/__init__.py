"""Pipes, broadcast and collectives: over shared memory where it works, else over sockets.

This module exports the public names. Each package below imports only those under it:

    pytorch                    the torch.distributed backend, store and RPC plugin
    aio                        pipes for asyncio
    _queue   _group   _store   broadcast, collectives and the key-value store
    _pipe                      `listen`, `connect` and `Pipe`; start reading here
    _transports                the ways to move bytes, each tried in turn
    _net                       sockets and the control connection
    _os      _protocol         memory, threads and exits; the handshake
    _core                      C, built as `_native`: rings, streams and reductions
"""

import importlib as _importlib
import typing as _typing

from shmtransport._errors import (
    AuthenticationError,
    BufferTooSmallError,
    BusyError,
    ClosedError,
    MessageTooLargeError,
    MismatchError,
    NoTransportError,
    PeerClosedError,
    PeerDiedError,
    ProtocolError,
    TransportError,
)
from shmtransport._pipe.connect import connect
from shmtransport._pipe.listener import Listener, listen
from shmtransport._pipe.pipe import Pipe
from shmtransport._selection import TRANSPORTS

if _typing.TYPE_CHECKING:
    from shmtransport import aio as aio
    from shmtransport import pytorch as pytorch
    from shmtransport._group import Group
    from shmtransport._queue import Handle, MessageQueue
    from shmtransport._store import Store

__all__ = [
    "TRANSPORTS",
    "AuthenticationError",
    "BufferTooSmallError",
    "BusyError",
    "ClosedError",
    "Group",
    "Handle",
    "Listener",
    "MessageQueue",
    "MessageTooLargeError",
    "MismatchError",
    "NoTransportError",
    "PeerClosedError",
    "PeerDiedError",
    "Pipe",
    "ProtocolError",
    "Store",
    "TransportError",
    "connect",
    "listen",
]

# These are imported on first use, because together they take longer to load than all the rest.
_LAZY = {"Group": "_group", "Handle": "_queue", "MessageQueue": "_queue", "Store": "_store"}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name in ("aio", "pytorch"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
        return globals()[name]
