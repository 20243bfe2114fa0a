"""Registers the backend "shm" with torch, which calls `register` at the end of `import torch`.

This package is outside `shmtransport`, and imports the library only when a group is created. A
program that never asks for the backend therefore does not pay for loading it.
`register` also acts on SHMTRANSPORT_SHARE_OVER_MEMFD, and vLLM calls `register_with_vllm`.

    shmtransport.pytorch.backend -> shmtransport_autoload -> shmtransport.pytorch._backend
"""

import os
import warnings

NAME = "shm"
_KEY = NAME.upper()
_MEMFD_VARIABLE = "SHMTRANSPORT_SHARE_OVER_MEMFD"


def register() -> None:
    """Register the backend, or do nothing if this torch cannot take it."""
    _share_over_memfd_if_asked()
    try:
        from torch.distributed import Backend  # missing where torch is built without it

        Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
        if not hasattr(Backend, "_ensure_backend_registered"):  # torch before 2.14
            setattr(Backend, _KEY, _RegisterOnFirstUse(Backend._plugins.pop(_KEY)))
    except (ImportError, AttributeError, KeyError, TypeError):
        pass  # never break `import torch`; asking for "shm" then reports an unknown backend


def register_with_vllm() -> None:
    """Replace vLLM's queue if SHMTRANSPORT_VLLM_QUEUE asks for it. An error stops vLLM's start."""
    if _is_on("SHMTRANSPORT_VLLM_QUEUE"):
        from shmtransport._vllm import replace_queue

        replace_queue()


def _share_over_memfd_if_asked() -> None:
    if _is_on(_MEMFD_VARIABLE):
        try:
            from shmtransport.pytorch._memfd import share_over_memfd

            share_over_memfd()
        except Exception as error:  # never break `import torch`
            warnings.warn(f"{_MEMFD_VARIABLE} has no effect: {error}", RuntimeWarning, stacklevel=1)


def _is_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value.lower() not in ("", "0", "false", "1", "true"):
        warnings.warn(f"{variable} must be 1 or 0, not {value!r}", RuntimeWarning, stacklevel=1)
    return value.lower() in ("1", "true")


def _create(settings: object, options: object) -> object:
    from shmtransport.pytorch._backend.process_group import ProcessGroup

    return ProcessGroup(settings, options)


class _RegisterOnFirstUse:
    """A descriptor for `Backend.SHM` that adds our plugin when torch first reads that attribute.

    torch reads it when it is asked for "shm". Before 2.14, the mere presence of a plugin leaves a
    group such as "cpu:gloo" with no default backend, so ours stays out until it is needed.
    """

    def __init__(self, plugin: object) -> None:
        self._plugin = plugin

    def __get__(self, _: object, __: object) -> str:
        from torch.distributed import Backend

        Backend._plugins = _Plugins(Backend._plugins, **{_KEY: self._plugin})  # type: ignore[assignment]
        setattr(Backend, _KEY, NAME)
        return NAME


class _Plugins(dict[str, object]):
    """torch's table of plugins, with ours hidden from `keys()`.

    torch calls `keys()` only when it chooses a group's default backend. Hiding ours there keeps
    "cpu:gloo" working in a program that uses both backends.
    """

    def keys(self) -> list[str]:  # type: ignore[override]
        return [name for name in self if name != _KEY]
