"""The C extension, which is built from `_core/`. Start reading at `_core/README.md`.

Timeouts are in seconds, and None means no limit.
"""

from collections.abc import Callable, Sequence
from pickle import Pickler
from socket import socket
from typing import Any, Protocol, TypeAlias

import typing_extensions

class _Array(Protocol):
    """A NumPy array or scalar. Their stubs declare the buffer protocol only from Python 3.12 on."""

    @property
    def __array_interface__(self) -> Any: ...

Buffer: TypeAlias = typing_extensions.Buffer | _Array  # for type checkers only

API_ADDRESS: int  # of the `shmt_api` table in _core/shmtransport.h
HEADER_BYTES: int  # the header of a pipe's segment
ITEM_BYTES: dict[str, int]  # the size of an item, by dtype
MIN_SHARED_BYTES: int  # the minimum after the header, in a queue's or a workspace's segment
NONCE_BYTES: int  # the start of every header
POOL_HEADER_BYTES: int  # before the message, in a segment of a pool
POOL_SEGMENTS: int  # the most that a pool has
SIDE_BYTES: int  # each process's part of a header
SILENCE_SECONDS: int  # a TCP peer whose host is silent for this long counts as dead

def above_stdio(descriptor: int, /) -> int:
    """Return a descriptor above 2 for the same file. If it had to move, the old one is closed."""

def create_memfd() -> int:
    """Return a new memfd that allows sealing."""

def create_eventfd() -> int:
    """Return a new non-blocking eventfd."""

def interface_addresses() -> list[tuple[str, str]]:
    """Return (interface, numeric address) for each IP address of an interface that is up."""

def mapped_bytes() -> int:
    """Return the total size of the segments that this process has mapped."""

def prepare_tcp(sock: socket, /) -> None:
    """Set the options that a pipe needs on a TCP socket, such as TCP_NODELAY and keepalive."""

def complete(step: Callable[[], object], /) -> None:
    """Call `step`, and call it again whenever KeyboardInterrupt or SystemExit interrupts it.

    The first such exception is raised once `step` has ended without one.
    """

def fail_at_exit(status: int, /) -> None:
    """Make the process exit with this status once the interpreter has shut down."""

def check_values(buffer: Buffer, /) -> None:
    """Raise unless the buffer is contiguous, and holds no objects or pointers."""

def order_requests(
    early: list[Any], swept_at: int, late: list[Any], /
) -> tuple[list[Any], list[Any]]:
    """Return a store's events to handle now, in order, and those that wait for the next sweep.

    `early` was read before the time `swept_at`, and `late` is what the sweep then found.
    """

def post_to_store(
    pipe: Endpoint, timed: bool, number: int, operation: int, key: object, body: object, /
) -> bool:
    """Send a store's request if it is small and needs no wait, and return whether it was sent.

    With `timed`, the request carries the time of sending. The call keeps the GIL, so threads
    need no lock around it.
    """

def combine(
    output: Buffer, inputs: Sequence[Buffer], op: str, dtype: str, divisor: int = 0
) -> None:
    """Reduce the inputs element-wise, in order, into `output`, which may be one of them.

    "avg" divides by `divisor`, or by the number of inputs if that is 0.
    """

def convert(output: Buffer, output_dtype: str, source: Buffer, source_dtype: str, /) -> None:
    """Convert float16 or bfloat16 items to float32, or back."""

def dtype_of(buffer: Buffer, /) -> str:
    """Return the dtype that the buffer's format stands for, or raise TypeError."""

def view(address: int, nbytes: int, /) -> memoryview:
    """Return a writable view of raw memory, which the caller must keep alive."""

def _variants() -> dict[str, bool]:
    """Return the kernels' variants, the fastest first, with whether this processor runs each."""

def _use_variant(name: str, /) -> str:
    """Switch to a variant of the kernels, for tests, and return the name of the previous one."""

class File:
    """Takes over a descriptor, and the name in `path`. It calls `remove` when it is collected."""

    descriptor: int
    path: bytes | None
    def __init__(self, descriptor: int, path: bytes | None = None, /) -> None: ...
    def close(self) -> None:
        """Close the descriptor, if it is still open."""
    def remove(self) -> None:
        """Remove the name, unless this is a forked child, and close the descriptor."""

class Mapping:
    """A segment, mapped as number `side` of its `sides`. For a pipe, `sides` is 0.

    An `Endpoint`, a `Fanout` or a `Workspace` takes it over. The caller keeps the descriptor.
    """

    def __init__(self, descriptor: int, size: int, side: int, sides: int = 0, /) -> None: ...
    def close(self) -> None:
        """Unmap the segment, unless it has been taken over."""

class Slot:
    """The sender's side of one segment of a pool. The caller keeps the descriptor."""

    def __init__(self, descriptor: int, /) -> None: ...
    def room(self) -> Any:
        """Return the bytes that can be lent: None while it is in use, and 0 after a fork."""
    def lend(self, length: int, /) -> memoryview:
        """Return a writable buffer. The slot is in use until nothing refers to its memory."""
    def revoke(self) -> None:
        """Turn the buffer that was lent into private memory with the same bytes."""

class Endpoint:
    """The base class of `Pipe`. It takes over the socket, and the mapping if there is one.

    `busy_poll` is the longest gap, in seconds, through which a queue's reader stays awake.
    With `sealed`, the segments of the peer's pool have to be sealed memfds.
    A subclass provides `_failure(problem, amount)`, which returns the exception to raise,
    and `_wait_logger()`, which returns a callable that is called during long waits.
    """

    def __init__(
        self,
        sock: socket,
        tcp: bool,
        mapping: Mapping | None,
        max_message_bytes: int,
        busy_poll: float = 0,
        sealed: bool = False,
        /,
    ) -> None: ...
    def send(self, buffer: Buffer, timeout: float | None = None) -> None:
        """Send a contiguous buffer as one message.

        Waits up to `timeout` seconds, or for ever if it is None, for the peer to make space.
        After TimeoutError, or Ctrl-C while it waits, the message is never delivered and the
        pipe stays usable. Threads that send at once take turns, within their timeouts.

        Raises MessageTooLargeError above `max_message_bytes`, TypeError if the buffer holds
        objects or pointers, BusyError in a signal handler that interrupted a send,
        PeerClosedError or PeerDiedError if the peer is gone, ClosedError if this end is closed,
        and ProtocolError if the pipe is corrupt.
        """
    def recv(self, timeout: float | None = None) -> bytes:
        """Return the next message as bytes.

        Waits up to `timeout` seconds, or for ever if it is None. TimeoutError and Ctrl-C lose
        nothing: the next call gets the same message.

        Raises PeerClosedError or PeerDiedError after the last message of a peer that is gone,
        BusyError if another call is receiving, ClosedError if this end is closed, and
        ProtocolError if the pipe is corrupt.
        """
    def recv_into(self, buffer: Buffer, timeout: float | None = None) -> int:
        """Copy the next message into a writable, contiguous buffer, and return its length.

        The rest of the buffer may be overwritten. `timeout`, Ctrl-C and the errors are as for
        `recv`. It also raises TypeError if the buffer holds objects or pointers, and
        BufferTooSmallError, which has the size in `needed` and keeps the message. If memory is
        too short to keep a partly received message, the pipe closes and raises MemoryError.
        """
    def poll(self, timeout: float | None = 0) -> bool:
        """Return whether a receive would return or raise without waiting.

        Waits up to `timeout` seconds, or for ever if it is None, and then returns False. It
        reads a message from `send` into this process's memory, and Ctrl-C loses nothing. Raises
        BusyError if another call is receiving, and ClosedError if this end is closed.
        """
    def fileno(self) -> int:
        """Return a descriptor to select for reading, which the pipe owns.

        It is level-triggered, and may be ready early, so follow it with `poll`. This call never
        waits. Raises ClosedError if this end is closed, and OSError if no descriptor is free.
        """
    def _send_parts(self, buffers: tuple[Buffer, ...], timeout: float | None = None) -> None:
        """Like `send`, for one message that is made of several buffers."""
    def _offer(self, buffers: tuple[Buffer, ...], timeout: float | None = None) -> bool:
        """Like `_send_parts`, but a timeout returns False and does not abandon the message.

        Call it again with the same bytes to send the rest.
        """
    def _progress(self) -> int:
        """Return a count of bytes written, which grows for as long as the peer keeps reading."""
    def _pass_slot(self, slot: Slot, index: int, /) -> None:
        """Give the peer the segment, in the place of any other with that index."""
    def _send_slot(self, slot: Slot, index: int, timeout: float | None, /) -> None:
        """Like `send`, for the buffer that the slot last lent."""
    def _await_reader(self, max_unread: int, timeout: float | None, /) -> bool:
        """Wait until at most that many references are unread. Return False after a timeout."""
    def _recv_view(self, timeout: float | None, /) -> memoryview:
        """Like `recv`, but return a read-only view, of the peer's segment if there is one."""
    def _recv_object(self, timeout: float | None = None) -> Any:
        """Unpickle the next message. One that is not a plain pickle goes to `self._load`."""
    def _join_loop(self) -> int:
        """Keep each attempt to send or receive short, and return the descriptor for `_arm`."""
    def _spin(self, interest: int, /) -> bool:
        """Return whether a receive (1) or a send (2) can progress, now or within microseconds."""
    def _arm(self, interests: int, /) -> None:
        """Make the descriptor readable as soon as a call of one of these kinds can progress."""
    def _abandon(self) -> None:
        """Give up the message that `_offer` has not finished. The peer never receives it."""
    def _close(self, timeout: float | None, finished: bool, waits: bool = True, /) -> None:
        """Deliver what was sent, and close. Unless `finished`, the peer gets PeerDiedError.

        After Ctrl-C, another call resumes the close, with the first call's `finished`. Unless it
        `waits`, it returns where it would have waited, and `_is_closed` is then False.
        """
    def _is_closed(self) -> bool:
        """Return whether a close has completed, or this is a forked child."""
    def _abort(self) -> None:
        """Close at once, without waiting for delivery. The peer gets PeerDiedError."""
    def _detach(self) -> int:
        """Return the address of the `shmt_channel`, which the caller now owns."""
    def _peek(self) -> int | None:
        """Return the bytes that a receive would allocate now, or None if nothing has arrived."""
    def _whole_message(self) -> Buffer:
        """Return the message that `poll` has read, as writable memory, and keep it. Or no bytes."""
    def _pending_bytes(self) -> int:
        """Return the bytes that are allocated for a message that has not been taken yet."""
    def _counters(self) -> tuple[int, int, int, int, int]:
        """Return the messages and bytes sent, those received, and the views of a copy."""

class Fanout:
    """The writer's end of a ring with several readers. It takes over the mapping of side 0.

    The ring reserves space for `fallbacks` calls of `_fall_back`. A subclass provides `_failure`,
    and the methods without a docstring are those of `Endpoint`.
    """

    def __init__(self, mapping: Mapping, max_message_bytes: int, fallbacks: int, /) -> None: ...
    def _add_reader(self, side: int, /) -> None:
        """Add a side that has mapped the segment. Call it before anything is sent."""
    def _await_readers(self, max_unread: int, timeout: float, /) -> bool:
        """Wait until no reader has more than `max_unread` messages unread.

        Returns False after a timeout, or if a reader is gone.
        """
    def _reader_states(self) -> list[tuple[str | None, int]]:
        """Return each reader's problem, or None, and the messages it has read, in order added."""
    def _fall_back(self) -> bool:
        """If some reader has read everything, replace the unfinished message with an empty one.

        Returns whether it did. The caller must then send the message over the readers' sockets.
        """
    def _offer(self, buffers: tuple[Buffer, ...], timeout: float | None = None) -> bool: ...
    def _progress(self) -> int: ...
    def _counters(self) -> tuple[int, int, int, int, int]: ...
    def _close(self, timeout: float | None, finished: bool, /) -> None: ...
    def _abort(self) -> None: ...

class Enqueuer:
    """The base class of a queue's writer. `pickler` writes into `stream` and `buffers`.

    A subclass provides `_deliver(timeout)`, which sends what could not be sent at once, and
    `_refuse()`, which raises because another `enqueue` is running.
    """

    _sole_ring: Fanout | None  # the ring that all readers share, while it has no backlog
    _busy: bool
    def __init__(
        self, pickler: Pickler, stream: list[Any], buffers: list[Any], max_unread: int, /
    ) -> None: ...
    def enqueue(self, obj: object, timeout: float | None, /) -> None:
        """Pickle the object, and send it on `_sole_ring` at once, or else call `_deliver`."""
    def _try_again(self) -> bool:
        """From `_deliver`, try again to send the pickle at once. Return whether it was sent."""

class Poller:
    """One thread's wait on many pipes. Other threads may only call `wake`."""

    def watch(self, pipe: Endpoint, reading: bool, writing: bool, /) -> None:
        """Add a pipe, or change what it is watched for."""
    def forget(self, pipe: Endpoint, /) -> None:
        """Stop watching a pipe. Call this before the pipe is closed."""
    def wait(self, timeout: float | None, /) -> list[Any]:
        """Return the pipes that may be ready. A timeout, a signal or `wake` can leave it empty."""
    def gather(self, timeout: float | None, /) -> list[tuple[Any, bytes | Exception | None]]:
        """Wait, receive from the ready pipes, and return a list of (pipe, result).

        A result is a message, the error from receiving, or None if the pipe may be writable.
        """
    def sweep(self) -> list[tuple[Any, bytes | Exception | None]]:
        """Like `gather`, but check every pipe and do not wait. It may consume a `wake`."""
    def serve_store(
        self, due: list[Any], values: dict[bytes, bytes], waiters: dict[bytes, Any], /
    ) -> list[Any]:
        """Serve a store's small sets, gets and adds, until some other request is due.

        It starts with the results in `due`, gathers more, and returns those that it did not serve.
        """
    def wake(self) -> None:
        """Make the current wait, or else the next one, return."""
    def close(self) -> None:
        """Release the poller's descriptors. The pipes stay open."""

class Workspace:
    """Collectives in shared memory. It takes over the mapping; `sides` has each rank's side.

    A rank stays awake through waits of up to `busy_poll` seconds, and copies with up to `threads`
    threads. Reductions of `sliced_from` bytes or more are divided among the ranks.

    A timeout or Ctrl-C in a collective makes the workspace fail on all ranks. A subclass provides
    `_refusal`, `_failure` and `_mismatch`, which return the exceptions, and `_wait_logger`.
    """

    timeout: float | None  # for each wait
    def __init__(
        self,
        mapping: Mapping,
        sides: tuple[int, ...],
        busy_poll: float,
        threads: int,
        sliced_from: int,
        /,
    ) -> None: ...
    def reduce(self, buffer: Buffer, op: str, dtype: str | None, root: int, /) -> None:
        """Reduce in place on `root`, or on every rank if that is -1.

        If `dtype` is None, the buffer's format decides.
        """
    def reduce_scatter(
        self, output: Buffer, inputs: Sequence[Buffer], op: str, dtype: str | None, /
    ) -> None:
        """Give rank i the reduction of every rank's `inputs[i]`."""
    def exchange(
        self, label: str, sends: Sequence[Buffer | None], receives: Sequence[Buffer | None], /
    ) -> None:
        """Send `sends[i]` to rank i, and fill `receives[i]` from it. None counts as empty.

        `label` names the collective, and must be the same on all ranks.
        """
    def await_callers(self, seconds: float, /) -> bool:
        """Announce a collective, and return whether every rank reaches it within `seconds`."""
    def close(self) -> None:
        """Leave cleanly. Any thread may call this, and a waiting call then raises ClosedError."""
    def abandon(self) -> None:
        """Leave as failed, so that the others raise PeerDiedError. Any thread may call this."""
    def _waiting_for(self) -> list[int]:
        """Return the ranks that the running call is waiting for."""
    @property
    def bytes_moved(self) -> int:
        """The bytes of payload that this rank has copied into the workspace and out of it."""
    @staticmethod
    def _min_bytes(ranks: int, /) -> int:
        """Return the minimum size of a workspace for that many ranks, without its header."""
