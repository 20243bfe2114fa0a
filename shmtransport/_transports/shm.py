"""`shm-memfd` and `shm-posix` for a pipe: one segment, with a ring in each direction."""

import contextlib
import mmap

from shmtransport._native import HEADER_BYTES, Mapping, mapped_bytes
from shmtransport._os import cgroup
from shmtransport._os.segments import unavailable_on_error
from shmtransport._protocol.handshake import Role
from shmtransport._protocol.messages import Message
from shmtransport._selection import UnavailableError
from shmtransport._transports import segment_transfer
from shmtransport._transports.base import (
    Negotiated,
    NegotiationContext,
    expect_or_unavailable,
    report_unavailable,
)

# Where a limit may be hidden, a process that has mapped this much makes only small segments.
_SMALL_FROM_BYTES = 64 << 20
_SMALL_BYTES = 256 << 10


def must_keep_small() -> bool:
    """Return whether this process has mapped all that it should, if its memory limit is hidden."""
    with unavailable_on_error("read the cgroup"):
        return mapped_bytes() >= _SMALL_FROM_BYTES and cgroup.may_hide_a_limit()


async def share(context: NegotiationContext, backing: str) -> Negotiated:
    """Let each end in turn try to provide the segment, since they may be under different limits."""
    wanted = HEADER_BYTES + 2 * context.ring_bytes
    side = int(context.role is Role.CONNECTOR)
    ends_by_reason: dict[str, dict[str, None]] = {}
    for creator in Role:
        try:
            if creator is context.role:
                mapping, offer = await _offer(context, backing, wanted, side)
            else:
                size_below = wanted + mmap.PAGESIZE
                mapping, offer = await segment_transfer.take_offer(
                    context, backing, size_below, side
                )
        except UnavailableError as error:
            end, _, reason = str(error).partition(": ")
            ends_by_reason.setdefault(reason, {})[end] = None
        else:
            ring_bytes = (offer["size"] - HEADER_BYTES) // 2
            description = segment_transfer.describe("two rings", ring_bytes, backing, offer)
            return Negotiated(context.control, description, mapping, ring_bytes)
    raise UnavailableError(
        ". ".join(
            f"{' and '.join(sorted(ends))}: {reason}" for reason, ends in ends_by_reason.items()
        )
    )


async def _offer(
    context: NegotiationContext, backing: str, wanted: int, side: int
) -> tuple[Mapping, Message]:
    with contextlib.ExitStack() as unless_shared, contextlib.ExitStack() as until_answered:
        try:
            size = min(wanted, _SMALL_BYTES) if must_keep_small() else wanted
            segment = until_answered.enter_context(segment_transfer.create(backing, size))
            if size < wanted and not segment.shrunk_because:
                segment.shrunk_because = "it has many rings, and cannot see its memory limit"
            mapping = segment_transfer.map_segment(segment, segment.size, side)
            unless_shared.callback(mapping.close)
            offer = await segment_transfer.send_offer(context, segment)
        except UnavailableError as error:
            raise await report_unavailable(context.control, context.role, error) from None
        segment.close()  # the mapping keeps the file, and its lock
        await expect_or_unavailable(context.control, "done")
        unless_shared.pop_all()
    return mapping, offer
