"""The shared-memory candidates: create, reserve, offer, attach, confirm."""

import contextlib
import errno
import functools
import mmap
import os
from collections.abc import Callable

from shmtransport import _segments
from shmtransport._errors import ProtocolError
from shmtransport._exchange import Exchange
from shmtransport._handshake import Role
from shmtransport._native import HEADER_BYTES, Mapping
from shmtransport._segments import Segment, explained
from shmtransport._selection import UnavailableError, format_bytes
from shmtransport._transports.base import Link, Meeting, give_up, hear
from shmtransport._wire import Message

_Create = Callable[[int], contextlib.AbstractContextManager[Segment]]


async def try_memfd(meeting: Meeting) -> Link:
    if not meeting.unix:
        raise UnavailableError(
            f"a memfd has to be passed over a unix socket: {meeting.why_no_unix}"
        )
    return await _Sharing(meeting, _segments.create_memfd, sealed=True).share()


async def try_posix(meeting: Meeting) -> Link:
    create = functools.partial(_segments.create_posix, named=not meeting.unix)
    try:
        return await _Sharing(meeting, create, sealed=False).share()
    except UnavailableError as error:
        if meeting.unix:
            raise
        raise UnavailableError(
            f"{error}. Nor can a descriptor be passed: {meeting.why_no_unix}"
        ) from None


class _Sharing:
    def __init__(self, meeting: Meeting, create: _Create, *, sealed: bool) -> None:
        self._role = meeting.role
        self._by_name = not meeting.unix
        self._wanted = HEADER_BYTES + 2 * meeting.ring_bytes
        self._exchange = meeting.exchange
        self._create = create
        self._sealed = sealed

    async def share(self) -> Link:
        """Let each end try to provide the memory: they may be under different limits."""
        ends_by_reason: dict[str, dict[str, None]] = {}
        for creator in Role:
            try:
                with contextlib.ExitStack() as unless_shared:
                    step = self._offer if creator is self._role else self._attach
                    link = await step(unless_shared)
                    unless_shared.pop_all()
                    return link
            except UnavailableError as error:
                end, _, reason = str(error).partition(": ")
                ends_by_reason.setdefault(reason, {})[end] = None
        raise UnavailableError(
            ". ".join(
                f"{' and '.join(sorted(ends))}: {reason}" for reason, ends in ends_by_reason.items()
            )
        )

    def _map(self, segment: Segment, size: int, unless_shared: contextlib.ExitStack) -> Mapping:
        with explained("map the segment"):
            mapping = Mapping(segment.descriptor, size, int(self._role is Role.CONNECTOR))
        unless_shared.callback(mapping.close)
        return mapping

    async def _offer(self, unless_shared: contextlib.ExitStack) -> Link:
        with contextlib.ExitStack() as until_answered:
            try:
                segment = until_answered.enter_context(self._create(self._wanted))
                mapping = self._map(segment, segment.size, unless_shared)
                offer = await self._send_offer(segment)
            except UnavailableError as error:
                raise await give_up(self._exchange, self._role, error) from None
            segment.close_descriptor()  # the mapping keeps the file, and its lock
            await hear(self._exchange, "done")
        return self._link(mapping, offer)

    async def _send_offer(self, segment: Segment) -> Message:
        offer = {
            "size": segment.size,
            "nonce": segment.nonce,
            "name": segment.name,
            "note": segment.shrunk_because and f"{self._role}: {segment.shrunk_because}",
        }
        if self._by_name:
            await self._exchange.send("offer", **offer)
        else:
            with explained("pass a descriptor"):
                await self._exchange.send_descriptor(segment.descriptor, "offer", **offer)
        return offer

    async def _attach(self, unless_shared: contextlib.ExitStack) -> Link:
        descriptors: list[int] = []
        try:
            offer = await hear(Exchange(self._exchange.sock, descriptors), "offer")
            if not 0 < offer["size"] < self._wanted + mmap.PAGESIZE:
                raise ProtocolError(f"the other end offered a segment of {offer['size']} bytes")
            try:
                with self._open(offer, descriptors) as segment:
                    _segments.confirm(segment, offer["size"], offer["nonce"], sealed=self._sealed)
                    mapping = self._map(segment, offer["size"], unless_shared)
            except UnavailableError as error:
                raise await give_up(self._exchange, self._role, error) from None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        await self._exchange.send("done")
        return self._link(mapping, offer)

    def _open(self, offer: Message, descriptors: list[int]) -> Segment:
        if self._by_name:
            return _segments.open_named(offer["name"])
        with explained("receive a descriptor"):
            if not descriptors:  # the kernel drops one that there is no room for
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return Segment(descriptors.pop())

    def _link(self, mapping: Mapping, offer: Message) -> Link:
        ring_bytes = (offer["size"] - HEADER_BYTES) // 2
        backing = "a memfd" if self._sealed else _segments.SHM_FOLDER
        description = f"two rings of {format_bytes(ring_bytes)} in {backing}"
        if offer["note"]:
            description += f", shrunk by the {offer['note']}"
        return Link(self._exchange, description, mapping, ring_bytes)
