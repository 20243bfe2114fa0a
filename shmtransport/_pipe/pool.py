"""The segments in which one end of a pipe writes messages in place. See `_core/pool.h`."""

import contextlib
import functools
import weakref

from shmtransport import _native
from shmtransport._options import Deadline
from shmtransport._os import cgroup
from shmtransport._os.forks import close_in_children, no_fork
from shmtransport._os.locks import RLock
from shmtransport._os.segments import unavailable_on_error
from shmtransport._selection import UnavailableError, format_bytes
from shmtransport._transports import segment_transfer, shm

MAX_BYTES = 1 << 30  # of all of a pool's segments
# Pools stop at one part in this many of a memory limit. Rings may go on to an eighth, so a pool
# that is idle leaves room for later pipes.
_LIMIT_SHARE = 10
_GRANULE_BYTES = 64 << 10  # sizes are rounded up, so that a slightly longer message fits too
_RETRY_SECONDS = 1.0  # a refusal costs as much as reserving all that does fit
_kept: dict[int, object] = {}


def keep_memory(view: memoryview) -> None:
    """Let the memory outlive a release, as `torch.frombuffer` keeps a view but does not lock it."""
    # The callback is a C function. In one of Python's, Ctrl-C would be lost, and the segment too.
    _kept[id(view)] = view.obj, weakref.ref(view, functools.partial(_kept.pop, id(view)))


class Slot(_native.Slot):
    """One segment of a pool."""

    index: int
    size: int


class Pool:
    """Creates segments as they are needed. `backing` is the pipe's transport."""

    def __init__(self, backing: str) -> None:
        self._backing = backing
        self._slots: dict[int, Slot] = {}
        self._lock, self._is_lending = RLock(), False
        self._refusal = MAX_BYTES, Deadline(0), ""  # the size, until when, and why
        with no_fork:
            close_in_children(self)

    def lend(self, pipe: _native.Endpoint, length: int) -> tuple[Slot, memoryview]:
        """Return the smallest free slot that fits, and its buffer, or raise `UnavailableError`."""
        with self._lock:
            if self._is_lending:
                raise UnavailableError("a signal handler interrupted another call of reserve")
            try:
                self._is_lending = True
                rooms = ((slot.room(), index) for index, slot in list(self._slots.items()))
                free = sorted(each for each in rooms if each[0] is not None)
                fitting = (self._slots.get(index) for room, index in free if room >= length)
                slot = next(fitting, None) or self._add(pipe, length, [each for _, each in free])
                return slot, slot.lend(length)
            finally:
                self._is_lending = False

    def has_slot_for(self, length: int) -> bool:
        """Return whether some segment, free or not, is large enough."""
        return any(slot.size > length for slot in list(self._slots.values()))

    def _add(self, pipe: _native.Endpoint, length: int, free: list[int]) -> Slot:
        """Make a segment, in the place of a free one that is of no use if there is one."""
        places = free + [each for each in range(_native.POOL_SEGMENTS) if each not in self._slots]
        if not places:
            raise UnavailableError("every segment of the pool is unread, or has a live view")
        index, size = places[0], length + _native.POOL_HEADER_BYTES
        size += -size % max(_GRANULE_BYTES, 1 << size.bit_length() >> 5)  # by at most a 16th
        others = sum(slot.size for slot in list(self._slots.values()) if slot.index != index)
        if others + size > MAX_BYTES:
            raise UnavailableError(f"the pool would exceed its limit of {format_bytes(MAX_BYTES)}")
        refused_size, retry, reason = self._refusal
        if size >= refused_size and not retry.passed:
            raise UnavailableError(reason)
        self._slots.pop(index, None)
        try:
            return self._create(pipe, index, size)
        except UnavailableError as error:
            self._refusal = size, Deadline(_RETRY_SECONDS), str(error)
            raise

    def _create(self, pipe: _native.Endpoint, index: int, size: int) -> Slot:
        if shm.must_keep_small():
            raise UnavailableError("this process has mapped much, and cannot see its memory limit")
        with unavailable_on_error("read the cgroup"):
            limits = [each.limit for each in cgroup.headrooms()]
        if limits and _native.mapped_bytes() + size > min(limits) // _LIMIT_SHARE:
            raise UnavailableError(
                "no room for a segment: this process's segments would exceed a tenth of its memory "
                f"limit of {format_bytes(min(limits))}; raise the container's --memory"
            )
        with segment_transfer.create(self._backing, size) as segment:
            if segment.size < size:
                raise UnavailableError(f"no room for a segment: {segment.shrunk_because}")
            with unavailable_on_error("map a segment and pass it"), no_fork:
                slot = Slot(segment.descriptor)
                slot.index, slot.size = index, size
                pipe._pass_slot(slot, index)
                self._slots[index] = slot
        return slot

    def close(self) -> None:
        """Give up the segments. Buffers that are still lent become private memory."""
        while self._slots:
            with contextlib.suppress(KeyError, OSError):
                self._slots.popitem()[1].revoke()
