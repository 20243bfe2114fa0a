"""Failures that `except RuntimeError`, as written for Gloo, catches too."""

import atexit
import functools
import time
from collections.abc import Sequence

from torch.distributed import DistBackendError

from shmtransport._errors import PeerClosedError, PeerDiedError, TransportError
from shmtransport._options import Deadline

FAILURES = (TransportError, TimeoutError)
_HEAD_START_SECONDS = 1.0


def for_torch(error: Exception, global_ranks: Sequence[int] = ()) -> Exception:
    """The same error, as a DistBackendError too. `global_ranks` is empty for the default group."""
    if isinstance(error, PeerClosedError | PeerDiedError):
        _let_the_peer_exit_first()
    message = str(error)
    if list(global_ranks) != list(range(len(global_ranks))):
        message += f" (ranks count within the subgroup of global ranks {list(global_ranks)})"
    return _make(type(error), message)


def _let_the_peer_exit_first() -> None:
    """`mp.spawn` shows only the error of the first rank to exit, and this one is only an echo."""
    atexit.unregister(_wait_out)
    atexit.register(_wait_out, Deadline(_HEAD_START_SECONDS))


def _wait_out(deadline: Deadline) -> None:
    time.sleep(deadline.left())


def _make(kind: type, message: str) -> Exception:
    return _joined(kind)(message)


@functools.cache
def _joined(kind: type) -> type[Exception]:
    members = {"__module__": kind.__module__, "__reduce__": lambda self: (_make, (kind, str(self)))}
    return type(kind.__name__, (kind, DistBackendError), members)
