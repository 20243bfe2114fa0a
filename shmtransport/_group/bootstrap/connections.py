"""The handshakes of a group that is forming.

A rank connects to a lower rank with one of two requests. "join" maps that rank's workspace, and
then closes the connection. "pair" turns the connection into the pipe between the two ranks.
"""

import contextlib
import dataclasses
import functools
import socket
from collections.abc import Callable

from shmtransport._errors import NoTransportError
from shmtransport._group.bootstrap.rendezvous import RankInfo
from shmtransport._native import Mapping
from shmtransport._net.acceptor import ConnectionHandler
from shmtransport._net.control import ControlConnection, InterleavingDriver
from shmtransport._net.sockets import bound_address
from shmtransport._options import Deadline, Options
from shmtransport._os.waiting import Notifier
from shmtransport._pipe.connect import connect_to_listening, reach_listening
from shmtransport._pipe.negotiation import authenticated, select_transport
from shmtransport._pipe.pipe import Pipe
from shmtransport._protocol.handshake import AgreedOptions, Role, expect, rule_out
from shmtransport._selection import Attempt, UnavailableError
from shmtransport._transports import CANDIDATES, segment_transfer
from shmtransport._transports.base import Negotiated, NegotiationContext, report_unavailable
from shmtransport._transports.segment_transfer import MEMFD, POSIX
from shmtransport._transports.shared_segment import SegmentSpec, SharedSegments


class RankPipe(Pipe):
    """A pipe to another rank, which reaches this one at `own_host`."""

    own_host: str


class PeerHandler(ConnectionHandler):
    """Serves the requests of higher ranks. All that join the workspace get the same segment.

    With `needs_posix`, it offers a segment in /dev/shm instead of a memfd, if it can make one.
    """

    def __init__(
        self, spec: SegmentSpec, options: Options, infos: list[RankInfo], *, needs_posix: bool
    ) -> None:
        self._shared_segments = SharedSegments(spec)
        self._options = options
        self.infos = infos
        self._needs_posix = needs_posix and POSIX in options.transports
        self.shared: Attempt | None = None  # how the ranks so far have joined the workspace
        self.pipes: dict[int, RankPipe] = {}  # by rank, until they are taken
        self.paired = Notifier()

    @property
    def mapping(self) -> Mapping | None:
        """This rank's mapping of its own workspace, or None if no rank has joined it."""
        return self._shared_segments.mappings[self.shared.transport] if self.shared else None

    async def handle_client(
        self, sock: socket.socket, on_authenticated: Callable[[], None]
    ) -> None:
        with contextlib.ExitStack() as cleanup:
            control = await authenticated(sock, Role.LISTENER, self._options, cleanup)
            on_authenticated()
            request = await expect(control, "pair", "join")
            if request["type"] == "pair":
                peer = self.infos[request["rank"] % len(self.infos)]
                pipe = await _make_pipe(control, Role.LISTENER, self._options, cleanup, peer)
                self.pipes[request["rank"]] = pipe
                self.paired.notify()
                return
            candidates = CANDIDATES | segment_transfer.candidates(self._offer)
            with contextlib.suppress(NoTransportError):  # that rank goes on, and reports the reason
                chosen = await select_transport(
                    control, Role.LISTENER, self._options, cleanup, candidates
                )
                self.shared = chosen[1][-1]

    async def _offer(self, context: NegotiationContext, backing: str) -> Negotiated:
        if self.shared and backing != self.shared.transport:
            why_not = f"the other ranks of this host already share {self.shared.transport}"
        elif backing == MEMFD and self._needs_posix and self._shared_segments.can_make(POSIX):
            why_not = "ranks in other network namespaces can share only /dev/shm"
        else:
            return await self._shared_segments.offer(context, backing)
        raise await report_unavailable(context.control, context.role, UnavailableError(why_not))

    def stop(self) -> None:
        self._shared_segments.close()
        while self.pipes:
            self.pipes.popitem()[1]._abort()


async def _make_pipe(
    control: ControlConnection,
    role: Role,
    options: Options,
    cleanup: contextlib.ExitStack,
    peer: RankInfo,
) -> RankPipe:
    is_tcp = control.sock.family != socket.AF_UNIX
    own_host = bound_address(control.sock).host if is_tcp else ""
    ruled_out = rule_out({role: options.transports, role.other: peer.transports})
    agreed = AgreedOptions(peer.name, ruled_out, options.ring_bytes, options.max_message_bytes)
    pipe = RankPipe(*await select_transport(control, role, options, cleanup, agreed=agreed))
    pipe.own_host = own_host
    return pipe


async def _send_request(
    sock: socket.socket, options: Options, cleanup: contextlib.ExitStack, request: str, rank: int
) -> ControlConnection:
    control = await authenticated(sock, Role.CONNECTOR, options, cleanup)
    await control.send(request, rank=rank)
    return control


async def connect_pair(
    addresses: list[str], peer: RankInfo, rank: int, options: Options, deadline: Deadline
) -> RankPipe:
    """Return a pipe from `rank` to the lower rank `peer`, which listens at `addresses`."""

    async def run_handshake(sock: socket.socket) -> RankPipe:
        with contextlib.ExitStack() as cleanup:
            control = await _send_request(sock, options, cleanup, "pair", rank)
            return await _make_pipe(control, Role.CONNECTOR, options, cleanup, peer)

    return await reach_listening(InterleavingDriver(), addresses, run_handshake, deadline)


def join_workspace(
    addresses: list[str], spec: SegmentSpec, side: int, options: Options, deadline: Deadline
) -> tuple[Mapping | None, tuple[Attempt, ...]]:
    """Return a mapping of the leader's workspace, or None, and the transports that were tried."""
    backings = tuple(name for name in options.transports if name in (MEMFD, POSIX))
    options = dataclasses.replace(options, transports=backings)
    candidates = CANDIDATES | segment_transfer.candidates(functools.partial(spec.attach, side))

    async def run_handshake(sock: socket.socket) -> tuple[Mapping | None, tuple[Attempt, ...]]:
        with contextlib.ExitStack() as cleanup:
            control = await _send_request(sock, options, cleanup, "join", side)
            link, selection, _ = await select_transport(
                control, Role.CONNECTOR, options, cleanup, candidates
            )
            link.control.sock.close()
            sock.close()
            cleanup.pop_all()  # otherwise it would close the mapping
            return link.mapping, selection

    try:
        return connect_to_listening(addresses, run_handshake, deadline)
    except NoTransportError as error:
        return None, error.selection[:2]
