"""Connects the ranks in a ring with each library: a rank sends to the next one.

Every contender copies from the sender's buffer into the receiver's, and reuses both buffers.
For frames, those that can lend their own memory do that instead.
"""

import contextlib
import ctypes
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import shmtransport
from shmharness.bench.pipe.cases import COPYING, ICEORYX, MPI, SOCKET
from shmharness.bench.results import OURS


class Position(NamedTuple):
    """One rank's position in the ring."""

    rank: int
    ranks: int
    directory: Path  # shared by all the ranks
    message_bytes: int

    @property
    def next_rank(self) -> int:
        """The rank to which this one sends."""
        return (self.rank + 1) % self.ranks

    @property
    def previous_rank(self) -> int:
        """The rank from which this one receives."""
        return (self.rank - 1) % self.ranks

    def barrier(self, name: str) -> None:
        """Wait until every rank has reached the barrier with this name."""
        (self.directory / f"{name}-{self.rank}").touch()
        while len(list(self.directory.glob(f"{name}-*"))) < self.ranks:
            time.sleep(0.005)


class Endpoint(NamedTuple):
    """A library's own functions, called as `send(buffer, send_option)` so no wrapper is timed."""

    send: Callable[[bytearray, Any], object]
    send_option: Any
    receive: Callable[[bytearray, Any], object]
    receive_option: Any
    # Context managers for a buffer of that length to write, and for the next message to read.
    reserve: Any = None
    view: Any = None


@contextlib.contextmanager
def _ours(position: Position, lends: bool = True) -> Iterator[Endpoint]:
    with (
        shmtransport.listen(
            f"unix://{position.directory}/{position.rank}", transports=["shm-memfd"]
        ) as listener,
        shmtransport.connect(f"unix://{position.directory}/{position.next_rank}") as outgoing,
        listener.accept() as incoming,
    ):
        position.barrier("connected")
        lenders = (outgoing.reserve, incoming.recv_view) if lends else ()
        yield Endpoint(outgoing.send, None, incoming.recv_into, None, *lenders)


@contextlib.contextmanager
def _unix_socket(position: Position) -> Iterator[Endpoint]:
    """Connect plain stream sockets. They have no framing, which works in their favour."""
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as outgoing:
        listener.bind(f"{position.directory}/{position.rank}")
        listener.listen()
        position.barrier("listening")
        outgoing.connect(f"{position.directory}/{position.next_rank}")
        with listener.accept()[0] as incoming:

            def receive(buffer: bytearray, flags: int) -> None:
                incoming.recv_into(buffer, 0, flags)

            yield Endpoint(outgoing.sendall, 0, receive, int(socket.MSG_WAITALL))


@contextlib.contextmanager
def _mpi(position: Position) -> Iterator[Endpoint]:
    from mpi4py.MPI import COMM_WORLD

    yield Endpoint(COMM_WORLD.Send, position.next_rank, COMM_WORLD.Recv, position.previous_rank)


@contextlib.contextmanager
def _iceoryx(position: Position) -> Iterator[Endpoint]:
    import iceoryx2

    iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
    node = iceoryx2.NodeBuilder.new().create(iceoryx2.ServiceType.Ipc)

    def service(rank: int) -> Any:
        return (
            node.service_builder(iceoryx2.ServiceName.new(f"{position.directory.name}/{rank}"))
            .publish_subscribe(iceoryx2.Slice[ctypes.c_uint8])
            .max_subscribers(1)
            .enable_safe_overflow(False)
            .open_or_create()
        )

    subscriber = service(position.rank).subscriber_builder().create()
    position.barrier("subscribed")
    publisher = (
        service(position.next_rank)
        .publisher_builder()
        .initial_max_slice_len(position.message_bytes)
        .backpressure_strategy(iceoryx2.BackpressureStrategy.RetryUntilDelivered)
        .create()
    )
    publisher.update_connections()
    position.barrier("published")
    # A subscriber attaches when it first looks. Until then, a full queue drops messages.
    subscriber.has_samples()
    position.barrier("attached")
    addresses: dict[int, int] = {}

    def address_of(buffer: bytearray) -> int:
        if id(buffer) not in addresses:
            addresses[id(buffer)] = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        return addresses[id(buffer)]

    def send(buffer: bytearray, _: None) -> None:
        sample = publisher.loan_slice_uninit(len(buffer))
        ctypes.memmove(sample.payload_ptr, address_of(buffer), len(buffer))
        sample.assume_init().send()

    def receive(buffer: bytearray, _: None) -> None:
        while (sample := subscriber.receive()) is None:
            pass
        ctypes.memmove(address_of(buffer), sample.payload_ptr, len(buffer))
        sample.delete()

    frame = ctypes.c_char * position.message_bytes

    @contextlib.contextmanager
    def reserve(length: int) -> Iterator[Any]:
        sample = publisher.loan_slice_uninit(length)
        yield frame.from_address(sample.payload_ptr)
        sample.assume_init().send()

    @contextlib.contextmanager
    def view() -> Iterator[Any]:
        while (sample := subscriber.receive()) is None:
            pass
        yield frame.from_address(sample.payload_ptr)
        sample.delete()

    yield Endpoint(send, None, receive, None, reserve, view)


CONNECTORS: dict[str, Callable[[Position], contextlib.AbstractContextManager[Endpoint]]] = {
    OURS: _ours,
    COPYING: lambda position: _ours(position, lends=False),
    SOCKET: _unix_socket,
    MPI: _mpi,
    ICEORYX: _iceoryx,
}
