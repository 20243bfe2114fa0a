"""Listening for pipes."""

import collections
import contextlib
import io
import os
import socket
import weakref
from collections.abc import Callable, Iterable
from typing import Self

from shmtransport._errors import ClosedError
from shmtransport._native import create_eventfd
from shmtransport._net.acceptor import Acceptor, ConnectionHandler
from shmtransport._net.address import TcpAddress, parse_address
from shmtransport._net.server_socket import ServerSocket
from shmtransport._options import Deadline, Options, make_options
from shmtransport._os.forks import close_in_children, no_fork
from shmtransport._os.waiting import Notifier, call_last
from shmtransport._pipe.negotiation import negotiate
from shmtransport._pipe.pipe import Pipe
from shmtransport._protocol.handshake import Role


class _Event(io.FileIO):
    """An eventfd that closes with its last reference, and so never while a thread writes to it."""

    def __del__(self) -> None:
        self.close()


class _AcceptQueue(ConnectionHandler):
    """The pipes whose handshake is done, until `accept` takes them."""

    def __init__(self, options: Options) -> None:
        self._options = options
        # These take no lock, so a signal's handler may close a listener that is in `accept`.
        self.ready: collections.deque[Pipe] = collections.deque()
        self.changed = Notifier()
        self.event: _Event | None = None  # made by the first `fileno`
        self._has_stopped = False

    async def handle_client(
        self, sock: socket.socket, on_authenticated: Callable[[], None]
    ) -> None:
        self.ready.append(await negotiate(sock, Role.LISTENER, self._options, on_authenticated))
        self.changed.notify()
        self.update_event()

    def take(self) -> Pipe:
        """Return the oldest pipe, or raise `IndexError`. Ctrl-C leaves it in the queue."""
        pipe = call_last(self.ready.popleft)
        try:
            self.update_event()
        except BaseException:
            self.ready.appendleft(pipe)
            self.update_event()
            raise
        return pipe

    def update_event(self) -> None:
        """Make `event` readable exactly if `accept` would not wait.

        There is no lock, so it goes on until no other thread has changed the answer meanwhile.
        """
        event, shown = self.event, None
        while event and shown != (is_due := bool(self.ready or self._has_stopped)):
            if shown := is_due:
                os.eventfd_write(event.fileno(), 1)
            else:
                event.read(8)

    def unclaimed(self) -> int:
        return len(self.ready)

    def stop(self) -> None:
        self.changed.notify()
        self._has_stopped = True
        self.update_event()
        with contextlib.suppress(IndexError):
            while True:  # as a failure, so that no client thinks that its messages were read
                self.ready.popleft()._abort()


class Listener:
    """An address that other processes connect to. `listen` makes one.

    A background thread runs the handshakes, so a slow client holds up no other. Leaving a `with`
    block closes the listener, and so does dropping it. It cannot be used in a forked child.
    """

    def __init__(self, server: ServerSocket, options: Options) -> None:
        self._address = str(server.address)
        self._owner = os.getpid()
        self._queue = _AcceptQueue(options)
        self._acceptor = Acceptor(server, self._queue)
        weakref.finalize(self, _close, self._acceptor, self._queue, self._owner)

    @property
    def address(self) -> str:
        """The address to give to `connect`, with the real port if port 0 was asked for."""
        return self._address

    def accept(self, timeout: float | None = None) -> Pipe:
        """Return the pipe of the next client.

        A client whose handshake fails is logged and skipped. A timeout or Ctrl-C loses no client.

        Args:
            timeout: The seconds to wait, or None for no limit.

        Raises:
            TimeoutError: Nobody connected in time. The message names the last client that failed.
            ClosedError: The listener is closed, or belongs to the parent process.
        """
        self._check_open()
        deadline, acceptor, queue = Deadline(timeout), self._acceptor, self._queue
        while queue.changed.wait_for(lambda: bool(queue.ready) or acceptor.closed, deadline):
            self._check_open()
            try:
                return queue.take()
            except IndexError:  # another thread was first
                pass
        earlier = acceptor.last_error and f"; earlier, {acceptor.last_error}"
        raise TimeoutError(f"timed out: nobody connected to {self.address}{earlier}")

    def fileno(self) -> int:
        """Return a descriptor to select for reading, which the listener owns.

        It is readable exactly when `accept` would not wait, so not for a client that is still in
        its handshake. Unregister it before closing the listener.

        Raises:
            ClosedError: The listener is closed, or belongs to the parent process.
        """
        self._check_open()
        with no_fork:
            event = self._queue.event = self._queue.event or _Event(call_last(create_eventfd))
            close_in_children(event)
        self._queue.update_event()
        return event.fileno()

    def _check_open(self) -> None:
        if os.getpid() != self._owner:
            raise ClosedError(
                f"the listener on {self.address} belongs to the process that forked this one"
            )
        if self._acceptor.closed:
            raise ClosedError(f"the listener on {self.address} is closed")

    def close(self) -> None:
        """Stop listening, and drop the clients that were not accepted. Accepted pipes stay open."""
        _close(self._acceptor, self._queue, self._owner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<shmtransport.Listener on {self.address}>"


def _close(acceptor: Acceptor, queue: _AcceptQueue, owner: int) -> None:
    if os.getpid() == owner:
        acceptor.close()
        queue.event = None


def listen(
    address: str,
    *,
    transports: Iterable[str] | None = None,
    authkey: bytes | None = None,
    insecure: bool = False,
    ring_bytes: int | None = None,
    max_message_bytes: int | None = None,
) -> Listener:
    """Listen for pipes on an address.

    A stale socket file is replaced, and any other file is left alone.

    Args:
        address: `unix:///path`, `unix://@name` or `tcp://host:port`. Port 0 picks a free one.
        transports: As for `connect`.
        authkey: As for `connect`.
        insecure: As for `connect`.
        ring_bytes: As for `connect`.
        max_message_bytes: As for `connect`.

    Raises:
        ValueError: An argument is wrong, or a `tcp://` address has neither a key nor `insecure`.
        OSError: The address is in use, or cannot be bound.
    """
    place = parse_address(address)
    options = make_options(transports, authkey, insecure, ring_bytes, max_message_bytes)
    if isinstance(place, TcpAddress):
        options.check_for_tcp("listener")
    server = ServerSocket(place, open_to_all_users=bool(options.authkey or options.insecure))
    try:
        return Listener(server, options)
    except BaseException:
        server.close()
        raise
