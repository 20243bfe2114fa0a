"""`MessageQueue`, which has the interface of vLLM's class of that name."""

import contextlib
import dataclasses
import functools
import operator
import os
import secrets
import time
import weakref
from collections.abc import Callable, Iterable, Sized
from typing import Any, NoReturn, Self, cast

from shmtransport._net import interfaces
from shmtransport._net.address import Address, TcpAddress, parse_address
from shmtransport._net.server_socket import ServerSocket
from shmtransport._options import Deadline, make_options, whole_number
from shmtransport._os import finalizers
from shmtransport._os.finalizers import Closable
from shmtransport._os.unwinding import Ending, escaping_error
from shmtransport._queue import reader
from shmtransport._queue.errors import failure
from shmtransport._queue.handle import Handle, Reader
from shmtransport._queue.process_groups import Ranks
from shmtransport._queue.writer import Writer

MAX_RING_BYTES = 4 << 20
_MAX_READERS = 1 << 16
_READY_SECONDS = 1800.0
# The readers of single-reader queues, by pid and key, so that two handles give the same reader.
_sole_readers = weakref.WeakValueDictionary[tuple[int, bytes], "MessageQueue"]()


class MessageQueue(Closable):
    """A queue that carries objects from one writer to every reader, once each and in order.

    The constructor creates the writer's end, and returns without waiting for readers. Each reader
    passes the result of `export_handle` to `create_from_handle`. Local readers share one ring in
    shared memory where that works, and any other reader gets a socket.

    An end is for one thread at a time, except that any thread may call `shutdown`. Leaving a `with`
    block shuts the end down too. Timeouts are in seconds, and `None` waits for ever. In a forked
    child, sending or receiving on an inherited end raises `ClosedError`. After `shutdown`, doing
    so raises an error that is both a `ClosedError` and a `RuntimeError`, and whose message starts
    with "cancelled".

    Args:
        n_reader: The number of readers, at most 65,536.
        n_local_reader: How many of them are on this host. Only these are offered the ring.
        local_reader_ranks: The ranks of the local readers. The default is 0 to
            `n_local_reader - 1`.
        max_chunk_bytes: The ring has up to `max_chunk_bytes * max_chunks` bytes, and at most
            4 MiB. This does not limit the size of a message.
        max_chunks: How many messages a reader may leave unread before `enqueue` waits. A reader
            on a socket may also leave what the kernel buffers.
        connect_ip: The IP address to listen on if some readers are remote. The default is
            `VLLM_HOST_IP`, or else the interface in `GLOO_SOCKET_IFNAME`, or else every interface.
            If all readers are local, the writer listens on loopback.
        enable_shm_tensor_arena: Accepted for compatibility with vLLM, and ignored.
        address: A `unix://` or `tcp://` address to listen on. It overrides `connect_ip`.
        transports: The transports that are allowed. The default is `SHMTRANSPORT_TRANSPORTS`, or
            else all of them.

    Attributes:
        handle: The queue's `Handle`.
        shutting_down: Whether this end has begun to shut down.

    Raises:
        TypeError: A count or a rank is not an integer.
        ValueError: An argument is out of range, or `local_reader_ranks` does not have
            `n_local_reader` different ranks.
        OSError: The writer cannot listen at the address.
    """

    _writer: Writer | None = None
    _reader: reader.ReaderEnd | None = None
    _join: Callable[[], reader.ReaderEnd] | None = None
    _delivers_after_a_crash = 30.0  # seconds; a writer's backlog may hold 1 GiB
    shutting_down = False

    def __init__(
        self,
        n_reader: int,
        n_local_reader: int,
        local_reader_ranks: list[int] | None = None,
        max_chunk_bytes: int = 24 << 20,
        max_chunks: int = 10,
        connect_ip: str | None = None,
        enable_shm_tensor_arena: bool = False,
        *,
        address: str | None = None,
        transports: Iterable[str] | None = None,
    ) -> None:
        n_reader = whole_number("n_reader", n_reader, 0, _MAX_READERS)
        n_local_reader = whole_number("n_local_reader", n_local_reader, 0, n_reader)
        max_chunks = whole_number("max_chunks", max_chunks, 1)
        ring_bytes = min(
            whole_number("max_chunk_bytes", max_chunk_bytes, 1) * max_chunks, MAX_RING_BYTES
        )
        given = range(n_local_reader) if local_reader_ranks is None else local_reader_ranks
        ranks = list(map(operator.index, given))
        if not len(ranks) == len(set(ranks)) == n_local_reader:
            raise ValueError(f"local_reader_ranks must be {n_local_reader} different ranks")
        key = secrets.token_bytes(32)
        options = make_options(transports).with_secret(key)
        listen_at = _listen_address(address, connect_ip, all_local=n_reader == n_local_reader)
        server = ServerSocket(listen_at, open_to_all_users=True)
        try:
            best, *others = interfaces.advertised(server.address)
            remote_address = best if n_reader > n_local_reader else None
            self.handle = Handle(ranks, remote_address, best, others, key, ring_bytes)
            self._writer = Writer(server, self.handle, n_reader, max_chunks, options)
        except BaseException:
            server.close()
            raise
        self._delivers_to_daemons = True
        finalizers.track(self)

    def export_handle(self) -> Handle:
        """Return the handle with which readers join this queue.

        Returns:
            The `Handle`. It can be pickled, and it holds the queue's key.
        """
        return self.handle

    @classmethod
    def create_from_handle(
        cls,
        handle: Handle,
        rank: int,
        *,
        transports: Iterable[str] | None = None,
        busy_poll: float | None = None,
    ) -> Self:
        """Join a queue as a reader.

        This waits for the handshake with the writer, but not for the other readers. The writer's
        address has 60 s to accept the connection, and the handshake then has 30 minutes. If Ctrl-C
        interrupts the handshake after the writer has accepted the rank, the queue fails at every
        end.

        Args:
            handle: The result of the writer's `export_handle`.
            rank: This reader's rank. A reader whose rank is not in `handle.local_reader_ranks` is
                remote. It is ignored for a handle from `create_from_process_group_single_reader`.
            transports: The transports that are allowed, as for the constructor.
            busy_poll: The longest gap between messages, from 0 to 0.025 s, through which a reader
                of the ring stays awake. That takes a whole CPU, and saves a wake-up for each
                message. The default is `SHMTRANSPORT_BUSY_POLL`, or else 0.01, or 0 under a CPU
                quota.

        Returns:
            The reader's end.

        Raises:
            TypeError: `handle` is not a `Handle`.
            ValueError: `busy_poll` is out of range.
            PeerDiedError: Nothing listens at the writer's address. The writer has ended, or all
                its readers have joined, or its address cannot be reached from here.
            ProtocolError: This local rank has already joined, or no more remote readers are
                expected, or another reader failed to join, or the writer is another release.
            AuthenticationError: The two ends differ in `SHMTRANSPORT_AUTHKEY`.
            NoTransportError: No allowed transport works.
            TimeoutError: The writer did not respond in time.
        """
        if not isinstance(handle, Handle):
            raise TypeError(f"handle must come from this library's export_handle, not {handle!r}")
        rank, sole_rank = operator.index(rank), handle._sole_reader_rank
        busy_poll = reader.busy_poll_seconds(busy_poll)
        self: Any = cls.__new__(cls)
        if sole_rank is not None:
            rank, self = sole_rank, _sole_readers.setdefault((os.getpid(), handle._authkey), self)
        self.handle = handle
        self._join = functools.partial(reader.join, handle, rank, transports, busy_poll)
        if not handle._joins_on_first_use:
            self._joined_reader("join")
        return cast(Self, self)

    @classmethod
    def create_from_process_group(
        cls,
        pg: Any,
        max_chunk_bytes: int,
        max_chunks: int,
        writer_rank: int = 0,
        external_writer_handle: Handle | None = None,
        blocking: bool = True,
        *,
        busy_poll: float | None = None,
    ) -> Self:
        """Create a queue among the ranks of a process group. Every rank must call this.

        The ranks exchange the handle through `pg`, so that group's timeout applies. After Ctrl-C,
        the call cannot be resumed.

        Args:
            pg: A torch process group, `None` for torch's default group, or vLLM's
                `StatelessProcessGroup`.
            max_chunk_bytes: As for the constructor.
            max_chunks: As for the constructor.
            writer_rank: The rank that writes, counted within `pg`. All other ranks read.
            external_writer_handle: The handle of a writer outside the group. If `writer_rank`
                passes one, every rank joins that queue as a reader.
            blocking: Whether to call `wait_until_ready` before returning.
            busy_poll: As for `create_from_handle`. The writer ignores it.

        Returns:
            This rank's end.

        Raises:
            TypeError: `pg` is not a process group that this rank is in.
            ValueError: `writer_rank` is out of range, or the ranks disagree on it.
            TransportError: Another rank failed to create or join the queue. That rank raises its
                own error, as from the constructor or `create_from_handle`.
            TimeoutError: `blocking` is set, and the readers did not all join within 30 minutes.
        """
        ranks = Ranks(pg)
        with ranks.step() as places:
            places[0] = (
                interfaces.place(),
                whole_number("writer_rank", writer_rank, 0, ranks.size - 1),
            )
        if len(named := {writer for _, writer in places}) > 1:
            raise ValueError(f"the ranks disagree on writer_rank: {sorted(named)}")
        with contextlib.ExitStack() as unless_formed:
            queue = None
            with ranks.step() as handles:
                if ranks.rank == writer_rank:
                    if not external_writer_handle:
                        readers = {rank: place for rank, (place, _) in enumerate(places)}
                        del readers[writer_rank]
                        queue = cls._writer_for(readers, writer_rank, max_chunk_bytes, max_chunks)
                        unless_formed.enter_context(queue)
                    handles[0] = queue.export_handle() if queue else external_writer_handle
            with ranks.step():
                if not queue:
                    handle = handles[writer_rank]
                    queue = cls.create_from_handle(handle, ranks.rank, busy_poll=busy_poll)
                    unless_formed.enter_context(queue)
            if blocking:
                queue.wait_until_ready()
            unless_formed.pop_all()
        return queue

    @classmethod
    def create_from_process_group_single_reader(
        cls,
        pg: Any,
        max_chunk_bytes: int,
        max_chunks: int,
        reader_rank: int = 0,
        blocking: bool = False,
    ) -> tuple[Self, list[Handle]]:
        """Give every rank a queue to write to, all with one reader. Every rank must call this.

        vLLM opens both the returned handles and each queue's own handle, and then reads from one
        of the two, depending on which ranks it believes to share a node. Both therefore work: a
        process gets the same reader from either, and a queue's own handle joins only when that
        reader is first used. Timeouts and Ctrl-C are as for `create_from_process_group`.

        Args:
            pg: As for `create_from_process_group`.
            max_chunk_bytes: As for the constructor.
            max_chunks: As for the constructor.
            reader_rank: The global rank of the reader.
            blocking: Whether to call `wait_until_ready` before returning.

        Returns:
            This rank's writer, and a list of handles. On the reader, the list has the handle of
            every rank's queue, in the order of the ranks. Elsewhere it is empty.

        Raises:
            TypeError: `pg` is not a process group that this rank is in.
            ValueError: `reader_rank` is not in `pg`.
            TransportError: Another rank failed to create its queue.
            TimeoutError: `blocking` is set, and the reader did not join within 30 minutes.
        """
        ranks = Ranks(pg)
        with ranks.step() as places:
            index = whole_number("reader_rank", ranks.index_of(reader_rank), 0, ranks.size - 1)
            places[0] = interfaces.place()
        with ranks.step() as handles:
            queue = cls._writer_for({index: places[index]}, ranks.rank, max_chunk_bytes, max_chunks)
            queue.handle._sole_reader_rank = index
            address = queue.handle._address
            handles[0] = dataclasses.replace(queue.handle, remote_subscribe_addr=address)
            queue.handle._joins_on_first_use = True
        if blocking:
            queue.wait_until_ready()
        return queue, handles if ranks.rank == index else []

    @classmethod
    def _writer_for(
        cls, places: dict[int, tuple[str, int]], rank: int, max_chunk_bytes: int, max_chunks: int
    ) -> Self:
        """Create the writer on `rank`, given each reader's `interfaces.place()` by rank."""
        here = interfaces.place()
        local = [each for each, (kernel, _) in places.items() if kernel == here[0]]
        address = str(_listen_address(None, None, all_local=set(places.values()) <= {here}))
        queue = cls(len(places), len(local), local, max_chunk_bytes, max_chunks, address=address)
        queue.handle._writer_rank = rank
        return queue

    @property
    def readers(self) -> list[Reader]:
        """The readers that have joined, in the order of their ranks.

        Each has a `rank`, a `transport` and a `selection`. A reader's end lists only itself.
        """
        if self._reader:
            return [self._reader.reader]
        return self._writer.readers if self._writer else []

    def wait_until_ready(self, timeout: float | None = _READY_SECONDS) -> None:
        """Wait until every reader has joined. After a timeout or Ctrl-C, it can be called again.

        Calling this is optional: messages that are enqueued earlier wait in the writer's memory.

        Args:
            timeout: The longest time to wait.

        Raises:
            TimeoutError: Some readers have not joined. The writer's error names the local ones.
            PeerDiedError: Another end died first. A reader also gets this if another reader fails
                to join, and the writer then raises the cause, such as `NoTransportError`.
            PeerClosedError: Another end shut down first.
        """
        if self._writer:
            self._writer.wait_until_ready(timeout)
        else:
            self._joined_reader("wait").wait_until_ready(timeout)

    def enqueue(self, obj: object, timeout: float | None = None) -> None:
        """Send an object to every reader.

        The call first waits while a reader is `max_chunks` messages behind, or while the writer's
        memory holds too much: 1 GiB, or less under a memory limit. It then sends for as long as
        the readers keep taking the message, and leaves a copy of any remainder to a background
        thread. The caller may change `obj` once the call has returned.

        After Ctrl-C, the message reaches either all readers or none. It reaches none if the call
        was still waiting.

        Args:
            obj: Any object that can be pickled. An error from pickling leaves the queue usable.
            timeout: The longest time to wait.

        Raises:
            TimeoutError: The readers that it names are too far behind, or have not joined. No
                reader gets this message, and the queue stays usable.
            PeerDiedError: A reader has died. Every later call raises this too.
            PeerClosedError: A reader has shut down. Every later call raises this too.
            ProtocolError: Something else has written to the queue's memory or its socket.
            MessageTooLargeError: The pickled object is larger than 16 GiB.
            BusyError: Another call is enqueuing.
            RuntimeError: This end is a reader.
        """
        if self._writer is None:
            raise RuntimeError("Only writers can enqueue")
        self._writer.enqueue(obj, timeout)

    def dequeue(self, timeout: float | None = None, indefinite: bool = False) -> Any:
        """Wait for the next object, and return it.

        A timeout or Ctrl-C loses nothing, even while the object is being unpickled. If unpickling
        fails, its error is raised, that message is consumed, and the queue stays usable.

        Args:
            timeout: The longest time to wait.
            indefinite: Accepted for compatibility with vLLM, and ignored.

        Returns:
            The oldest object that this reader has not received.

        Raises:
            TimeoutError: No whole message arrived in time.
            PeerClosedError: The writer has shut down, and every message has been received.
            PeerDiedError: The writer died, failed, or ended without a shutdown. The messages that
                had left its memory are received first.
            ProtocolError: Something else has written to the queue's memory or its socket.
            BusyError: Another call is dequeuing.
            RuntimeError: This end is the writer.
        """
        end = self._reader
        if end and end.is_direct:
            began = timeout and time.monotonic()
            try:
                return end[timeout]  # a receive; see `ReaderEnd.__getitem__`
            except reader.ViaFallbackError:
                timeout = timeout and began and timeout - (time.monotonic() - began)
        return self._joined_reader("dequeue").receive(Deadline(timeout))

    def broadcast_object(self, obj: object = None) -> Any:
        """Call `enqueue` on the writer, or `dequeue` on a reader, with no timeout.

        Errors and Ctrl-C are as for those methods.

        Args:
            obj: The object to send. A reader ignores it.

        Returns:
            `obj` on the writer, and the received object on a reader.
        """
        if self._writer is None:
            return self.dequeue()
        self._writer.enqueue(obj, None)
        return obj

    def readable(self) -> bool:
        """Check for a message without waiting.

        Returns:
            Whether a message, or an error, is ready for `dequeue`.

        Raises:
            PeerDiedError: The writer died before all readers had joined.
            PeerClosedError: The writer shut down before all readers had joined.
            RuntimeError: This end is the writer.
        """
        return self._joined_reader("check readability").is_readable(0)

    def spin_until_readable(self, pending: Sized, deadline: float) -> None:
        """Wait until `readable` is true, `pending` has an item, or the deadline has passed.

        The deadline raises no error, and Ctrl-C loses nothing. Errors are as for `readable`.

        Args:
            pending: A collection that another thread may add to. It is checked every 0.1 ms.
            deadline: A value of `time.monotonic()`.
        """
        while not pending and (left := deadline - time.monotonic()) > 0:
            if self._joined_reader("check readability").is_readable(min(left, 0.0001)):
                return

    def _joined_reader(self, action: str) -> reader.ReaderEnd:
        """Return the reader's end, joining first if need be. `action` is for a writer's error."""
        if self.shutting_down:
            raise failure("closed")
        if self._reader is None:
            if self._join is None:
                raise RuntimeError(f"Only readers can {action}")
            self._reader, self._is_awaited_by_children = self._join(), False
            finalizers.track(self)
        return self._reader

    def shutdown(self, timeout: float | None = None) -> None:
        """Close this end, and cancel any call that is waiting on it. It may be called again.

        A writer first waits until its readers have taken the messages in its own memory. After
        Ctrl-C, those are still being sent, and another call waits for the rest. A reader does not
        wait, and discards what it has not read.

        The other ends get `PeerClosedError`. If an exception is propagating through the caller,
        as in a `finally` block, they get `PeerDiedError` instead. The default timeout is then 1 s,
        and the errors below are not raised.

        Args:
            timeout: The longest time for a writer to wait. With `None`, it waits for as long as a
                live reader is behind, but only 30 s for readers that have not begun to join.

        Raises:
            TimeoutError: Some readers did not get every message. They get `PeerDiedError`.
            PeerDiedError: A reader died with messages unread, and no earlier call reported it.
        """
        self._close_after(escaping_error(), timeout)

    def _end(self, ending: Ending, timeout: float | None) -> None:
        self.shutting_down = True
        if self._writer:
            self._writer.close(timeout, finished=ending is Ending.FINISHED)
        elif self._reader:
            self._reader.disconnect(finished=ending is Ending.FINISHED)

    def _is_closed(self) -> bool:
        if self._writer:
            return self._writer.is_closed
        return not self._reader or self._reader._is_closed()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a queue cannot be pickled or copied; pass its export_handle()")


def _listen_address(address: str | None, connect_ip: str | None, *, all_local: bool) -> Address:
    if address:
        return parse_address(address)
    if all_local:
        return interfaces.loopback_address()
    host = connect_ip or os.environ.get("VLLM_HOST_IP")
    return TcpAddress(host, 0) if host else interfaces.routable_address()
