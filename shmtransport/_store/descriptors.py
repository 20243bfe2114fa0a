"""How many more files this process may open."""

import contextlib
import errno
import os
import resource


def spare(wanted: int) -> int:
    """If it is fewer than `wanted`, the soft limit is first raised towards the hard one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        used = len(os.listdir("/proc/self/fd")) - 1  # the listing has one of its own
    except OSError as error:
        used = soft if error.errno == errno.EMFILE else 0
    if soft - used < wanted and soft < hard:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + wanted, hard), hard))
            soft = min(soft + wanted, hard)
    return soft - used
