"""From a connected socket to a pipe: try each transport, and keep the first that works."""

import contextlib
import socket
from collections.abc import Callable

from shmtransport._errors import NoTransportError
from shmtransport._net.control import ControlConnection
from shmtransport._net.sockets import identity_of
from shmtransport._options import Options
from shmtransport._os import finalizers, segments
from shmtransport._pipe.pipe import Pipe
from shmtransport._protocol.handshake import AgreedOptions, Role, agree, authenticate, expect
from shmtransport._selection import TRANSPORTS, Attempt, Selection, UnavailableError
from shmtransport._transports import CANDIDATES, Candidates
from shmtransport._transports.base import Negotiated, NegotiationContext
from shmtransport._transports.sockets import find_unix_route


async def negotiate(
    sock: socket.socket,
    role: Role,
    options: Options,
    on_authenticated: Callable[[], None] = lambda: None,
) -> Pipe:
    """Return a pipe to the peer of `sock`. The socket is closed unless the pipe uses it."""
    with contextlib.ExitStack() as cleanup:
        control = await authenticated(sock, role, options, cleanup)
        on_authenticated()
        pipe = Pipe(*await select_transport(control, role, options, cleanup))
    finalizers.track(pipe)
    return pipe


async def authenticated(
    sock: socket.socket, role: Role, options: Options, cleanup: contextlib.ExitStack
) -> ControlConnection:
    """Hand `sock` to `cleanup`, and return only if each end trusts the other."""
    control = ControlConnection(cleanup.enter_context(sock))
    await authenticate(control, role, options, identity_of(sock))
    return control


async def select_transport(
    control: ControlConnection,
    role: Role,
    options: Options,
    cleanup: contextlib.ExitStack,
    candidates: Candidates = CANDIDATES,
    agreed: AgreedOptions | None = None,
) -> tuple[Negotiated, Selection, AgreedOptions]:
    """Find the best transport between two ends that have authenticated each other.

    The ranks of a group pass `agreed`, since they know each other's options, and they reclaim
    orphaned segments once instead of for each pair.
    """
    if not agreed:
        agreed = await agree(control, role, options)
        segments.reclaim_orphans()
    context = await _make_context(control, role, agreed, cleanup)
    link, selection = await _select(context, agreed, candidates)
    if link.mapping:
        cleanup.callback(link.mapping.close)
    await _confirm(link.control, role)
    return link, selection, agreed


async def _confirm(control: ControlConnection, role: Role) -> None:
    """End the handshake with a message from the listener, which needs no reply.

    So an end that sends and is then killed cannot make its peer's handshake fail, and what it sent
    arrives.
    """
    if role is Role.LISTENER:
        await control.send("done")
    else:
        await expect(control, "done")


async def _make_context(
    first: ControlConnection, role: Role, agreed: AgreedOptions, cleanup: contextlib.ExitStack
) -> NegotiationContext:
    if first.sock.family == socket.AF_UNIX:
        return NegotiationContext(role, agreed.ring_bytes, tcp=None, unix=first)
    unix, why_not = None, ""
    if set(TRANSPORTS) - set(agreed.ruled_out) - {"tcp"}:
        try:
            unix = await find_unix_route(first, role, cleanup)
        except UnavailableError as error:
            why_not = str(error)
    return NegotiationContext(role, agreed.ring_bytes, first, unix, why_not)


async def _select(
    context: NegotiationContext, agreed: AgreedOptions, candidates: Candidates
) -> tuple[Negotiated, Selection]:
    attempts: list[Attempt] = []
    for transport in TRANSPORTS:
        if ends := agreed.ruled_out.get(transport):
            reason = f"left out by the {ends}; add it to transports= or SHMTRANSPORT_TRANSPORTS"
        else:
            try:
                link = await candidates[transport](context)
                return link, Selection([*attempts, Attempt(transport, True, link.description)])
            except UnavailableError as error:
                reason = str(error)
        attempts.append(Attempt(transport, False, reason))
    # Without this, a listener that had just gone away would look like one with no transport.
    await _confirm(context.control, context.role)
    selection = Selection(attempts)
    raise NoTransportError(f"no transport works with {agreed.peer}:\n{selection}", selection)
