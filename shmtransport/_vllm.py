"""The vLLM plugin: makes vLLM's `MessageQueue` class create our queues."""

import contextlib
import importlib
import inspect
import logging
from typing import Any

from shmtransport._errors import TransportError
from shmtransport._queue.queue import MessageQueue

_MODULE = "vllm.distributed.device_communicators.shm_broadcast"
_INTERNAL_METHODS = {"acquire_read", "acquire_write", "recv"}  # only vLLM's class itself calls them
_REFUSAL = "shmtransport cannot replace this vLLM's queue: {}. Unset SHMTRANSPORT_VLLM_QUEUE."


class VllmQueue(MessageQueue):
    """A queue whose `shutdown` neither waits nor raises, because vLLM's clean-up relies on that."""

    def shutdown(self, timeout: float | None = 0) -> None:
        """Close this end. After a worker's death, an error here would leave the engine running."""
        with contextlib.suppress(TransportError, TimeoutError):
            super().shutdown(timeout)


def replace_queue() -> None:
    """Change vLLM's class in place, so that modules that have already imported it are covered."""
    try:
        stock: Any = importlib.import_module(_MODULE).MessageQueue
    except (ImportError, AttributeError) as error:
        raise RuntimeError(_REFUSAL.format(error)) from error
    methods = {
        name: method
        for name, method in inspect.getmembers(stock, inspect.isroutine)
        if name == "__init__" or not (name.startswith("_") or name in _INTERNAL_METHODS)
    }
    if unknown := [name for name, method in methods.items() if not _can_replace(name, method)]:
        calls = ", ".join(f"{name}({', '.join(_parameters(methods[name]))})" for name in unknown)
        raise RuntimeError(_REFUSAL.format(f"it has {calls}"))

    def create(kind: type, *arguments: Any, **keywords: Any) -> VllmQueue:
        if kind is not stock:  # its own methods would never run
            raise RuntimeError(_REFUSAL.format(f"{kind.__qualname__} is a subclass of it"))
        return VllmQueue(*arguments, **keywords)

    stock.__new__ = staticmethod(create)
    for name in methods:
        if name.startswith("create_"):
            setattr(stock, name, getattr(VllmQueue, name))
    logging.getLogger("vllm.plugins").info("Using shmtransport's MessageQueue")


def _can_replace(name: str, method: Any) -> bool:
    """Return whether our method of that name takes the same arguments, in the same order."""
    wanted = _parameters(method)
    ours = getattr(VllmQueue, name, None)
    return ours is not None and _parameters(ours)[: len(wanted)] == wanted


def _parameters(method: Any) -> list[str]:
    return [name for name in inspect.signature(method).parameters if name != "self"]
