"""The control connection: handshake messages over a non-blocking socket.

A handshake is a coroutine that yields a `Wait` whenever it would block. A connector drives one
with `run`, a group's rank drives many with `run_all`, and an `Acceptor` many on its one thread.
"""

import array
import contextlib
import errno
import os
import select
import socket
import threading
import time
import types
from collections.abc import Coroutine, Generator
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from shmtransport._net.address import Address, shortened
from shmtransport._options import Deadline
from shmtransport._os.forks import no_fork
from shmtransport._os.segments import Segment
from shmtransport._os.threads import refuse_green_threads
from shmtransport._os.waiting import call_last
from shmtransport._protocol.messages import Decoder, Message, encode

T = TypeVar("T")


@dataclass(frozen=True)
class Wait:
    """Await this to pause until the socket has these poll events."""

    sock: socket.socket
    events: int
    seconds: float | None = None  # after which a connector goes on, ready or not

    def __await__(self) -> Generator["Wait", None, None]:
        yield self


def run(steps: Coroutine[Any, None, T], deadline: Deadline) -> T:
    """Drive a handshake on the calling thread, and return its result."""
    if not hasattr(select, "poll"):  # eventlet removes it
        steps.close()
        refuse_green_threads()
    # Only the main thread has to check for signals, and many others would compete for the GIL.
    interval = 0.1 if threading.get_ident() == threading.main_thread().ident else 1.0
    try:
        while True:
            wait: Wait = steps.send(None)
            poller = select.poll()
            poller.register(wait.sock, wait.events)
            step_deadline = Deadline(wait.seconds)
            while not (poller.poll(1000 * deadline.left(at_most=interval)) or step_deadline.passed):
                if deadline.passed:
                    raise TimeoutError(errno.ETIMEDOUT, "no answer")
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        steps.close()


class Driver:
    """The ways in which a connector waits. These block the thread, and `aio` overrides them."""

    async def run(self, steps: Coroutine[Any, None, T], deadline: Deadline) -> T:
        """Drive a handshake, and return its result."""
        return run(steps, deadline)

    async def sleep(self, seconds: float) -> None:
        """Pause before another attempt."""
        time.sleep(seconds)

    async def resolve(self, address: Address, deadline: Deadline) -> list[tuple[int, Any]]:
        """Look the address up."""
        return address.resolve(deadline)


class InterleavingDriver(Driver):
    """Passes each wait of a connector up to `run_all`, which says whether the socket is ready."""

    @types.coroutine
    def run(self, steps: Coroutine[Any, None, T], deadline: Deadline) -> Generator[Wait, bool, T]:
        """Drive a handshake, and return its result."""
        try:
            while True:
                wait: Wait = steps.send(None)
                while not (yield wait):
                    if deadline.passed:
                        raise TimeoutError(errno.ETIMEDOUT, "no answer")
        except StopIteration as end:
            return cast("T", end.value)
        finally:
            steps.close()


def run_all(connectors: list[Coroutine[Any, Any, None]], at_once: int) -> None:
    """Drive connectors that use an `InterleavingDriver`. The first error ends them all."""
    poller, unstarted = select.poll(), iter(connectors)
    waiting: dict[int, Coroutine[Any, Any, None]] = {}  # by the descriptor that each waits on

    def advance(steps: Coroutine[Any, Any, None], is_ready: bool | None) -> None:
        with contextlib.suppress(StopIteration):
            wait: Wait = steps.send(is_ready)
            waiting[wait.sock.fileno()] = steps
            poller.register(wait.sock, wait.events)

    try:
        while True:
            while len(waiting) < at_once and (steps := next(unstarted, None)):
                advance(steps, None)
            if not waiting:
                return
            ready = dict(poller.poll(100))  # milliseconds between checks of the deadlines
            for descriptor in ready or list(waiting):
                poller.unregister(descriptor)
                advance(waiting.pop(descriptor), bool(ready))
    finally:
        for steps in connectors:
            steps.close()


class ControlConnection:
    """A `MessageChannel` on a socket.

    A descriptor that arrives is added to `segments`. Without that list, the kernel drops it.
    """

    def __init__(self, sock: socket.socket, segments: list[Segment] | None = None) -> None:
        self.sock = sock
        self._segments = segments

    async def send(self, kind: str, /, **fields: object) -> None:
        """Send one message."""
        await self._write(encode(kind, **fields), [])

    async def send_descriptor(self, descriptor: int, kind: str, /, **fields: object) -> None:
        """Send one message with a descriptor attached, over a unix socket."""
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))
        await self._write(encode(kind, **fields), [rights])

    async def _write(self, data: bytes, rights: list[Any]) -> None:
        while data:
            try:
                data = data[self.sock.sendmsg([data], rights, socket.MSG_NOSIGNAL) :]
                rights = []
            except BlockingIOError:
                await Wait(self.sock, select.POLLOUT)

    def peek(self, count: int) -> bytes | None:
        """Return bytes without consuming them: None if none have come, and b"" at the end."""
        try:
            return self.sock.recv(count, socket.MSG_PEEK)
        except BlockingIOError:
            return None

    async def receive(self) -> Message:
        """Return the next message, reading nothing beyond it."""
        decoder = Decoder()
        while True:
            try:
                piece = self._read(decoder.missing)
            except BlockingIOError:
                await Wait(self.sock, select.POLLIN)
                continue
            if not piece:
                raise ConnectionResetError(
                    errno.ECONNRESET, "the other end hung up during the handshake"
                )
            if message := decoder.feed(piece):
                return message

    def _read(self, count: int) -> bytes:
        if self._segments is None or self._segments:
            return self.sock.recvmsg(count)[0]
        # Not socket.recv_fds: it ignores its flags, and the descriptor must not be inherited.
        space, descriptor = socket.CMSG_LEN(4), memoryview(bytearray(4)).cast("i")
        raw = descriptor.cast("B")
        with no_fork:
            piece, extras, *_ = call_last(self.sock.recvmsg, count, space, socket.MSG_CMSG_CLOEXEC)
            if extras and extras[0][2]:
                raw[:] = extras[0][2]  # decoding it with a call would let Ctrl-C leak it
                self._segments.append(Segment(descriptor[0]))
        return piece


async def connect_socket(sock: socket.socket, target: Any) -> None:
    """Connect to one resolved address, or raise `OSError`."""
    if sock.family != socket.AF_UNIX:
        # Or a chance connection to itself would, in TIME_WAIT, keep the listener from its port.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with shortened(target) as name:
        code = sock.connect_ex(name)
    if code == errno.EINPROGRESS:
        await Wait(sock, select.POLLOUT)
        code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    # Connecting to a free local port can, by chance, connect a TCP socket to itself.
    if not code and sock.getsockname() == sock.getpeername():
        code = errno.ECONNREFUSED
    if code:
        raise OSError(code, os.strerror(code))
