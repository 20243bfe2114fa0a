"""A key-value store through which processes find each other."""

from shmtransport._store.store import Store

__all__ = ["Store"]
