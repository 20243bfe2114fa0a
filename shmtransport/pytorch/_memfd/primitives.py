"""Replaces the semaphores and the heap of `multiprocessing`, which are files in /dev/shm."""

import _multiprocessing  # type: ignore[import-not-found]
import ctypes
import mmap
import os
import platform
import types
from collections.abc import Iterator
from multiprocessing import heap, reduction, synchronize
from typing import Any

from shmtransport import _native
from shmtransport._os.waiting import call_last
from shmtransport.pytorch._memfd import memory

_libc = ctypes.CDLL(None, use_errno=True)
_StockSemLock: Any = _multiprocessing.SemLock
_stock_arena_init = heap.Arena.__init__


def obstacles() -> Iterator[str]:
    """Yield each reason why `install` cannot work on this Python."""
    if not (hasattr(_StockSemLock, "_rebuild") and hasattr(synchronize, "_multiprocessing")):
        yield f"Python {platform.python_version()} has no _multiprocessing.SemLock._rebuild"
    # Python calls sem_close on every semaphore. Only glibc is known to ignore an unnamed one.
    if not hasattr(_libc, "gnu_get_libc_version"):
        yield "the C library is not glibc"


def install() -> None:
    """Keep every lock, queue, `Value` and `Array` that is made from now on out of /dev/shm."""
    replaced = types.SimpleNamespace(**vars(_multiprocessing) | {"SemLock": _SemLock})
    synchronize._multiprocessing = replaced  # type: ignore[attr-defined]
    heap.Arena.__init__ = _init_arena  # type: ignore[assignment, method-assign]


def _init_arena(arena: heap.Arena, size: int, fd: int = -1) -> None:
    if fd == -1:
        vars(arena)["_file"] = file = memory.create(size)
        fd = file.descriptor
    _stock_arena_init(arena, size, fd)


class _Page:
    """The memory of one semaphore. With no descriptor, only a forked child can share it."""

    def __init__(self, file: _native.File | None) -> None:
        self._file, self._descriptor = file, file.descriptor if file else -1
        if file:
            os.ftruncate(file.descriptor, mmap.PAGESIZE)
        self._mapping = mmap.mmap(self._descriptor, mmap.PAGESIZE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_page, (reduction.DupFd(self._descriptor),)


def _rebuild_page(duplicate: Any) -> _Page:
    install()  # a subclass of `Process` can have a lock that is unpickled before the hooks
    return _Page(_native.File(duplicate.detach()))


class _SemLock(_StockSemLock):  # type: ignore[misc]
    """An unnamed semaphore, with Python's own methods.

    `synchronize` pickles `handle`, and passes it to `_rebuild` in the child. Here it is the page,
    which thus also stays mapped for as long as anything can use the semaphore.
    """

    handle: _Page | None = None

    def __new__(cls, kind: int, value: int, maxvalue: int, _name: str, only_fork: bool) -> Any:
        page = _Page(None if only_fork else _native.File(call_last(_native.create_memfd)))
        if _libc.sem_init(ctypes.c_void_p(page.address), 1, value):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return cls._rebuild(page, kind, maxvalue, None)

    @classmethod
    def _rebuild(cls, handle: Any, kind: int, maxvalue: int, name: str | None) -> Any:
        if name:  # it was made before `install`
            return _StockSemLock._rebuild(handle, kind, maxvalue, name)
        lock = super()._rebuild(handle.address, kind, maxvalue, None)
        lock.handle = handle
        return lock
