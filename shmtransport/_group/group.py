"""`Group`: collectives on plain buffers."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, Self

from typing_extensions import Buffer

from shmtransport import _exits
from shmtransport._group import report
from shmtransport._group.forming import form
from shmtransport._group.islands import Islands
from shmtransport._group.mail import Mail
from shmtransport._group.medium import EVERYONE, Bridge, Medium, as_bytes, dtype_of
from shmtransport._group.messages import Messages
from shmtransport._group.postal import Routes
from shmtransport._options import Deadline, make_options, whole_number

Buffers = Buffer | Sequence[Buffer]

_MOST_RANKS = 4096
_CLOSE_SECONDS = 30.0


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
        self._messages = Messages(routes)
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
        dtype = dtype or dtype_of(None, output, inputs)
        self._medium.reduce_scatter(output, self._each("inputs", inputs), op, dtype)

    def broadcast(self, buffer: Buffer, root: int, dtype: str | None = None) -> None:
        label = f"broadcast of {dtype_of(dtype, buffer)} from rank {self._peer('root', root)}"
        nothing = [None] * self._size
        if root == self._rank:
            others = [None if peer == root else buffer for peer in range(self._size)]
            self._medium.exchange(label, others, nothing)
        else:
            self._medium.exchange(label, nothing, self._only(root, buffer))

    def all_gather(self, outputs: Buffers, buffer: Buffer, dtype: str | None = None) -> None:
        label = f"all_gather of {dtype_of(dtype, buffer, outputs)}"
        self._medium.exchange(label, [buffer] * self._size, self._each("outputs", outputs))

    def all_to_all(self, outputs: Buffers, inputs: Buffers, dtype: str | None = None) -> None:
        label = f"all_to_all of {dtype_of(dtype, outputs, inputs)}"
        self._medium.exchange(label, self._each("inputs", inputs), self._each("outputs", outputs))

    def gather(
        self, outputs: Buffers | None, buffer: Buffer, root: int, dtype: str | None = None
    ) -> None:
        """`outputs` is needed only on the root."""
        receives = self._at_root("outputs", outputs, root)
        label = f"gather of {dtype_of(dtype, buffer, outputs)} to rank {root}"
        self._medium.exchange(label, self._only(root, buffer), receives)

    def scatter(
        self, buffer: Buffer, inputs: Buffers | None, root: int, dtype: str | None = None
    ) -> None:
        """`inputs` is needed only on the root."""
        sends = self._at_root("inputs", inputs, root)
        label = f"scatter of {dtype_of(dtype, buffer, inputs)} from rank {root}"
        self._medium.exchange(label, sends, self._only(root, buffer))

    def barrier(self) -> None:
        nothing = [None] * self._size
        self._medium.exchange("barrier", nothing, nothing)

    def send(self, buffer: Buffer, to: int, tag: int = 0, dtype: str | None = None) -> None:
        """It does not wait for the matching `recv`."""
        self._messages.send(buffer, to, tag, dtype)

    def recv(
        self, buffer: Buffer, source: int | None = None, tag: int = 0, dtype: str | None = None
    ) -> int:
        """Return the sender's rank. A timeout loses nothing."""
        return self._messages.receive(buffer, source, tag, dtype)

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
            if goodbye and not outbox.await_empty(deadline):
                raise TimeoutError(
                    f"timed out: {routes.mail.names[to]} has not taken every message"
                )
