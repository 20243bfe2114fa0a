"""Names the backend "shm" to torch, which runs this at the end of every `import torch`.

It stands outside the library, so that a program that never asks for the backend neither waits for
the library to load nor depends on it.
"""

NAME = "shm"


class _Plugins(dict[str, object]):
    """torch leaves a group such as "cpu:gloo" with no default backend if `keys()` has anything."""

    def keys(self) -> list[str]:  # type: ignore[override]
        return [name for name in self if name != NAME.upper()]


def register() -> None:
    try:
        from torch.distributed import Backend  # missing where torch is built without it

        Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
        Backend._plugins = _Plugins(Backend._plugins)  # type: ignore[assignment]
    except (ImportError, AttributeError, TypeError):
        pass  # on a torch like that, asking for "shm" says that the backend is unknown


def _create(settings: object, options: object) -> object:
    from shmtransport.pytorch.backend import ProcessGroup

    return ProcessGroup(settings, options)
