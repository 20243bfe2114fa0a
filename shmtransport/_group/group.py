"""`Group`, which runs collectives on plain buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from shmtransport._errors import TransportError
from shmtransport._group import stats
from shmtransport._group.bootstrap.topology import Topology, build_topology
from shmtransport._group.buffers import as_bytes, dtype_of
from shmtransport._group.collectives.base import ALL_RANKS, Collectives
from shmtransport._group.collectives.hierarchical import HierarchicalCollectives
from shmtransport._group.p2p.router import Router
from shmtransport._group.send_recv import Receive, Send
from shmtransport._group.state import GroupState
from shmtransport._native import complete
from shmtransport._options import Deadline, make_options, whole_number
from shmtransport._os import finalizers
from shmtransport._os.finalizers import Closable
from shmtransport._os.unwinding import Ending, escaping_error

if TYPE_CHECKING:
    from shmtransport._native import Buffer

    Buffers = Buffer | Sequence[Buffer]

_MAX_RANKS = 4096
# A collective that raises one of these has not begun, or has already told the other ranks.
_ORDINARY_ERRORS = (TransportError, TypeError, ValueError, BufferError)


class Group(Closable):
    """A group of processes, called ranks, that run collectives and send messages to each other.

    Every rank calls the constructor with the same store, size and name, and it returns once all
    have. If one rank fails or is interrupted while the group forms, the constructor raises on all.
    Leaving a `with` block closes the group.

    A buffer is any C-contiguous object with the buffer protocol that holds no Python objects or
    pointers, such as a `bytearray` or a NumPy array. Where a call takes a buffer for each rank, it
    takes either a list of them, or one buffer that it splits evenly. `dtype` names the type of the
    items, such as `"float32"`, and by default comes from the buffer's format. `"bfloat16"` always
    has to be named.

    Reductions support `"sum"`, `"product"`, `"min"` and `"max"`. Floating-point dtypes also support
    `"avg"`, and integers and `"bool"` also support `"band"`, `"bor"` and `"bxor"`.

    All ranks must call the same collectives in the same order, each from one thread at a time.
    These errors from a collective change no buffer, and leave the group usable:

    - `MismatchError`: The ranks disagree on the call, the operation, the root, the dtype or a size.
      Every rank raises it.
    - `TypeError`, `ValueError` or `BufferError`: An argument is not valid. Only this rank raises,
      and the others go on waiting for it.
    - `BusyError`: Another thread is in a collective.

    These errors end the group. The call's outputs are undefined, every later collective raises at
    once (as `send` and `recv` may), and the group should be closed:

    - `TimeoutError`: A wait for the rank that it names took longer than `timeout`.
    - `PeerDiedError`: A rank died, failed, or exited without closing the group.
    - `PeerClosedError`: A rank closed the group before this call.
    - `ProtocolError`: Something else has written to the group's shared memory or a socket.

    Ctrl-C in a collective also ends the group, and the other ranks get `PeerDiedError`.
    Collectives, `send` and `recv` raise `ClosedError` after `close`, and in a forked child.

    Args:
        store: A `Store`, one of torch's stores, or any object with their `set`, `get`, `check`
            and `add`. It is not used after the constructor returns.
        rank: This process's rank, from 0 to `size - 1`.
        size: The number of ranks, at most 4,096, of which at most 1,024 may share memory.
        timeout: The seconds that forming the group may take, and the first value of the `timeout`
            property. `None` waits for ever.
        name: Distinguishes groups that form on one store at the same time.
        transports: The transports that are allowed. The default is `SHMTRANSPORT_TRANSPORTS`, or
            else all of them.

    Raises:
        TimeoutError: A rank did not join in time.
        MismatchError: The ranks disagree on `size`, or two live processes claim one rank.
        PeerDiedError: A rank died while the group formed.
        AuthenticationError: The ranks differ in `SHMTRANSPORT_AUTHKEY`.
        ProtocolError: A rank runs an incompatible release.
        NoTransportError: No allowed transport works between this rank and another.
        TransportError: Another rank failed to join. The message gives its error.
        ValueError: `rank` or `size` is out of range, or too many ranks share memory.
    """

    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        timeout: float | None = 1800.0,
        *,
        name: str = "",
        transports: Iterable[str] | None = None,
    ) -> None:
        self._size = size = whole_number("size", size, 1, _MAX_RANKS)
        self._rank = rank = whole_number("rank", rank, 0, size - 1)
        options = make_options(transports)
        topology = build_topology(store, name, rank, size, options, timeout)
        self._liveness_socket = topology.liveness_socket
        leaders = sorted({placement.leader for placement in topology.placements})
        router = Router(rank, topology.pipes, [info.name for info in topology.infos])
        self._state = state = GroupState(rank, router, timeout, topology.domain, topology.workspace)
        state.set_collective_timeout(timeout)
        finalizers.track(self)
        try:
            shared = topology.workspace if len(topology.domain) == size else None
            self._collectives: Collectives = shared or HierarchicalCollectives(state, leaders)
            # A bridge cannot authenticate its peers, so with a key the payload stays on the pipes.
            if not (shared or options.authkey):
                self._bridge_hosts(topology)
            self._selection = stats.describe_routes(topology, rank, state.bridged)
            Group.barrier(self)  # after this, no rank needs the store
        except BaseException as error:
            self._close_after(error)
            raise

    def _bridge_hosts(self, topology: Topology) -> None:
        """Let a subclass set `_state.bridge`, which then replaces the pipes between hosts."""

    @property
    def rank(self) -> int:
        """This process's rank, from 0 to `size - 1`."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    @property
    def timeout(self) -> float | None:
        """The seconds that each wait for another rank may take, or `None` for no limit.

        It can be set between calls.
        """
        return self._state.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        Deadline(seconds)  # raises unless this is a valid timeout
        self._state.set_collective_timeout(seconds)
        self._state.timeout = seconds

    @property
    def selection(self) -> stats.GroupSelection:
        """How collectives reach each rank: a tuple of routes with a `transport` and a `reason`."""
        return self._selection

    @property
    def stats(self) -> stats.GroupStats:
        """The payload that this rank has moved: `shared_bytes`, `socket_bytes` and `gloo_bytes`."""
        sent, workspace = self._state.bytes_sent, self._state.workspace
        shared = sent["shared"] + (workspace.bytes_moved if workspace else 0)
        return stats.GroupStats(shared, sent["socket"], sent["gloo"])

    def all_reduce(self, buffer: Buffer, op: str = "sum", dtype: str | None = None) -> None:
        """Reduce the buffers of all ranks item by item, and give every rank the same result.

        Args:
            buffer: This rank's input, which is overwritten with the result.
            op: The reduction.
            dtype: The type of the items.
        """
        self._run(self._collectives.reduce, buffer, op, dtype, ALL_RANKS)

    def reduce(self, buffer: Buffer, root: int, op: str = "sum", dtype: str | None = None) -> None:
        """Reduce the buffers of all ranks item by item, and give the result to one rank.

        Args:
            buffer: This rank's input. On the root, it is overwritten with the result.
            root: The rank that gets the result.
            op: The reduction.
            dtype: The type of the items.
        """
        self._run(self._collectives.reduce, buffer, op, dtype, self._check_rank("root", root))

    def reduce_scatter(
        self, output: Buffer, inputs: Buffers, op: str = "sum", dtype: str | None = None
    ) -> None:
        """Give each rank `i` the reduction of every rank's `inputs[i]`.

        Args:
            output: Receives this rank's result. It has the size of `inputs[rank]`, and may be that
                same buffer.
            inputs: A buffer for each rank. Their sizes may differ from each other.
            op: The reduction.
            dtype: The type of the items.
        """
        dtype = dtype or dtype_of(None, output, inputs)
        pieces = self._per_rank("inputs", inputs)
        self._run(self._collectives.reduce_scatter, output, pieces, op, dtype)

    def broadcast(self, buffer: Buffer, root: int, dtype: str | None = None) -> None:
        """Copy one rank's buffer to every other rank.

        Args:
            buffer: The data on the root. On any other rank, it receives the data.
            root: The rank that sends.
            dtype: The type of the items.
        """
        label = f"broadcast of {dtype_of(dtype, buffer)} from rank {self._check_rank('root', root)}"
        nothing = [None] * self._size
        if root == self._rank:
            others = [None if peer == root else buffer for peer in range(self._size)]
            self._run(self._collectives.exchange, label, others, nothing)
        else:
            self._run(self._collectives.exchange, label, nothing, self._only_at(root, buffer))

    def all_gather(self, outputs: Buffers, buffer: Buffer, dtype: str | None = None) -> None:
        """Give every rank the buffer of every rank.

        Args:
            outputs: A buffer for each rank. `outputs[i]` receives the `buffer` of rank `i`.
            buffer: This rank's data. Its size may differ from that of the other ranks.
            dtype: The type of the items.
        """
        label = f"all_gather of {dtype_of(dtype, buffer, outputs)}"
        receives = self._per_rank("outputs", outputs)
        self._run(self._collectives.exchange, label, [buffer] * self._size, receives)

    def all_to_all(self, outputs: Buffers, inputs: Buffers, dtype: str | None = None) -> None:
        """Send a separate buffer from every rank to every rank.

        Args:
            outputs: A buffer for each rank. `outputs[i]` receives what rank `i` sends to this one.
            inputs: A buffer for each rank. `inputs[i]` goes to rank `i`. Their sizes may differ.
            dtype: The type of the items.
        """
        label = f"all_to_all of {dtype_of(dtype, outputs, inputs)}"
        sends, receives = self._per_rank("inputs", inputs), self._per_rank("outputs", outputs)
        self._run(self._collectives.exchange, label, sends, receives)

    def gather(
        self, outputs: Buffers | None, buffer: Buffer, root: int, dtype: str | None = None
    ) -> None:
        """Give one rank the buffer of every rank.

        Args:
            outputs: On the root, a buffer for each rank: `outputs[i]` receives the `buffer` of
                rank `i`. Any other rank may pass `None`.
            buffer: This rank's data. Its size may differ from that of the other ranks.
            root: The rank that receives.
            dtype: The type of the items.
        """
        receives = self._at_root("outputs", outputs, root)
        label = f"gather of {dtype_of(dtype, buffer, outputs)} to rank {root}"
        self._run(self._collectives.exchange, label, self._only_at(root, buffer), receives)

    def scatter(
        self, buffer: Buffer, inputs: Buffers | None, root: int, dtype: str | None = None
    ) -> None:
        """Give each rank one of the root's buffers.

        Args:
            buffer: Receives the root's `inputs[rank]`.
            inputs: On the root, a buffer for each rank. Any other rank may pass `None`.
            root: The rank that sends.
            dtype: The type of the items.
        """
        sends = self._at_root("inputs", inputs, root)
        label = f"scatter of {dtype_of(dtype, buffer, inputs)} from rank {root}"
        self._run(self._collectives.exchange, label, sends, self._only_at(root, buffer))

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self._agree("barrier")

    def _agree(self, label: str) -> None:
        """Run a barrier that raises MismatchError unless every rank gives this label."""
        nothing = [None] * self._size
        self._run(self._collectives.exchange, label, nothing, nothing)

    def send(self, buffer: Buffer, to: int, tag: int = 0, dtype: str | None = None) -> None:
        """Send a message to one rank. Any thread may call this.

        It does not wait for the matching `recv`, unless the receiver already holds 256 MiB of
        messages from this rank that it has not asked for, or less under a memory limit. If a
        timeout or Ctrl-C ends its wait, the message is never delivered, and the group stays usable.

        Args:
            buffer: The data. It can be reused once the call has returned.
            to: The receiving rank, which may be this one.
            tag: A signed 64-bit integer. Messages with the same sender and tag arrive in order.
            dtype: The type of the items, which must match the receiver's.

        Raises:
            TimeoutError: The receiver did not take the message within `timeout`.
            PeerClosedError: The receiver has closed the group.
            PeerDiedError: The receiver died, failed, or exited without closing the group.
            TypeError: The buffer or the dtype is not supported.
            ValueError: The buffer is not contiguous, or `to` or `tag` is out of range.
        """
        Send(self._state, buffer, to, tag, dtype).run()

    def recv(
        self, buffer: Buffer, source: int | None = None, tag: int = 0, dtype: str | None = None
    ) -> int:
        """Wait for a message from `send`. Any thread may call this.

        A timeout or Ctrl-C loses nothing, and the group stays usable. Messages that a rank sent
        before it closed the group can still be received.

        Args:
            buffer: Receives the data, and must have exactly the size of the message.
            source: The sending rank, or `None` for any rank.
            tag: The tag that the message was sent with.
            dtype: The type of the items, which must match the sender's.

        Returns:
            The sender's rank.

        Raises:
            TimeoutError: No such message arrived within `timeout`.
            MismatchError: The message has another size or dtype. It is consumed.
            PeerClosedError: The source has closed the group. With no source, all other ranks have.
            PeerDiedError: The source died, failed, or exited without closing the group. With no
                source, any rank died or failed, or none is left and not all closed the group.
            TypeError: The buffer is read-only, or it or the dtype is not supported.
            ValueError: The buffer is not contiguous, or `source` or `tag` is out of range.
        """
        return Receive(self._state, buffer, source, tag, dtype).run(self._state.timeout)

    def _run(self, collective: Callable[..., None], *arguments: object) -> None:
        """Run a collective, and end the group if it is interrupted.

        After Ctrl-C, the caller cannot know whether the call took place. If the group went on, this
        rank's next call could be paired with a different call of the other ranks.
        """
        try:
            collective(*arguments)
        except _ORDINARY_ERRORS:
            raise
        except BaseException:
            complete(self._collectives.abandon)
            raise

    def _check_rank(self, name: str, rank: int) -> int:
        return whole_number(name, rank, 0, self._size - 1)

    def _only_at(self, rank: int, buffer: Buffer) -> list[Buffer | None]:
        """Return a list, by rank, that has `buffer` for that rank and None for the others."""
        return [buffer if peer == rank else None for peer in range(self._size)]

    def _at_root(self, name: str, buffers: Buffers | None, root: int) -> Sequence[Buffer | None]:
        """Return a buffer for each rank on the root, and None for each rank elsewhere."""
        if self._check_rank("root", root) != self._rank:
            return [None] * self._size
        if buffers is None:
            raise ValueError(f"the root needs {name}")
        return self._per_rank(name, buffers)

    def _per_rank(self, name: str, buffers: Buffers) -> Sequence[Buffer]:
        """Return a buffer for each rank, from a list of them or by splitting one evenly."""
        if isinstance(buffers, list | tuple):
            if len(buffers) != self._size:
                raise ValueError(f"{name} has {len(buffers)} buffers for {self._size} ranks")
            return buffers
        whole: Any = buffers
        data = as_bytes(whole)
        if len(data) % (self._size * memoryview(whole).itemsize):
            raise ValueError(f"{name} cannot be split evenly among {self._size} ranks")
        share = len(data) // self._size
        return [data[peer * share : (peer + 1) * share] for peer in range(self._size)]

    def close(self) -> None:
        """Deliver the messages that were sent, and leave the group.

        It may be called again, and after Ctrl-C that finishes the job. A call that is waiting on
        another thread raises `ClosedError`.

        A rank that still needs this one gets `PeerClosedError`. If an exception is propagating
        through the caller, as in a `finally` block, that rank gets `PeerDiedError` instead. This
        call then waits for only 1 s, and logs a timeout instead of raising it.

        Raises:
            TimeoutError: A rank did not take every message within `timeout`.
        """
        self._close_after(escaping_error())

    def _end(self, ending: Ending, timeout: float | None) -> None:
        if self._is_closed():
            return
        self._liveness_socket.close()
        state, late = self._state, []
        if ending is not Ending.FAILED:
            state.worker.await_idle(Deadline(None))  # each job has a timeout of its own
        if state.workspace:
            if ending is not Ending.FINISHED:
                state.workspace.abandon()
            state.workspace.close()
        deadline = Deadline(state.timeout if timeout is None else timeout)
        if ending is not Ending.FAILED:
            queues = list(state.send_queues.items())
            late = [state.router.names[to] for to, each in queues if not each.await_idle(deadline)]
        try:
            state.router.close(Ending.FAILED if late else ending, deadline)
        finally:
            if state.bridge:
                state.bridge.close()
            for worker in [state.worker, *state.send_queues.values()]:
                if state.router.is_closed:  # otherwise a job could still be waiting for a peer
                    worker.stop()
        if late:
            raise TimeoutError(f"timed out: {' and '.join(late)} has not taken every message")

    def _is_closed(self) -> bool:
        state = getattr(self, "_state", None)
        return not state or state.router.is_closed or state.router.is_inherited

    def __repr__(self) -> str:
        return f"<shmtransport.Group, rank {self._rank} of {self._size}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a group cannot be pickled or copied")
