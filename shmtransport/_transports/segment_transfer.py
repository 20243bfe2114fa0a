"""Passing a segment to another process: the creator offers it, and the peer checks and maps it."""

import contextlib
import errno
import os
from collections.abc import Awaitable, Callable

from shmtransport._errors import ProtocolError
from shmtransport._native import Mapping
from shmtransport._net.control import ControlConnection
from shmtransport._os import segments
from shmtransport._os.segments import Segment, unavailable_on_error
from shmtransport._protocol.messages import Message
from shmtransport._selection import UnavailableError, format_bytes
from shmtransport._transports.base import (
    Negotiated,
    NegotiationContext,
    expect_or_unavailable,
    report_unavailable,
)

MEMFD, POSIX = "shm-memfd", "shm-posix"


def candidates(
    share: Callable[[NegotiationContext, str], Awaitable[Negotiated]],
) -> dict[str, Callable[[NegotiationContext], Awaitable[Negotiated]]]:
    """Return `shm-memfd` and `shm-posix`, given one way to share a segment of either backing."""

    async def try_memfd(context: NegotiationContext) -> Negotiated:
        if not context.unix:
            raise UnavailableError(
                f"a memfd has to be passed over a unix socket: {context.why_no_unix}"
            )
        return await share(context, MEMFD)

    async def try_posix(context: NegotiationContext) -> Negotiated:
        try:
            return await share(context, POSIX)
        except UnavailableError as error:
            if context.unix:
                raise
            raise UnavailableError(
                f"{error}. Nor can a descriptor be passed: {context.why_no_unix}"
            ) from None

    return {MEMFD: try_memfd, POSIX: try_posix}


def create(backing: str, wanted: int) -> contextlib.AbstractContextManager[Segment]:
    """Create a segment of this backing, which is `MEMFD` or `POSIX`."""
    return (segments.create_memfd if backing == MEMFD else segments.create_posix)(wanted)


def map_segment(segment: Segment, size: int, side: int, sides: int = 0) -> Mapping:
    """Map the segment as one of its sides. `sides` is 0 for a pipe, which has its own layout."""
    with unavailable_on_error("map the segment"):
        return segment.map(size, side, sides)


async def send_offer(context: NegotiationContext, segment: Segment) -> Message:
    """Offer the segment by its descriptor, or by its name if there is no unix socket."""
    if not (context.unix or segment.name):
        segments.publish(segment)
    offer = {
        "size": segment.size,
        "nonce": segment.nonce,
        "name": "" if context.unix else segment.name,
        "note": segment.shrunk_because and f"{context.role}: {segment.shrunk_because}",
    }
    if context.unix:
        with unavailable_on_error("pass a descriptor"):
            await context.control.send_descriptor(segment.descriptor, "offer", **offer)
    else:
        await context.control.send("offer", **offer)
    return offer


async def take_offer(
    context: NegotiationContext, backing: str, size_below: int, side: int, sides: int = 0
) -> tuple[Mapping, Message]:
    """Receive an offer, check it and map it. With `sides`, its name is left for other processes."""
    passed: list[Segment] = []
    with contextlib.ExitStack() as unless_shared:
        try:
            offer = await expect_or_unavailable(
                ControlConnection(context.control.sock, passed), "offer"
            )
            size = offer["size"]
            if not 0 < size < size_below:
                raise ProtocolError(f"the other end offered a segment of {size} bytes")
            try:
                with _open(context, offer, passed, sides) as segment:
                    segments.confirm(segment, size, offer["nonce"], sealed=backing == MEMFD)
                    mapping = map_segment(segment, size, side, sides)
                    unless_shared.callback(mapping.close)
            except UnavailableError as error:
                raise await report_unavailable(context.control, context.role, error) from None
        finally:
            for unused in passed:
                unused.close()
        await context.control.send("done")
        unless_shared.pop_all()
    return mapping, offer


def _open(
    context: NegotiationContext, offer: Message, passed: list[Segment], sides: int
) -> Segment:
    if not context.unix:
        return segments.open_named(offer["name"], keep_name=bool(sides))
    with unavailable_on_error("receive a descriptor"):
        if not passed:  # the kernel drops it if no descriptor is free
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    return passed.pop()


def describe(what: str, size: int, backing: str, offer: Message) -> str:
    """Say what was selected, for the reason of an `Attempt`."""
    place = "a memfd" if backing == MEMFD else segments.SHM_DIRECTORY
    shrunk = offer["note"] and f", shrunk by the {offer['note']}"
    return f"{what} of {format_bytes(size)} in {place}{shrunk}"
