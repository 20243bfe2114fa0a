"""Closing what its user never closed, and telling a failure from an orderly end.

Only an orderly end says goodbye. Otherwise a peer would take half of the data for all of it.
"""

import sys
import threading
from collections.abc import Callable

from shmtransport import _threads


def is_failure(error: BaseException | None) -> bool:
    """Whether a `with` block that this ends has been cut short."""
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, GeneratorExit)


def has_crashed() -> bool:
    """Whether the process is ending because nothing caught an exception."""
    goes_on = threading.main_thread().is_alive() or hasattr(sys, "ps1")  # as a prompt does
    return not goes_on and getattr(sys, "last_value", None) is not None


def at_drop_or_exit(owner: object, close: Callable[[], None]) -> None:
    """Call `close` in this process when `owner` is collected, or the interpreter exits."""
    # Not weakref.finalize, which a forked multiprocessing.Process skips at its end.
    from multiprocessing.util import Finalize

    def finalize() -> None:
        if _threads.is_ours():  # the collector ran on a thread that `close` may wait for
            threading.Thread(target=close, daemon=False).start()
        else:
            close()

    Finalize(owner, finalize, exitpriority=0)
