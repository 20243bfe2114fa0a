"""The master's server: one thread that serves every client, and never blocks on any of them.

Each turn of its loop does this:

    serve_store (C)      waits for requests, and runs small SETs, GETs and ADDs in the steps below
         |
    sweep                reads every pipe again, to find requests that were sent earlier
         |
    order_requests (C)   sorts them by time, and defers the newest to the next turn
         |
    _handle_events       applies each request to the `Table`, and responds

Two things could block the thread, and both are turned into state instead:

- A request for keys that are missing is kept in `_waiters`, under each such key. Writing the last
  of them completes the request, or runs it again. The server keeps no timers: a client whose
  timeout passes sends CANCEL.
- A response that does not fit in the pipe is kept in the client's `unsent`, until the pipe is
  writable. A client with too many requests and responses pending is dropped.

A popped item is kept until the client sends CONFIRM. If the client sends WITHDRAW instead, because
its caller was interrupted, the item goes back to the front of its queue.
"""

import contextlib
import logging
import struct
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from shmtransport import _native
from shmtransport._errors import PeerClosedError, PeerDiedError, ProtocolError, TransportError
from shmtransport._native import order_requests
from shmtransport._options import Deadline
from shmtransport._os.threads import Thread
from shmtransport._pipe.pipe import Pipe
from shmtransport._store import protocol
from shmtransport._store.protocol import DONE, MAX_MESSAGE_BYTES, REQUEST, RESPONSE
from shmtransport._store.table import MissingKeys, OperationError, Table

# The limit for one client. It counts requests that wait for a key, and responses not yet sent.
MAX_PENDING_RESPONSES = 4096
_DRAIN_SECONDS = 5.0

_log = logging.getLogger("shmtransport")
# Each event is a pipe with a request, with its error, or with None if it has become writable.
Events = list[tuple[Pipe, bytes | Exception | None]]


@dataclass(eq=False, slots=True)
class _Client:
    """The server's state for one client."""

    pipe: Pipe
    unsent: deque[tuple[bytes, ...]] = field(default_factory=deque)
    waiting: dict[int, "_Request"] = field(default_factory=dict)  # by request number
    popped: dict[int, tuple[bytes, bytes]] = field(default_factory=dict)  # unconfirmed key and item


@dataclass(eq=False, slots=True)
class _Request:
    """A request being run. While it waits, `missing` and `retry` are those of its `MissingKeys`."""

    client: _Client
    number: int
    operation: int
    key: bytes
    body: bytes
    missing: set[bytes] = field(default_factory=set)
    retry: bool = False


class Server:
    """Starts its thread at once, and serves the pipes given to `add_client` until `stop`."""

    def __init__(self) -> None:
        self._table = Table(self._on_written)
        self._clients: dict[Pipe, _Client] = {}
        self._waiters: dict[bytes, dict[_Request, None]] = {}  # by key, oldest first
        self._new_pipes: deque[Pipe] = deque()
        self._stopping = self._has_finished = False
        self._poller = _native.Poller()
        self._thread = Thread(self._run)

    def add_client(self, pipe: Pipe) -> None:
        """Serve the client at the other end of this pipe. Any thread may call this."""
        self._new_pipes.append(pipe)
        self._poller.wake()

    def stop(self, *, finished: bool = False) -> None:
        """Run the requests that have arrived, send their responses, and close every pipe.

        Unless `finished`, the clients get PeerDiedError instead of PeerClosedError.
        """
        self._has_finished |= finished and not self._stopping
        self._stopping = True
        self._poller.wake()
        self._thread.join()

    def _run(self) -> None:
        try:
            self._serve()
            self._drain_responses()
        finally:
            self._poller.close()
            self._table.values.clear()
            deadline = Deadline(1)
            for pipe in [*self._clients, *self._new_pipes]:
                _close_pipe(pipe, deadline.left(at_most=1), finished=self._has_finished)

    def _serve(self) -> None:
        sweep, clock = self._poller.sweep, time.monotonic_ns
        deferred: Events = []
        while not self._stopping:
            while self._new_pipes:
                self._register(self._new_pipes.popleft())
            due = self._poller.serve_store(deferred, self._table.values, self._waiters)
            due, deferred = order_requests(due, clock(), sweep())
            self._handle_events(due)
            del due  # otherwise an idle master would keep its last request in memory
        due, deferred = order_requests(deferred, clock(), sweep())
        self._handle_events(due + deferred)

    def _register(self, pipe: Pipe) -> None:
        try:
            self._poller.watch(pipe, True, False)
            self._clients[pipe] = _Client(pipe)
        except (OSError, MemoryError) as error:
            _log.warning("a store cannot serve %r: %r", pipe, error)
            _close_pipe(pipe, 0)

    def _handle_events(self, events: Events) -> None:
        for pipe, event in events:
            if (client := self._clients.get(pipe)) is None:
                continue
            try:
                if isinstance(event, bytes):
                    self._handle_request(client, event)
                elif event is None:
                    self._flush(client)
                else:
                    self._drop(client, event)
            except (ProtocolError, struct.error, MemoryError) as error:
                self._drop(client, error)

    def _handle_request(self, client: _Client, message: bytes) -> None:
        _, number, operation, key_bytes = REQUEST.unpack_from(message)
        end = REQUEST.size + key_bytes
        if end > len(message):
            raise ProtocolError("a request ends in the middle of its key")
        key, body = message[REQUEST.size : end], message[end:]
        if operation == protocol.CANCEL:
            self._cancel(client, protocol.unpack_integer(body))
        elif operation == protocol.WITHDRAW:
            self._withdraw(client, protocol.unpack_integer(body))
        elif operation == protocol.CONFIRM:
            client.popped.pop(protocol.unpack_integer(body), None)
        elif number in client.waiting:
            raise ProtocolError(f"request {number} was sent twice")
        else:
            self._apply(_Request(client, number, operation, key, body))
        if len(client.unsent) + len(client.waiting) > MAX_PENDING_RESPONSES:
            raise ProtocolError(f"more than {MAX_PENDING_RESPONSES} responses are pending")

    def _apply(self, request: _Request) -> None:
        try:
            result = self._table.apply(request.operation, request.key, request.body)
        except OperationError as error:
            self._respond(request.client, request.number, error.outcome, ())
            return
        if isinstance(result, MissingKeys):
            request.missing, request.retry = set(result.keys), result.retry
            request.client.waiting[request.number] = request
            for key in request.missing:
                self._waiters.setdefault(key, {})[request] = None
            return
        is_connected = self._respond(request.client, request.number, DONE, result)
        if request.operation == protocol.POP:
            if is_connected:
                request.client.popped[request.number] = request.key, result[0]
            else:
                self._table.undo_pop(request.key, result[0])

    def _on_written(self, key: bytes) -> None:
        """Resume the requests for which this was the last missing key."""
        for request in self._waiters.pop(key, ()):
            request.missing.remove(key)
            if not request.missing:
                del request.client.waiting[request.number]
                if request.retry:
                    self._apply(request)
                else:
                    self._respond(request.client, request.number, DONE, ())

    def _cancel(self, client: _Client, number: int) -> None:
        if request := client.waiting.pop(number, None):
            self._stop_waiting(request)
            missing = protocol.pack_list(sorted(request.missing))
            self._respond(client, number, protocol.CANCELLED, (missing,))

    def _withdraw(self, client: _Client, number: int) -> None:
        if request := client.waiting.pop(number, None):
            self._stop_waiting(request)
            if request.operation == protocol.BARRIER:
                self._table.leave_barrier(request.key)
        elif popped := client.popped.pop(number, None):
            self._table.undo_pop(*popped)
            self._on_written(popped[0])

    def _stop_waiting(self, request: _Request) -> None:
        for key in request.missing:
            del self._waiters[key][request]
            if not self._waiters[key]:
                del self._waiters[key]

    def _respond(self, client: _Client, number: int, outcome: int, body: Sequence[bytes]) -> bool:
        """Send a response, if the request wants one, and return False if the client is gone.

        Such a client is not dropped yet, because its pipe may still hold requests to apply.
        """
        if not number:
            return True
        parts: tuple[bytes, ...] = (RESPONSE.pack(number, outcome), *body)
        if sum(map(len, parts)) > MAX_MESSAGE_BYTES:
            parts = (RESPONSE.pack(number, protocol.TOO_LARGE),)
        return self._send(client, parts)

    def _send(self, client: _Client, parts: tuple[bytes, ...]) -> bool:
        if not client.unsent:
            try:
                if client.pipe._offer(parts, 0):
                    return True
            except (TransportError, OSError):
                return False
            self._poller.watch(client.pipe, True, True)
        client.unsent.append(parts)
        return True

    def _flush(self, client: _Client) -> None:
        try:
            while client.unsent and client.pipe._offer(client.unsent[0], 0):
                client.unsent.popleft()
        except (TransportError, OSError):
            client.unsent.clear()
        if not client.unsent:
            self._poller.watch(client.pipe, True, False)

    def _drop(self, client: _Client, why: Exception) -> None:
        if not isinstance(why, PeerClosedError | PeerDiedError):
            _log.warning("a store dropped its client %r: %r", client.pipe, why)
        for request in client.waiting.values():
            self._stop_waiting(request)
        client.waiting.clear()
        del self._clients[client.pipe]
        self._poller.forget(client.pipe)
        _close_pipe(client.pipe, 0)

    def _drain_responses(self) -> None:
        deadline = Deadline(_DRAIN_SECONDS)
        while not deadline.passed and any(client.unsent for client in self._clients.values()):
            events = self._poller.gather(deadline.left(at_most=_DRAIN_SECONDS))
            self._handle_events([item for item in events if not isinstance(item[1], bytes)])


def _close_pipe(pipe: Pipe, seconds: float, *, finished: bool = False) -> None:
    with contextlib.suppress(TransportError, OSError):
        pipe._close(seconds, finished)
