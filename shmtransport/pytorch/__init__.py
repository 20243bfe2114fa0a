"""PyTorch on shmtransport. Needs the extra `torch`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shmtransport.pytorch._store import Store as Store


def __getattr__(name: str) -> Any:
    if name in ("backend", "rpc"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "Store":
        return importlib.import_module(f"{__name__}._store").Store
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
