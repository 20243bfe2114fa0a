"""Collectives built on point-to-point messages, for ranks that do not all share one workspace.

Everything here reduces to `exchange`, which has two phases:

1. Every rank sends every other its call signature: the label, and the size of each buffer. All
   ranks then compare the same signatures, so all of them detect a mismatch, or none does.
2. The payload goes through the workspace to the ranks that share it, and over the bridge, if there
   is one, to other hosts. For any other rank, it follows the signature on the pipe, to save a round
   trip, and is copied to the caller's buffer only once the signatures have been compared.
"""

from __future__ import annotations

import collections
import copy
import json
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from shmtransport import _native
from shmtransport._errors import MismatchError, TransportError
from shmtransport._group.buffers import as_bytes
from shmtransport._group.collectives.base import ALL_RANKS
from shmtransport._group.collectives.shm import describe_wait
from shmtransport._group.p2p.frames import COLLECTIVE
from shmtransport._group.p2p.router import PostedReceive
from shmtransport._group.state import GroupState
from shmtransport._options import Deadline
from shmtransport._os.tasks import Task
from shmtransport._os.waiting import WaitLogger

if TYPE_CHECKING:
    from shmtransport._native import Buffer

_NOTHING = memoryview(bytearray())
_SLICED_FROM_BYTES = 64 << 10
_POLL_SECONDS = 0.02
_SIGNATURE, _PAYLOAD = range(2)
_content = attrgetter("content")


class _CallSignature(NamedTuple):
    """One rank's call: its label, and the bytes that it sends to and expects from each rank."""

    label: str
    sends: list[int]
    receives: list[int]


class NetworkCollectives:
    """Runs collectives among `ranks`. Lists and roots are indexed by position in that list.

    A wait also fails if a rank in `watch` does. A leader passes the ranks of its domain there.
    """

    def __init__(self, state: GroupState, ranks: list[int], watch: Sequence[int] = ()) -> None:
        self._state = state
        self._ranks = ranks
        self._me = ranks.index(state.rank)
        self._also_watched = list(watch)
        self._in_workspace = [index for index, rank in enumerate(ranks) if rank in state.domain]

    @property
    def _bridged(self) -> list[int]:
        return [index for index, rank in enumerate(self._ranks) if rank in self._state.bridged]

    def agree(self, label: str) -> None:
        """Run a barrier that raises MismatchError unless every rank gives this label."""
        self._exchange_messages(label, *[[_NOTHING] * len(self._ranks)] * 2)

    def exchange(
        self, label: str, sends: Sequence[Buffer | None], receives: Sequence[Buffer | None]
    ) -> None:
        """Copy buffers between the ranks, as `Collectives.exchange` describes."""
        outgoing = [_NOTHING if each is None else as_bytes(each) for each in sends]
        incoming = [
            _NOTHING if each is None else as_bytes(each, writable=True) for each in receives
        ]
        arrived = self._exchange_messages(label, outgoing, incoming)
        transfer = self._start_transfer(outgoing, incoming)
        if len(local := self._in_workspace) > 1 and (workspace := self._state.workspace):
            workspace.exchange(label, [outgoing[n] for n in local], [incoming[n] for n in local])
        else:
            incoming[self._me][:] = outgoing[self._me]
        if transfer:
            self._await_transfer(*transfer)
        for index, payload in arrived.items():
            incoming[index][:] = payload

    def _exchange_messages(
        self, label: str, outgoing: list[memoryview], incoming: list[memoryview]
    ) -> dict[int, memoryview]:
        """Exchange and compare the signatures, and return the payloads that came over pipes."""
        state, deadline = self._state, Deadline(self._state.collective_timeout)
        mine = _CallSignature(label, list(map(len, outgoing)), list(map(len, incoming)))
        others = {index: rank for index, rank in enumerate(self._ranks) if index != self._me}
        by_pipe = others.keys() - {*self._in_workspace, *self._bridged}
        header = json.dumps(mine).encode()
        for rank in others.values():
            state.router.send(rank, COLLECTIVE, _SIGNATURE, deadline, header)
        signature_tasks, payload_tasks = (
            {index: self._post_receive(rank, tag) for index, rank in others.items()}
            for tag in (_SIGNATURE, _PAYLOAD)
        )
        for index, rank in others.items():
            payload = outgoing[index] if index in by_pipe else _NOTHING
            state.router.send(rank, COLLECTIVE, _PAYLOAD, deadline, payload)
            state.count_sent(rank, len(payload))
        # No rank can finish before every signature has been sent, so until they have arrived, any
        # death fails the call. After that, a death may be the exit of a rank that has finished.
        self._await_receives(label, signature_tasks, deadline, self._ranks + self._also_watched)
        self._await_receives(label, payload_tasks, deadline, self._also_watched)

        signatures = [mine] * len(self._ranks)
        for index, task in signature_tasks.items():
            signatures[index] = _CallSignature(*json.loads(bytes(task.result())))
        self._compare(signatures)
        return {index: payload_tasks[index].result() for index in by_pipe}

    def _post_receive(self, source: int, tag: int) -> Task[memoryview]:
        task = Task[memoryview]()
        self._state.router.post((COLLECTIVE, tag, source), PostedReceive(task, _content))
        return task

    def _await_receives(
        self, label: str, tasks: dict[int, Task[memoryview]], deadline: Deadline, watch: list[int]
    ) -> None:
        router = self._state.router

        def late() -> list[str]:
            return [self._name(index) for index, task in tasks.items() if not task.done]

        def have_arrived() -> bool:
            # Look this up first, so that the messages that preceded a failure count as arrived.
            failure = router.first_failure(watch)
            are_done = not late()
            if errors := [task.error for task in tasks.values() if task.error]:
                raise router.first_failure() or copy.copy(errors[0])
            if failure and not are_done:
                raise failure
            return are_done

        if not router.changed.wait_for(have_arrived, deadline, lambda: describe_wait(late())):
            raise TimeoutError(f"timed out in {label}, waiting for {' and '.join(late())}")

    def _name(self, index: int) -> str:
        return self._state.router.names[self._ranks[index]]

    def _compare(self, signatures: list[_CallSignature]) -> None:
        by_label = collections.defaultdict(list)
        for index, signature in enumerate(signatures):
            by_label[signature.label].append(self._name(index))
        if len(by_label) > 1:
            calls = (f"{' and '.join(names)} called {label}" for label, names in by_label.items())
            raise MismatchError(f"the ranks disagree: {'; '.join(calls)}")
        for source, signature in enumerate(signatures):
            for to, size in enumerate(signature.sends):
                if size != (expected := signatures[to].receives[source]):
                    raise MismatchError(
                        f"the ranks disagree in {signature.label}: {self._name(source)} gives "
                        f"{size} bytes, and {self._name(to)} takes {expected}"
                    )

    def _start_transfer(
        self, outgoing: list[memoryview], incoming: list[memoryview]
    ) -> tuple[Task[object], list[int]] | None:
        """Start the bridge's part, if it has one, and return its task and the ranks involved."""
        state = self._state
        sends: list[Any] = [None] * len(state.router.names)
        receives, peers = sends.copy(), []
        for index in self._bridged:
            rank = self._ranks[index]
            sends[rank], receives[rank] = outgoing[index] or None, incoming[index] or None
            state.bytes_sent["gloo"] += len(outgoing[index])
            peers += [rank] if outgoing[index] or incoming[index] else []
        return (state.bridge.start(sends, receives), peers) if state.bridge and peers else None

    def _await_transfer(self, task: Task[object], peers: list[int]) -> None:
        router = self._state.router
        names = " or ".join(router.names[rank] for rank in peers)
        deadline = Deadline(self._state.collective_timeout)
        log_wait = WaitLogger(lambda: describe_wait([names]))
        while True:
            # Look this up before the wait, since a rank may exit just after it has done its part.
            failure = router.first_failure(peers + self._also_watched)
            if task.wait(Deadline(deadline.left(at_most=_POLL_SECONDS))):
                break
            router.check_open()
            if failure:
                raise failure
            if deadline.passed:
                raise TimeoutError(f"timed out between hosts, waiting for {names}")
            log_wait()
        if task.error:
            raise TransportError(f"the transfer between hosts failed: {task.error}")

    def reduce_scatter(
        self, out: memoryview, inputs: list[memoryview], op: str, dtype: str
    ) -> None:
        """Send each rank its input, and reduce those that arrive into `out`."""
        pieces = [bytearray(len(out)) for _ in self._ranks]
        self.exchange(f"reduce_scatter ({op}) of {dtype}", inputs, pieces)
        _native.combine(out, pieces, op, dtype)

    def reduce(
        self, label: str, data: memoryview, op: str, dtype: str, root: int, divisor: int = 0
    ) -> None:
        """Reduce in place. `divisor` is the count for "avg", or 0 for the number of ranks here.

        Small buffers are sent whole. For large ones, each rank reduces one slice and sends out the
        result. `label` must include the size, so that ranks that would choose differently mismatch.
        """
        count = len(self._ranks)
        keeps = [root in (ALL_RANKS, index) for index in range(count)]
        if len(data) < _SLICED_FROM_BYTES:
            pieces = [bytearray(len(data) * keeps[self._me]) for _ in keeps]
            self.exchange(label, [data if keep else None for keep in keeps], pieces)
            if keeps[self._me]:
                _native.combine(data, pieces, op, dtype, divisor)
            return
        item = _native.ITEM_BYTES[dtype]
        edges = [len(data) // item * index // count * item for index in range(count + 1)]
        slices = [data[edges[index] : edges[index + 1]] for index in range(count)]
        pieces = [bytearray(len(slices[self._me])) for _ in slices]
        self.exchange(label, slices, pieces)
        _native.combine(pieces[0], pieces, op, dtype, divisor)
        sends = [pieces[0] if keep else None for keep in keeps]
        self.exchange(label, sends, slices if keeps[self._me] else [None] * count)
