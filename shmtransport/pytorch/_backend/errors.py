"""Failures that `except RuntimeError`, as written for Gloo, catches too."""

import functools
from collections.abc import Sequence

from torch.distributed import DistBackendError

from shmtransport._errors import TransportError

FAILURES = (TransportError, TimeoutError)


def for_torch(error: Exception, global_ranks: Sequence[int] = ()) -> Exception:
    """The same error, as a DistBackendError too. `global_ranks` is empty for the default group."""
    message = str(error)
    if list(global_ranks) != list(range(len(global_ranks))):
        message += f" (ranks count within the subgroup of global ranks {list(global_ranks)})"
    return _make(type(error), message)


def _make(kind: type, message: str) -> Exception:
    return _joined(kind)(message)


@functools.cache
def _joined(kind: type) -> type[Exception]:
    members = {"__module__": kind.__module__, "__reduce__": lambda self: (_make, (kind, str(self)))}
    return type(kind.__name__, (kind, DistBackendError), members)
