"""Replaces the methods of `torch.UntypedStorage` that call `shm_open`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from shmtransport.pytorch._memfd import memory

_Storage: Any = torch.UntypedStorage
_stock: Any = getattr(torch._C, "StorageBase", None)  # its base, which has the methods in C++
_NEEDED = {
    _Storage: ("_new_using_fd_cpu", "_new_shared_fd_cpu", "_share_fd_cpu_", "_swap_data_ptr_"),
    torch._C: ("StorageBase",),
    torch.storage: ("_share_memory_lock_protected",),
    torch._utils: ("ExceptionWrapper",),  # for `messages`
}


def obstacles() -> Iterator[str]:
    """Yield the reason why `install` cannot work on this torch, if there is one."""
    needed = ((owner, name) for owner, names in _NEEDED.items() for name in names)
    if missing := [f"{each.__name__}.{name}" for each, name in needed if not hasattr(each, name)]:
        yield f"torch {torch.__version__} has no {', '.join(missing)}; 2.12 to 2.16 work"


def install() -> None:
    """Put every storage that is shared from now on in a memfd."""
    _Storage._new_using_fd_cpu = staticmethod(_new_storage)
    _Storage._share_fd_cpu_ = torch.storage._share_memory_lock_protected(_share)  # type: ignore[no-untyped-call]
    # The other strategy passes the names of files in /dev/shm.
    torch.multiprocessing.get_sharing_strategy = lambda: "file_descriptor"


def _new_storage(size: int) -> Any:
    if not size:  # which needs no file
        return _stock._new_using_fd_cpu(size)
    with contextlib.closing(memory.create(size)) as file:
        return _Storage._new_shared_fd_cpu(file.descriptor, size)  # it keeps a duplicate


def _share(storage: Any) -> Any:
    """Move the storage in place, so that its views move too. Return its descriptor and size."""
    if storage.device.type == "cpu" and storage.nbytes() and not storage.is_shared():
        storage._swap_data_ptr_(_new_storage(storage.nbytes()).copy_(storage))
    return _stock._share_fd_cpu_(storage)
