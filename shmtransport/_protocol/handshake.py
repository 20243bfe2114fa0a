"""The handshake: who the peer is, and which options both ends accept.

Every connection begins with the same steps, whatever it is for:

    connector                                   listener
        | <------------- hello -------------------> |   versions, service and a nonce each
        | -------------- proof -------------------> |   HMAC of both nonces, if it has a key
        | <------------- proof, or refuse --------- |
        | -------------- terms -------------------> |   allowed transports and size limits
        | <------------- terms -------------------- |
        | <-- offer, done or unavailable ... -----> |   one exchange for each transport tried
        | <------------- done --------------------- |

This module has the steps down to `terms`; `_pipe.negotiation` and `_transports` have the rest. The
connector proves itself first, so a listener gives a stranger no HMAC to guess the key from. Nothing
is mapped or unpickled before both proofs are accepted.

There is no I/O here. The steps are coroutines over a `MessageChannel`, so the same code serves a
blocking `connect`, a listener's one thread for many clients, and the fuzzer.
"""

import enum
import hmac
import os
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import NoReturn, Protocol

from shmtransport._errors import AuthenticationError, ProtocolError
from shmtransport._options import (
    MESSAGE_BYTES_RANGE,
    RING_BYTES_RANGE,
    Options,
)
from shmtransport._protocol.messages import Message
from shmtransport._selection import TRANSPORTS

VERSIONS = [2]
_PIPES = "pipes"


class Role(enum.StrEnum):
    """Which end of a connection this is."""

    LISTENER = "listener"
    CONNECTOR = "connector"

    @property
    def other(self) -> "Role":
        """The peer's role."""
        return Role.CONNECTOR if self is Role.LISTENER else Role.LISTENER


class PeerIdentity(enum.Enum):
    """What the kernel says of the peer's user."""

    SAME_USER = enum.auto()
    OTHER_USER = enum.auto()
    UNKNOWN = enum.auto()  # TCP, or a sandbox that does not say


class MessageChannel(Protocol):
    """Carries handshake messages to the peer and back."""

    async def send(self, kind: str, /, **fields: object) -> None:
        """Send a message of this kind, with these fields."""

    async def receive(self) -> Message:
        """Return the peer's next message."""


@dataclass(frozen=True)
class AgreedOptions:
    """What both ends accept. `peer` names the other process, for error messages."""

    peer: str
    ruled_out: dict[str, str]  # transport: which end does not allow it
    ring_bytes: int
    max_message_bytes: int


async def expect(channel: MessageChannel, *kinds: str) -> Message:
    """Return the peer's next message, which must be of one of these kinds, or raise its refusal."""
    message = await channel.receive()
    if message["type"] == "refuse":
        error = AuthenticationError if message["error"] == "authentication" else ProtocolError
        raise error(message["reason"])
    if message["type"] not in kinds:
        raise ProtocolError(f"the other end sent {message['type']!r} in place of {kinds[0]!r}")
    return message


async def authenticate(
    channel: MessageChannel, role: Role, options: Options, identity: PeerIdentity
) -> None:
    """Return only if each end trusts the other."""
    await exchange_proofs(channel, role, options, identity, await exchange_hello(channel, role))


async def exchange_proofs(
    channel: MessageChannel,
    role: Role,
    options: Options,
    identity: PeerIdentity,
    nonces: dict[Role, str],
    why_unknown: str = "",
    title: Callable[[Role], str] = str,
) -> None:
    """Have each end prove its key, the connector first, or raise `AuthenticationError`.

    For the error message, `why_unknown` says why the peer's user is not known, and `title` gives
    the word that users know each role by.
    """

    def mac(of: Role) -> str:
        subject = f"shmtransport {of} {nonces[Role.CONNECTOR]} {nonces[Role.LISTENER]}"
        return (
            hmac.digest(options.authkey, subject.encode(), "sha256").hex()
            if options.authkey
            else ""
        )

    if role is Role.CONNECTOR:
        await channel.send("proof", mac=mac(role))
    shown = (await expect(channel, "proof"))["mac"]
    if reason := _rejection_reason(
        role, options, identity, shown, mac(role.other), why_unknown, title
    ):
        await _refuse(channel, AuthenticationError(reason))
    if role is Role.LISTENER:
        await channel.send("proof", mac=mac(role))


async def exchange_hello(
    channel: MessageChannel, role: Role, service: str = _PIPES
) -> dict[Role, str]:
    """Check that both ends speak the same protocol for the same `service`; return their nonces."""
    nonce = os.urandom(16).hex()
    await channel.send("hello", versions=VERSIONS, nonce=nonce, service=service)
    hello = await expect(channel, "hello")
    if not any(version in hello["versions"] for version in VERSIONS):
        raise ProtocolError(
            f"this end speaks protocol versions {VERSIONS} and the other {hello['versions']}; "
            "install the same release of shmtransport on both"
        )
    if (theirs := hello.get("service")) != service:
        raise ProtocolError(
            f"this end is for {service!r} and the other for {theirs!r}; check the address, "
            "and install the same release of shmtransport on both"
        )
    return {role: nonce, role.other: hello["nonce"]}


def _rejection_reason(
    role: Role,
    options: Options,
    identity: PeerIdentity,
    shown: str,
    wanted: str,
    why_unknown: str,
    title: Callable[[Role], str],
) -> str:
    """Return why the peer is not trusted, or "" if it is."""
    me, other = title(role), title(role.other)
    fix = "give both ends the same authkey= or SHMTRANSPORT_AUTHKEY"
    if options.authkey:
        if hmac.compare_digest(shown.encode(), wanted.encode()):
            return ""
        has = "a different authkey" if shown else "no authkey"
        return f"the {me} has an authkey, and the {other} has {has}; {fix}"
    if identity is PeerIdentity.SAME_USER or options.insecure:
        return ""
    if identity is PeerIdentity.OTHER_USER:
        why_unknown = f"the {other} is another user"
    why_unknown = why_unknown or f"this sandbox does not say which user the {other} is"
    return f"the {me} has no authkey, and {why_unknown}; {fix}"


async def _refuse(channel: MessageChannel, error: AuthenticationError) -> NoReturn:
    try:
        await channel.send("refuse", error="authentication", reason=str(error))
    finally:
        raise error


async def agree(channel: MessageChannel, role: Role, options: Options) -> AgreedOptions:
    """Exchange options, and return what both ends accept: the smaller of each limit."""

    async def state_terms() -> None:
        await channel.send(
            "terms",
            transports=options.transports,
            ring_bytes=options.ring_bytes,
            max_message_bytes=options.max_message_bytes,
            process=f"pid {os.getpid()} on {os.uname().nodename!r}",
        )

    # In turn, so that a connector's refusal is read before anything is written to it.
    if role is Role.CONNECTOR:
        await state_terms()
    terms = await expect(channel, "terms")
    if role is Role.LISTENER:
        await state_terms()

    ring_bytes, limit = terms["ring_bytes"], terms["max_message_bytes"]
    if ring_bytes not in RING_BYTES_RANGE or limit not in MESSAGE_BYTES_RANGE:
        raise ProtocolError("the other end asked for sizes that are out of range")

    return AgreedOptions(
        peer=terms["process"],
        ruled_out=rule_out({role: options.transports, role.other: terms["transports"]}),
        ring_bytes=min(ring_bytes, options.ring_bytes),
        max_message_bytes=min(limit, options.max_message_bytes),
    )


def rule_out(allowed: Mapping[Role, Container[str]]) -> dict[str, str]:
    """Return each transport that an end does not allow, with the names of those ends."""
    ends = {name: [end for end in Role if name not in allowed[end]] for name in TRANSPORTS}
    return {name: " and the ".join(ends[name]) for name in TRANSPORTS if ends[name]}
