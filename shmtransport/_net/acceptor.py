"""A server's one thread for handshakes. It runs all at once, so no client holds up another."""

import abc
import contextlib
import io
import logging
import resource
import select
import socket
import sys
import time
from collections.abc import Callable, Coroutine
from typing import Any

from shmtransport._errors import TransportError
from shmtransport._native import create_eventfd
from shmtransport._net.control import Wait
from shmtransport._net.server_socket import ServerSocket
from shmtransport._net.sockets import accept_socket
from shmtransport._os.forks import close_in_children, no_fork
from shmtransport._os.threads import Thread
from shmtransport._os.waiting import call_last

# Only authentication has a time limit. After it, a slow client may just be in a debugger.
AUTHENTICATION_SECONDS = 60.0
_MAX_UNACCEPTED = 1024
# When descriptors run short, a client that has not authenticated in this long is evicted.
_EVICTION_SECONDS = 1.0
_PAUSE_SECONDS = 0.05

_log = logging.getLogger("shmtransport")


class ConnectionHandler(abc.ABC):
    """What a server does with its clients. Every method is called on the acceptor's thread."""

    @abc.abstractmethod
    async def handle_client(
        self, sock: socket.socket, on_authenticated: Callable[[], None]
    ) -> None:
        """Run the handshake with one client. The handler owns the socket from now on."""

    def unclaimed(self) -> int:
        """Return how many clients are connected, and hold descriptors, but are not in use yet."""
        return 0

    @abc.abstractmethod
    def stop(self) -> None:
        """Called once, when no more clients will come."""


class _PendingClient:
    def __init__(self, sock: socket.socket, handler: ConnectionHandler) -> None:
        self.arrived = time.monotonic()
        self.authenticated = False
        self.steps: Coroutine[Any, None, None] = handler.handle_client(
            sock, self._mark_authenticated
        )

    def _mark_authenticated(self) -> None:
        self.authenticated = True


def _share_of_descriptors() -> int:
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, _MAX_UNACCEPTED)


class Acceptor:
    """Accepts clients on `server`, which it then owns, and hands them to `handler`.

    `capacity` returns how many clients may be in their handshake, or unclaimed, just now.
    """

    def __init__(
        self,
        server: ServerSocket,
        handler: ConnectionHandler,
        capacity: Callable[[], int] = _share_of_descriptors,
        eviction_seconds: float = _EVICTION_SECONDS,
    ) -> None:
        self.closed = False
        self.last_error = ""
        self._server = server
        self._handler = handler
        self._capacity = capacity
        self._eviction_seconds = eviction_seconds
        self._poller = select.poll()
        self._pending: dict[int, _PendingClient] = {}  # by the descriptor that each waits on
        self._paused_until = 0.0
        # Shutting the socket down would do on Linux, but it wakes no poll under gVisor.
        with no_fork:
            close_in_children(wake_up := io.FileIO(call_last(create_eventfd), "w"))
        self._wake_up = wake_up
        self._poller.register(wake_up, select.POLLIN)
        server.before_close = self.stop_listening
        try:
            self._thread = Thread(self._run)
        except OSError:
            wake_up.close()
            raise

    def stop_listening(self) -> None:
        """Refuse new clients at once. The thread then drops those that are in their handshake."""
        self.closed = True
        with no_fork:  # so that the thread closes neither meanwhile
            with contextlib.suppress(OSError):
                self._server.sock.shutdown(socket.SHUT_RDWR)
            if not self._wake_up.closed:
                self._wake_up.write((1).to_bytes(8, sys.byteorder))

    def close(self) -> None:
        """Stop listening, and wait for the thread to end."""
        self.stop_listening()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self.closed:
                try:
                    self._serve()
                except (OSError, MemoryError) as error:
                    self._log_problem(f"cannot serve clients for now: {error!r}")
                    time.sleep(_PAUSE_SECONDS)
        finally:
            self.closed = True
            with no_fork:
                self._server.before_close = object
                self._server.close()
                self._wake_up.close()
            for client in self._pending.values():
                client.steps.close()
            self._handler.stop()

    def _serve(self) -> None:
        server = self._server.sock.fileno()
        paused = time.monotonic() < self._paused_until
        self._poller.register(server, 0 if paused else select.POLLIN)
        seconds = _PAUSE_SECONDS if paused else 1.0 if self._pending else None
        events = dict(self._poller.poll(seconds and 1000 * seconds))
        if self.closed:
            return
        # Taken out first, because a client that leaves frees its descriptor's number for another.
        for client in [self._take(descriptor) for descriptor in events.keys() - {server}]:
            self._advance(client)
        if server in events and not self.closed:
            self._accept_waiting()
        self._evict(older_than=AUTHENTICATION_SECONDS)

    def _take(self, descriptor: int) -> _PendingClient:
        self._poller.unregister(descriptor)
        return self._pending.pop(descriptor)

    def _accept_waiting(self) -> None:
        # Beyond this, clients wait in the kernel's backlog, where they cost this process nothing.
        free = max(self._capacity(), 1) - len(self._pending) - self._handler.unclaimed()
        arrivals: list[socket.socket] = []
        try:
            while len(arrivals) < free:
                arrivals.append(accept_socket(self._server.sock))
            self._evict_and_pause()
        except (BlockingIOError, ConnectionAbortedError):
            pass
        except OSError as error:
            if not self.closed:  # or else the error comes from shutting the socket down
                self._log_problem(f"cannot accept ({error.strerror}); check ulimit -n")
                self._evict_and_pause()
        for sock in arrivals:
            self._advance(_PendingClient(sock, self._handler))

    def _evict_and_pause(self) -> None:
        self._evict(older_than=self._eviction_seconds)
        self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def _evict(self, older_than: float) -> None:
        cutoff = time.monotonic() - older_than
        for descriptor, client in list(self._pending.items()):
            if client.arrived < cutoff and not client.authenticated:
                self._take(descriptor).steps.close()
                self._log_problem("a client did not finish its handshake", logging.DEBUG)

    def _advance(self, client: _PendingClient) -> None:
        try:
            wait: Wait = client.steps.send(None)
        except StopIteration:
            pass
        except ConnectionError:  # health checks do this routinely
            self._log_problem("a client hung up during its handshake", logging.DEBUG)
        except (TransportError, OSError, MemoryError) as error:
            self._log_problem(f"a client was refused: {error}")
        else:
            self._pending[wait.sock.fileno()] = client
            self._poller.register(wait.sock, wait.events)

    def _log_problem(self, problem: str, level: int = logging.WARNING) -> None:
        if problem != self.last_error:
            _log.log(level, "%s: %s", self._server.address, problem)
        self.last_error = problem
