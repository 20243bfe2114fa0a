"""Listening and connecting in an event loop."""

import asyncio
import contextlib
import errno
import select
import socket
from collections.abc import Coroutine, Iterable
from typing import Any, Self, TypedDict, TypeVar, Unpack, cast

from shmtransport._net.address import Address, parse_address
from shmtransport._net.control import Driver, Wait
from shmtransport._options import Deadline, make_options
from shmtransport._pipe import listener
from shmtransport._pipe.connect import connect_pipe
from shmtransport.aio._pipe import Pipe
from shmtransport.aio._waiters import Waiters, time_limit

T = TypeVar("T")


class _Options(TypedDict, total=False):
    transports: Iterable[str] | None
    authkey: bytes | None
    insecure: bool
    ring_bytes: int | None
    max_message_bytes: int | None


class _LoopDriver(Driver):
    async def run(self, steps: Coroutine[Any, None, T], deadline: Deadline) -> T:
        try:
            async with asyncio.timeout(deadline.left()):
                while True:
                    wait: Wait = steps.send(None)
                    await Waiters(wait.sock.fileno(), writes=wait.events == select.POLLOUT).wait()
        except StopIteration as end:
            return cast("T", end.value)
        except TimeoutError:
            raise TimeoutError(errno.ETIMEDOUT, "no answer") from None
        finally:
            steps.close()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def resolve(self, address: Address, deadline: Deadline) -> list[tuple[int, Any]]:
        if not address.needs_resolver:
            return address.resolve(deadline)
        with contextlib.suppress(TimeoutError):  # the loop's executor may be busy
            async with asyncio.timeout(deadline.left()):
                return await asyncio.to_thread(address.resolve, deadline)
        raise socket.gaierror(socket.EAI_AGAIN, "the name server did not answer")


class Listener:
    """An address that other processes connect to. `listen` makes one.

    As in a blocking listener, one background thread runs all the handshakes. Leaving an
    `async with` block closes it.
    """

    def __init__(self, blocking: listener.Listener) -> None:
        self._listener = blocking
        self._waiters = Waiters(blocking.fileno())

    @property
    def address(self) -> str:
        """The address to give to `connect`, with the real port if port 0 was asked for."""
        return self._listener.address

    async def accept(self, timeout: float | None = None) -> Pipe:
        """Return the pipe of the next client. A timeout or a cancellation loses no client.

        Raises the errors of `shmtransport.Listener.accept`.
        """
        with contextlib.suppress(TimeoutError):
            async with time_limit(timeout):
                await asyncio.sleep(0)  # so that a crowd of clients does not starve other tasks
                while True:
                    with contextlib.suppress(TimeoutError):
                        return Pipe(self._listener.accept(0))
                    await self._waiters.wait()
        return Pipe(self._listener.accept(0))  # whose TimeoutError names the cause

    async def close(self) -> None:
        """Stop listening. Tasks in `accept` get `ClosedError`, and accepted pipes stay open."""
        self._waiters.wake()
        self._listener.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"<shmtransport.aio.Listener on {self.address}>"


async def listen(address: str, **options: Unpack[_Options]) -> Listener:
    """Listen for pipes on an address, with the options and errors of `shmtransport.listen`."""
    if parse_address(address).needs_resolver:
        return Listener(await asyncio.to_thread(listener.listen, address, **options))
    return Listener(listener.listen(address, **options))


async def connect(address: str, timeout: float | None = 30.0, **options: Unpack[_Options]) -> Pipe:
    """Connect to a listener, with the options, retries and errors of `shmtransport.connect`.

    A cancellation leaves nothing open.
    """
    return Pipe(await connect_pipe(_LoopDriver(), address, make_options(**options), timeout))
