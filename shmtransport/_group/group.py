"""`Group`: collectives on plain buffers."""

import contextlib
import struct
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn, Self

from typing_extensions import Buffer

from shmtransport import _exits, _native
from shmtransport._errors import MismatchError
from shmtransport._group import report
from shmtransport._group.forming import form
from shmtransport._group.islands import Islands
from shmtransport._group.mail import USER, Letter, Mail
from shmtransport._group.medium import EVERYONE, Bridge, Medium, as_bytes
from shmtransport._group.postal import Routes
from shmtransport._options import Deadline, make_options, whole_number

Buffers = Buffer | Sequence[Buffer]

_MOST_RANKS = 4096
_CLOSE_SECONDS = 30.0
_SMALL_BYTES = 64 << 10
_DTYPE = struct.Struct("16s")


class Group:
    """The ranks that make this call with one `store` and `name`.

    `store` needs `set`, `get`, `wait`, `check` and `add`, as ours and torch's have them.
    Where a call takes a buffer for each rank, one buffer is split evenly.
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
        self._size = size = whole_number("size", size, 1, _MOST_RANKS)
        self._rank = rank = whole_number("rank", rank, 0, size - 1)
        formed = form(store, name, rank, size, make_options(transports), timeout)
        leaders = [berth.leader for berth in formed.berths]
        island = [peer for peer, leader in enumerate(leaders) if leader == leaders[rank]]
        mail = Mail(rank, formed.pipes, [card.name for card in formed.cards])
        self._routes = routes = Routes(rank, mail, timeout, island, formed.workspace)
        _exits.at_drop_or_exit(self, lambda: _close(routes, goodbye=not _exits.has_crashed()))
        try:
            hosts = [(card.kernel, card.network) for card in formed.cards]
            if len(set(hosts)) > 1 and len(island) < size and (bridge := self._open_bridge()):
                routes.bridge = bridge
                afar = {peer for peer, host in enumerate(hosts) if host != hosts[rank]}
                routes.bridged = sorted(afar - set(island))
            shared_by_all = formed.workspace if len(island) == size else None
            self._medium: Medium = shared_by_all or Islands(routes, sorted(set(leaders)))
            self._selection = report.select(formed, rank, routes.bridged)
            Group.barrier(self)  # from here on, nobody needs the store
        except BaseException:
            _close(routes, goodbye=False)
            raise

    def _open_bridge(self) -> Bridge | None:
        """A way between hosts in place of the pipes. Every rank calls it, or none."""
        return None

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def timeout(self) -> float | None:
        """The seconds that each wait for another rank may take."""
        return self._routes.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        Deadline(seconds)  # refuses what is not a time
        if self._routes.workspace:
            self._routes.workspace.timeout = seconds
        self._routes.timeout = seconds

    @property
    def selection(self) -> report.GroupSelection:
        """For each rank, the `transport` that collectives reach it by, and the `reason`."""
        return self._selection

    @property
    def stats(self) -> report.GroupStats:
        sent, workspace = self._routes.bytes_sent, self._routes.workspace
        shared = sent["shared"] + (workspace.bytes_moved if workspace else 0)
        return report.GroupStats(shared, sent["socket"], sent["gloo"])

    def all_reduce(self, buffer: Buffer, op: str = "sum", dtype: str | None = None) -> None:
        self._medium.reduce(buffer, op, dtype, EVERYONE)

    def reduce(self, buffer: Buffer, root: int, op: str = "sum", dtype: str | None = None) -> None:
        """Only the root's buffer changes."""
        self._medium.reduce(buffer, op, dtype, self._peer("root", root))

    def reduce_scatter(
        self, output: Buffer, inputs: Buffers, op: str = "sum", dtype: str | None = None
    ) -> None:
        dtype = dtype or _dtype_of(None, output, inputs)
        self._medium.reduce_scatter(output, self._each("inputs", inputs), op, dtype)

    def broadcast(self, buffer: Buffer, root: int, dtype: str | None = None) -> None:
        label = f"broadcast of {_dtype_of(dtype, buffer)} from rank {self._peer('root', root)}"
        nothing = [None] * self._size
        if root == self._rank:
            others = [None if peer == root else buffer for peer in range(self._size)]
            self._medium.exchange(label, others, nothing)
        else:
            self._medium.exchange(label, nothing, self._only(root, buffer))

    def all_gather(self, outputs: Buffers, buffer: Buffer, dtype: str | None = None) -> None:
        label = f"all_gather of {_dtype_of(dtype, buffer, outputs)}"
        self._medium.exchange(label, [buffer] * self._size, self._each("outputs", outputs))

    def all_to_all(self, outputs: Buffers, inputs: Buffers, dtype: str | None = None) -> None:
        label = f"all_to_all of {_dtype_of(dtype, outputs, inputs)}"
        self._medium.exchange(label, self._each("inputs", inputs), self._each("outputs", outputs))

    def gather(
        self, outputs: Buffers | None, buffer: Buffer, root: int, dtype: str | None = None
    ) -> None:
        """`outputs` is needed only on the root."""
        receives = self._at_root("outputs", outputs, root)
        label = f"gather of {_dtype_of(dtype, buffer, outputs)} to rank {root}"
        self._medium.exchange(label, self._only(root, buffer), receives)

    def scatter(
        self, buffer: Buffer, inputs: Buffers | None, root: int, dtype: str | None = None
    ) -> None:
        """`inputs` is needed only on the root."""
        sends = self._at_root("inputs", inputs, root)
        label = f"scatter of {_dtype_of(dtype, buffer, inputs)} from rank {root}"
        self._medium.exchange(label, sends, self._only(root, buffer))

    def barrier(self) -> None:
        nothing = [None] * self._size
        self._medium.exchange("barrier", nothing, nothing)

    def send(self, buffer: Buffer, to: int, tag: int = 0, dtype: str | None = None) -> None:
        """It does not wait for the matching `recv`."""
        send = self._sender(buffer, to, tag, dtype)
        if outbox := self._routes.outboxes[to]:
            outbox.add(lambda: send(self.timeout)).result()
        else:
            send(self.timeout)

    def _post_send(self, buffer: Buffer, to: int, tag: int, dtype: str | None) -> Future[None]:
        """`send` without any wait for room. The buffer is in use until the future is done."""
        send, outbox = self._sender(buffer, to, tag, dtype), self._routes.outboxes[to]
        if not outbox and memoryview(buffer).nbytes <= _SMALL_BYTES:
            with contextlib.suppress(TimeoutError):
                send(0)
                done = Future[None]()
                done.set_result(None)
                return done
        self._routes.mail.check_open()
        return outbox.add(lambda: send(self._routes.timeout))

    def _sender(
        self, buffer: Buffer, to: int, tag: int, dtype: str | None
    ) -> Callable[[float | None], None]:
        routes, data, to, tag = self._routes, as_bytes(buffer), self._peer("to", to), _tag(tag)
        header = _DTYPE.pack(_dtype_of(dtype, buffer).encode())

        def send(timeout: float | None) -> None:
            routes.mail.send(to, USER, tag, Deadline(timeout), header, data)
            routes.count(to, len(data))

        return send

    def recv(
        self, buffer: Buffer, source: int | None = None, tag: int = 0, dtype: str | None = None
    ) -> int:
        """Return the sender's rank. A timeout loses nothing."""
        claim = self._claim(buffer, source, tag)
        with contextlib.ExitStack() as unless_taken:
            unless_taken.callback(claim.cancel)
            with contextlib.suppress(TimeoutError):
                claim.exception(self._routes.timeout)
        if claim.cancelled():
            sender = "any rank" if source is None else self._routes.mail.names[source]
            raise TimeoutError(f"timed out: no message with tag {tag} came from {sender}")
        return self._unpack(claim.result(), buffer, dtype)

    def _post_receive(
        self, buffer: Buffer, source: int | None, tag: int, dtype: str | None
    ) -> Future[int]:
        """`recv` without the wait. Cancelling it leaves the message for a later one."""
        claim, received = self._claim(buffer, source, tag), _Receipt()

        def finish(_: object) -> None:
            if not claim.cancelled():
                try:
                    received.set_result(self._unpack(claim.result(), buffer, dtype))
                except Exception as error:
                    received.set_exception(error)

        received.claim = claim
        claim.add_done_callback(finish)
        return received

    def _claim(self, buffer: Buffer, source: int | None, tag: int) -> Future[Letter]:
        as_bytes(buffer, writable=True)
        source = None if source is None else self._peer("source", source)
        return self._routes.mail.claim(source, USER, _tag(tag))

    def _unpack(self, letter: Letter, buffer: Buffer, dtype: str | None) -> int:
        target, data = as_bytes(buffer), letter.content[_DTYPE.size :]
        sent = len(data), _DTYPE.unpack_from(letter.content)[0].rstrip(b"\0").decode()
        if sent != (wanted := (len(target), _dtype_of(dtype, buffer))):
            names = self._routes.mail.names
            raise MismatchError(
                f"the ranks disagree: {names[letter.source]} sent {sent[0]} bytes of {sent[1]}, "
                f"and {names[self._rank]} takes {wanted[0]} bytes of {wanted[1]}"
            )
        target[:] = data
        return letter.source

    def _peer(self, name: str, rank: int) -> int:
        return whole_number(name, rank, 0, self._size - 1)

    def _only(self, rank: int, buffer: Buffer) -> list[Buffer | None]:
        return [buffer if peer == rank else None for peer in range(self._size)]

    def _at_root(self, name: str, buffers: Buffers | None, root: int) -> Sequence[Buffer | None]:
        if self._peer("root", root) != self._rank:
            return [None] * self._size
        if buffers is None:
            raise ValueError(f"the root needs {name}")
        return self._each(name, buffers)

    def _each(self, name: str, buffers: Buffers) -> Sequence[Buffer]:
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
        """Leave the group. A rank that still needs this one gets PeerClosedError."""
        _close(self._routes, goodbye=not _exits.has_crashed())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        _close(self._routes, goodbye=not _exits.is_failure(error))

    def __repr__(self) -> str:
        return f"<shmtransport.Group, rank {self._rank} of {self._size}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a group cannot be pickled or copied")


class _Receipt(Future[int]):
    claim: Future[Letter]

    def cancel(self) -> bool:
        return self.claim.cancel() and super().cancel()


def _tag(tag: int) -> int:
    return whole_number("tag", tag, -(1 << 63), (1 << 63) - 1)


def _dtype_of(given: str | None, *arguments: Any) -> str:
    """The one dtype of these buffers, or lists of them, in at most 16 bytes."""
    if not isinstance(given, str | None):
        raise TypeError(f'dtype must be a name such as "float32", not {given!r}')
    if given:
        return given.encode("ascii")[: _DTYPE.size].decode()
    found = set()
    for argument in arguments:
        for buffer in argument if isinstance(argument, list | tuple) else [argument]:
            if buffer is not None:
                try:
                    found.add(_native.dtype_of(buffer))
                except TypeError:  # it can be moved, though not reduced
                    as_bytes(buffer)
                    found.add(ascii(memoryview(buffer).format)[: _DTYPE.size])
    if len(found) != 1:
        raise TypeError(f"the buffers must have one dtype, not {sorted(found)}; or pass dtype=")
    return found.pop()


def _close(routes: Routes, *, goodbye: bool) -> None:
    if not routes.mail.is_open:
        return
    deadline = Deadline(min(routes.timeout or _CLOSE_SECONDS, _CLOSE_SECONDS))
    with contextlib.ExitStack() as each:
        if routes.bridge:
            each.callback(routes.bridge.close)
        each.callback(routes.mail.close, deadline, goodbye=goodbye)
        if routes.workspace:
            if not goodbye:
                routes.workspace.abandon()
            routes.workspace.close()
        for to, outbox in list(routes.outboxes.items()):
            if not outbox.await_empty(deadline):
                raise TimeoutError(
                    f"timed out: {routes.mail.names[to]} has not taken every message"
                )
