"""Connecting to a listener, with retries while it starts or is overloaded."""

import errno
import functools
import os
import socket
from collections.abc import Callable, Container, Coroutine, Iterable
from typing import Any, TypeVar

from shmtransport._errors import AuthenticationError, ProtocolError, TransportError
from shmtransport._net.address import Address, TcpAddress, parse_address
from shmtransport._net.control import Driver, connect_socket, run
from shmtransport._net.interfaces import on_each_link
from shmtransport._net.sockets import new_socket
from shmtransport._options import Deadline, Options, make_options
from shmtransport._pipe.negotiation import negotiate
from shmtransport._pipe.pipe import Pipe
from shmtransport._protocol.handshake import Role

T = TypeVar("T")
Handshake = Callable[[socket.socket], Coroutine[Any, None, T]]

# The kernel repeats a dropped SYN ever more slowly; a new socket connects sooner.
_CONNECT_SECONDS = 2.5
_FIRST_CONNECT_SECONDS = 0.25  # where there are other addresses to try
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.005, 0.25

# The errors that an overloaded listener causes, each with its explanation.
_WHILE_BUSY = {
    errno.EAGAIN: "its backlog is full; raise net.core.somaxconn",
    errno.ECONNRESET: "it hung up during the handshake",
    errno.EPIPE: "it hung up during the handshake",
    errno.ENOTCONN: "it hung up during the handshake",
    errno.ETIMEDOUT: "it did not answer",
    socket.EAI_AGAIN: "its host name cannot be looked up just now",
}
# And those of a listener that has not started yet, or whose name or network is not ready.
_WHILE_STARTING = _WHILE_BUSY | {
    errno.ECONNREFUSED: "nothing listens there",
    errno.ENOENT: "nothing listens there: the socket file does not exist",
    errno.EADDRNOTAVAIL: "this host has no address to reach it from",
    socket.EAI_FAIL: "its host name cannot be looked up just now",
    **dict.fromkeys(
        (socket.EAI_NONAME, socket.EAI_NODATA, socket.EAI_ADDRFAMILY), "its host name is not known"
    ),
    **dict.fromkeys(
        (errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN),
        "there is no route to its host",
    ),
}
# These are transient on TCP only.
_WHILE_ROUTED_AWAY = dict.fromkeys(
    (errno.EACCES, errno.EPERM, errno.EINVAL), "a route or a firewall rejects the connection"
)


def connect(
    address: str,
    timeout: float | None = 30.0,
    *,
    transports: Iterable[str] | None = None,
    authkey: bytes | None = None,
    insecure: bool = False,
    ring_bytes: int | None = None,
    max_message_bytes: int | None = None,
) -> Pipe:
    """Connect to a listener, and return a pipe on the best transport that works.

    It keeps trying while nothing listens, the host has no name or route yet, or the listener is
    overloaded. It returns once the handshake is done, even if the listener has not called `accept`.
    Ctrl-C ends it and leaves nothing open.

    Args:
        address: `unix:///path`, `unix://@name` or `tcp://host:port`.
        timeout: The seconds to keep trying for, or None for no limit.
        transports: The names from `TRANSPORTS` to allow. Their order is fixed. The default is
            `SHMTRANSPORT_TRANSPORTS`, or else all.
        authkey: A secret that the peer must prove too. The default is `SHMTRANSPORT_AUTHKEY`.
        insecure: With no key, trust any peer. Otherwise only the same user on a unix socket is.
        ring_bytes: The size of the ring in each direction, from 1 KiB to 1 GiB. The default is
            1 MiB, and the smaller of the two ends' values holds.
        max_message_bytes: The size of the largest message. The default is 16 GiB, and the smaller
            of the two ends' values holds.

    Raises:
        TimeoutError: No listener answered in time. The message names the last cause.
        AuthenticationError: One end does not trust the other.
        NoTransportError: None of the allowed transports works.
        ProtocolError: The peer is not a compatible release, or is not a pipe's listener.
        ValueError: An argument is wrong, or a `tcp://` address has neither a key nor `insecure`.
        OSError: The address cannot be used, as when its file may not be opened.
    """
    options = make_options(transports, authkey, insecure, ring_bytes, max_message_bytes)
    return run(connect_pipe(Driver(), address, options, timeout), Deadline(None))


async def connect_pipe(
    driver: Driver, address: str, options: Options, timeout: float | None
) -> Pipe:
    """Do the work of `connect`, and leave the waiting to `driver`."""
    target, deadline = parse_address(address), Deadline(timeout)
    if isinstance(target, TcpAddress):
        options.check_for_tcp("connector")
    return await _retry(driver, [target], pipe_handshake(options), deadline, None)


def pipe_handshake(options: Options) -> Handshake[Pipe]:
    """Return the handshake that makes a pipe from a connected socket."""
    return functools.partial(negotiate, role=Role.CONNECTOR, options=options)


def connect_to_listening(
    addresses: Iterable[str], run_handshake: Handshake[T], deadline: Deadline
) -> T:
    """Connect to a listener that has published its addresses, so a refusal is not retried."""
    return run(reach_listening(Driver(), addresses, run_handshake, deadline), deadline)


async def reach_listening(
    driver: Driver, addresses: Iterable[str], run_handshake: Handshake[T], deadline: Deadline
) -> T:
    """Do the work of `connect_to_listening`, and leave the waiting to `driver`."""
    targets = [each for address in addresses for each in on_each_link(parse_address(address))]
    return await _retry(driver, targets, run_handshake, deadline, _WHILE_BUSY)


def connect_with_retry(
    targets: list[Address],
    run_handshake: Handshake[T],
    deadline: Deadline,
    transient: dict[int, str] | None = None,
) -> T:
    """Try each address of one listener, and return the result of the first handshake.

    The errors in `transient` are retried until the deadline. By default, those are the errors of a
    listener that is still starting.
    """
    return run(_retry(Driver(), targets, run_handshake, deadline, transient), deadline)


async def _retry(
    driver: Driver,
    targets: list[Address],
    run_handshake: Handshake[T],
    deadline: Deadline,
    transient: dict[int, str] | None,
) -> T:
    if transient is None:
        is_tcp = isinstance(targets[0], TcpAddress)
        transient = _WHILE_STARTING | (_WHILE_ROUTED_AWAY if is_tcp else {})
    pause, connect_seconds = _FIRST_PAUSE_SECONDS, _FIRST_CONNECT_SECONDS
    while True:
        try:
            seconds = connect_seconds if len(targets) > 1 else _CONNECT_SECONDS
            return await _try_each(driver, targets, run_handshake, deadline, seconds, transient)
        except OSError as error:
            where = " or ".join(map(str, targets))
            if not (why := transient.get(error.errno or 0)):
                words = f"cannot connect to {where}: {error.strerror or error}"
                raise type(error)(error.errno, words) from None
            if deadline.passed:
                raise TimeoutError(f"timed out connecting to {where}: {why}") from error
        await driver.sleep(deadline.left(at_most=pause * os.urandom(1)[0] / 255))  # with jitter
        pause = min(2 * pause, _MAX_PAUSE_SECONDS)
        connect_seconds = min(2 * connect_seconds, _CONNECT_SECONDS)


async def _try_each(
    driver: Driver,
    targets: list[Address],
    run_handshake: Handshake[T],
    deadline: Deadline,
    connect_seconds: float,
    transient: Container[int],
) -> T:
    """Try each address once. One may lead to another process, which then fails the handshake."""
    errors: list[Exception] = []
    try:
        places = [each for target in targets for each in await driver.resolve(target, deadline)]
        for family, place in places:
            try:
                with new_socket(family) as sock:
                    limit = Deadline(deadline.left(at_most=connect_seconds))
                    await driver.run(connect_socket(sock, place), limit)
                    return await driver.run(run_handshake(sock), deadline)
            except (OSError, AuthenticationError, ProtocolError) as error:
                errors.append(error)
        # Prefer a refusal, which says the most, and then an error that is worth another try.
        raise max(
            errors, key=lambda it: 2 if isinstance(it, TransportError) else _is_in(it, transient)
        )
    finally:
        errors.clear()  # or their tracebacks would keep this frame in a cycle


def _is_in(error: Exception, codes: Container[int]) -> bool:
    return isinstance(error, OSError) and error.errno in codes
