"""Closing what its user never closed."""

import threading
from collections.abc import Callable

from shmtransport import _threads


def at_drop_or_exit(owner: object, close: Callable[[], None]) -> None:
    """Call `close` in this process when `owner` is collected, or the process ends in good order."""
    # Not weakref.finalize, which a forked multiprocessing.Process skips at its end.
    from multiprocessing.util import Finalize

    def finalize() -> None:
        if _threads.is_ours():  # the collector ran on a thread that `close` may wait for
            threading.Thread(target=close, daemon=False).start()
        else:
            close()

    Finalize(owner, finalize, exitpriority=0)
