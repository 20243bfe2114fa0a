"""Creates memfds whose pages are reserved, without going past a memory limit.

Past the limit, the kernel kills a process instead of failing the call. So the free memory is read
first, and again as a large file grows, because other workers are allocating too.
"""

import math
import os
import time

from shmtransport import _native
from shmtransport._os import cgroup
from shmtransport._os.waiting import call_last
from shmtransport._selection import format_bytes

# Reading the cgroup's files costs more than a small batch does. So one reading allows this process
# a part of the spare memory, for a short time.
_PARTS, _SECONDS = 64, 0.1
_MIN_ALLOWANCE = 1 << 20


class _Allowance:
    """The bytes that this process may reserve before it has to read the cgroup's files again."""

    def __init__(self) -> None:
        self._bytes: float = 0
        self._expires = 0.0

    def take(self, remaining: int, size: int) -> int:
        """Return how many of the `remaining` bytes of a file of `size` may be reserved now."""
        allowed = self._bytes
        if allowed < remaining or time.monotonic() > self._expires:
            allowed = max(_spare(remaining, size) / _PARTS, _MIN_ALLOWANCE)
            self._expires = time.monotonic() + _SECONDS
        step = int(min(remaining, allowed))
        self._bytes = allowed - step
        return step


def _spare(remaining: int, size: int) -> float:
    """Return the bytes that are left for shared memory, or raise if they are too few."""
    tightest = min(cgroup.headrooms(), key=lambda headroom: headroom.share(0), default=None)
    if not tightest:
        return math.inf
    spare = tightest.share(0) * cgroup.SHARE
    if spare < remaining:
        raise MemoryError(
            f"cannot share {format_bytes(size)} over memfd: only "
            f"{format_bytes(max(spare + size - remaining, 0))} can be spared under the memory "
            f"limit of {format_bytes(tightest.limit)}; raise the container's --memory, or lower "
            "the DataLoader's batch_size, num_workers or prefetch_factor"
        )
    return spare


_allowance = _Allowance()


def create(size: int) -> _native.File:
    """Return a new memfd of `size` bytes, or raise `MemoryError`."""
    file, reserved = _native.File(call_last(_native.create_memfd)), 0
    try:
        while reserved < size:
            step = _allowance.take(size - reserved, size)
            os.posix_fallocate(file.descriptor, reserved, step)
            reserved += step
    except BaseException:
        file.close()  # or the traceback would keep its memory
        raise
    return file
