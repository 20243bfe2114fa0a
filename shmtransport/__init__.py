"""Pipes, broadcast and collectives: over shared memory where it works, else over sockets."""

import importlib

from shmtransport._connect import connect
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
from shmtransport._group import Group
from shmtransport._listener import Listener, listen
from shmtransport._pipe import Pipe
from shmtransport._queue import Handle, MessageQueue
from shmtransport._selection import TRANSPORTS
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


def __getattr__(name: str) -> object:
    if name == "pytorch":  # not before it is asked for, because torch is slow to load
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
