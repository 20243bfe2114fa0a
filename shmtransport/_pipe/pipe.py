"""One end of a connection. Sending and receiving are the C core's own methods."""

import contextlib
import pickle
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

from shmtransport import _errors, _native, _objects
from shmtransport._options import Deadline, whole_number
from shmtransport._os.finalizers import Closable
from shmtransport._os.forks import no_fork
from shmtransport._os.segments import unavailable_on_error
from shmtransport._os.unwinding import Ending, escaping_error
from shmtransport._os.waiting import WaitLogger, call_last
from shmtransport._pipe.pool import Pool, Slot, keep_memory
from shmtransport._protocol.handshake import AgreedOptions
from shmtransport._selection import Selection, UnavailableError
from shmtransport._transports.base import Negotiated

FAILURES: dict[str, tuple[type[Exception], str]] = {
    "peer-closed": (_errors.PeerClosedError, "{peer} closed the pipe"),
    "peer-died": (_errors.PeerDiedError, "{peer} died, or was cut off, without closing the pipe"),
    "peer-silent": (
        _errors.PeerDiedError,
        f"the host of {{peer}} has not answered for {_native.SILENCE_SECONDS} s",
    ),
    "unread": (_errors.PeerDiedError, "{peer} died before it had received every message"),
    "corrupt": (
        _errors.ProtocolError,
        "the pipe to {peer} is corrupt: something else wrote to its memory or its socket",
    ),
    "closed": (_errors.ClosedError, "the pipe to {peer} is closed"),
    "forked": (
        _errors.ClosedError,
        "the pipe to {peer} belongs to the process that forked this one; connect again here",
    ),
    "busy-sending": (_errors.BusyError, "another call is sending on the pipe to {peer}"),
    "busy-receiving": (_errors.BusyError, "another call is receiving on the pipe to {peer}"),
    "too-large": (
        _errors.MessageTooLargeError,
        "a message of {amount} bytes is above the limit of {limit} that was agreed with {peer}; "
        "raise max_message_bytes on both ends",
    ),
    "send-timeout": (TimeoutError, "timed out: {peer} did not take a message of {amount} bytes"),
    "receive-timeout": (TimeoutError, "timed out: no whole message came from {peer}"),
    "close-timeout": (
        TimeoutError,
        "timed out: {peer} has not taken every message, and the rest may be lost",
    ),
}


class Stats(NamedTuple):
    """How many whole messages a pipe has sent and received, and their bytes."""

    messages_sent: int
    bytes_sent: int
    messages_received: int
    bytes_received: int


class Copies(NamedTuple):
    """How many messages `reserve` and `recv_view` had to copy, and why `reserve` last had to."""

    sent: int
    received: int
    reason: str


@dataclass(slots=True)
class _Viewing:
    """Unlike a generator, this gives Ctrl-C no chance between the receive and the block."""

    pipe: _native.Endpoint
    timeout: float | None

    def __enter__(self) -> memoryview:
        return call_last(self.pipe._recv_view, self.timeout)

    def __exit__(self, *_: object) -> None:
        """Releasing the view would be unsafe: `torch.frombuffer` keeps it, but does not lock it."""


class Pipe(_native.Endpoint, Closable):
    """One end of a duplex connection that carries whole messages, once each and in order.

    `connect` and `Listener.accept` make pipes. Threads that send take turns. One thread may receive
    meanwhile, and a second receiver gets `BusyError`. Every timeout is in seconds, and None means
    no limit. Leaving a `with` block closes the pipe. It cannot be pickled, or used in a forked
    child.

    Iterating over it yields each message as bytes. The loop ends when the peer closes, and raises
    `PeerDiedError` if the peer dies.
    """

    _is_awaited_by_children = False

    def __init__(self, link: Negotiated, selection: Selection, agreed: AgreedOptions) -> None:
        self._selection = selection
        self._agreed = agreed
        self._ring_bytes = link.ring_bytes
        self._pool = Pool(self.transport)
        self._has_pool = bool(link.mapping) and link.control.sock.family == socket.AF_UNIX
        self._sends_copied, self._why_copied = 0, ""
        with no_fork:
            super().__init__(
                link.control.sock,
                self.transport == "tcp",
                link.mapping,
                agreed.max_message_bytes,
                link.busy_poll_seconds,
                self.transport == "shm-memfd",
            )

    @property
    def transport(self) -> str:
        """The name of the transport that was selected, one of `TRANSPORTS`."""
        return self._selection[-1].transport

    @property
    def selection(self) -> Selection:
        """Each transport that was tried, in order, and why it was or was not selected."""
        return self._selection

    @property
    def ring_bytes(self) -> int | None:
        """The size of the ring in each direction, or None on a socket."""
        return self._ring_bytes

    @property
    def stats(self) -> Stats:
        """The counts of messages and bytes so far."""
        return Stats(*self._counters()[:4])

    @property
    def copies(self) -> Copies:
        """The counts of messages that `reserve` and `recv_view` copied, and the last reason."""
        return Copies(self._sends_copied, self._counters()[4], self._why_copied)

    @property
    def closed(self) -> bool:
        """Whether this end is closed, as it is in a forked child. It says nothing of the peer."""
        return self._is_closed()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        try:
            return call_last(self.recv)
        except _errors.PeerClosedError:
            raise StopIteration from None

    def send_object(self, obj: object, timeout: float | None = None) -> None:
        """Pickle an object and send it. Arrays and CPU tensors go straight from their own memory.

        After a timeout, or Ctrl-C while it waits, the object is never delivered, and the pipe
        stays usable.

        Args:
            obj: Any picklable object.
            timeout: The seconds to wait for the peer to make space.

        Raises:
            TimeoutError: The peer did not take it in time.
            MessageTooLargeError: Its pickle is above `max_message_bytes`.
            PeerClosedError: The peer has closed its end.
            PeerDiedError: The peer died or failed.
        """
        self._send_parts(_objects.dump(obj), timeout)

    def recv_object(self, timeout: float | None = None) -> Any:
        """Receive the next message and unpickle it.

        A timeout or Ctrl-C loses nothing, even while the object is being unpickled. A message that
        fails to unpickle raises pickle's error and is used up, and the pipe stays usable.

        Args:
            timeout: The seconds to wait for a whole message.

        Raises:
            TimeoutError: No whole message came in time.
            PeerClosedError: The peer finished, and every message has been received.
            PeerDiedError: The peer died or failed, and every message has been received.
        """
        try:
            return call_last(self._recv_object, timeout)
        except _errors.PeerClosedError:
            raise
        except EOFError as error:  # which the caller would take for the end of the pipe
            raise pickle.UnpicklingError(f"the message is not a whole pickle: {error}") from error

    @contextlib.contextmanager
    def reserve(self, length: int, timeout: float | None = None) -> Iterator[memoryview]:
        """Give a `with` block a buffer to write a message in, and send it when the block ends.

        Nothing is sent after an exception. The buffer starts with arbitrary bytes, and writes
        after the block never reach the peer. If no shared memory is free, the message is copied,
        and `copies` counts that. The errors are those of `send`.

        Args:
            length: The size of the message, in bytes.
            timeout: The seconds to wait for the peer, before and after the block together.
        """
        length, deadline = whole_number("length", length, 0), Deadline(timeout)
        self._progress()  # raises if this end is closed
        if length > self._agreed.max_message_bytes:
            raise self._failure("too-large", length)
        slot, buffer, reason = None, memoryview(bytearray()), ""
        try:
            if length:
                slot, buffer = self._lend(length, deadline)
        except UnavailableError as error:
            buffer, reason = memoryview(bytearray(length)), str(error)
        timeout, memory = deadline.left(), buffer.obj
        keep_memory(buffer)
        try:
            yield buffer
        finally:
            with contextlib.suppress(BufferError):
                buffer.release()
        try:
            with unavailable_on_error("map the segment again"):
                if slot:
                    slot.revoke()
        except UnavailableError as error:
            slot, reason = None, str(error)
        if slot:
            self._send_slot(slot, slot.index, timeout)
        else:
            self.send(memory, timeout)
            self._sends_copied += bool(reason)
            self._why_copied = reason or self._why_copied

    def _lend(self, length: int, deadline: Deadline) -> tuple[Slot, memoryview]:
        if not self._has_pool:
            raise UnavailableError("the pool needs shared memory, and a unix socket to pass it")
        # A copy that is larger than the ring would have to wait for the receiver too.
        for max_unread in (2, 0) if length > (self._ring_bytes or 0) else ():
            try:
                return self._pool.lend(self, length)
            except UnavailableError:
                if not self._pool.has_slot_for(length):
                    raise
            if not self._await_reader(max_unread, deadline.left()):
                raise self._failure("send-timeout", length)
        return self._pool.lend(self, length)

    def recv_view(
        self, timeout: float | None = None
    ) -> contextlib.AbstractContextManager[memoryview]:
        """Give a `with` block a read-only view of the next message.

        A message from `reserve` is read in place. Any other is copied, and `copies` counts that.
        The view, and every array made from it, stays valid after the block and after a close.
        Timeouts, Ctrl-C and the errors are as for `recv`.

        Args:
            timeout: The seconds to wait for a whole message.
        """
        return _Viewing(self, timeout)

    def _load(self, message: Any) -> Any:
        return _objects.load(message)

    def close(self, timeout: float | None = None) -> None:
        """Deliver what was sent, and close this end. Closing again does nothing.

        The peer gets `PeerClosedError` after the last message, or `PeerDiedError` if an exception
        is passing through the caller. Only `tcp` has to wait, until the other host has
        everything. After Ctrl-C, call it again to wait for the rest.

        Args:
            timeout: The seconds to wait. With None, it waits for as long as a live peer is behind.

        Raises:
            TimeoutError: The peer has not taken every message, and the rest may be lost.
            PeerDiedError: The peer died with messages unread, and no call has raised that yet.
        """
        self._close_after(escaping_error(), timeout)

    def _end(self, ending: Ending, timeout: float | None) -> None:
        try:
            self._close(timeout, ending is Ending.FINISHED)
        finally:
            if self.closed:  # or a block of `reserve` could send a message that lacks later writes
                self._pool.close()

    @property
    def _holds_what_it_sent(self) -> bool:  # type: ignore[override]
        return self.transport == "tcp"

    def __repr__(self) -> str:
        return f"<shmtransport.Pipe to {self._agreed.peer} over {self.transport}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pipe cannot be pickled or copied; pass the address, and connect there")

    def _wait_logger(self) -> WaitLogger:
        """Called by the C core when a send or a close has to wait."""
        return WaitLogger(lambda: f"{self._agreed.peer} has not taken what was sent to it")

    def _failure(self, problem: str, amount: int) -> Exception:
        """Called by the C core to make the exception for a problem."""
        if problem == "buffer-too-small":
            message = f"the next message needs a buffer of {amount} bytes"
            return _errors.BufferTooSmallError(message, amount)
        kind, template = FAILURES[problem]
        peer = f"{self._agreed.peer} ({self.transport})"
        return kind(template.format(peer=peer, amount=amount, limit=self._agreed.max_message_bytes))
