"""Collectives for a group of several domains: shared memory within each, and the network between.

A reduction takes three steps, so that only the leaders' data crosses the network:

                              domain A                  domain B
    1. reduce to the leader   0 <- 1, 2                 3 <- 4, 5      in each workspace
    2. all-reduce             0 <---------------------> 3              over pipes or the bridge
    3. copy the result        0 -> 1, 2                 3 -> 4, 5      in each workspace

Before step 1, all ranks compare their calls, because a mismatch in one domain would otherwise go
unseen in the others. Partial results of float16 and bfloat16 are kept in float32, so that they are
rounded only once, and "avg" divides only in step 2. If every rank is its own domain, a reduction
is just step 2. Every other collective is a flat exchange among all the ranks; see `network`.

A failure is often seen by only some ranks, such as those of one domain. Each rank that sees one
aborts the group, and sends the cause to all the others, so that they name the same rank.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from shmtransport import _native
from shmtransport._errors import BusyError, ClosedError, MismatchError, TransportError
from shmtransport._group.buffers import as_bytes
from shmtransport._group.collectives.base import ALL_RANKS
from shmtransport._group.collectives.network import NetworkCollectives
from shmtransport._group.state import GroupState
from shmtransport._options import Deadline

if TYPE_CHECKING:
    from shmtransport._native import Buffer

_HALF_FLOATS = ("float16", "bfloat16")
_ROOT_CAUSE_SECONDS = 0.05
_LEADERS_GRACE_SECONDS = 1.0


class HierarchicalCollectives:
    """The `Collectives` of a group whose domains have these `leaders`.

    Its methods check their arguments before `_run`, because an error in there ends the group.
    """

    def __init__(self, state: GroupState, leaders: list[int]) -> None:
        self._state = state
        self._size = len(state.router.names)
        self._everyone = NetworkCollectives(state, list(range(self._size)))
        self._is_flat = len(leaders) == self._size
        is_leader = state.rank in leaders
        self._leaders = NetworkCollectives(state, leaders, state.domain[1:]) if is_leader else None
        self._busy = threading.Lock()
        self._has_aborted = False

    def _run(self, collective: Callable[..., None], *arguments: object) -> None:
        """Run a collective. Once it has begun, it either completes or mismatches, or it aborts."""
        self._state.router.check_open()
        if not self._busy.acquire(blocking=False):
            raise BusyError("another thread is in a collective of this group")
        try:
            # A rank that has failed will not take part, so do not wait for it.
            if failure := self._state.router.first_failure():
                raise failure
            collective(*arguments)
        except (MismatchError, ClosedError):
            raise
        except Exception as error:
            cause = self._root_cause(error)
            self._abort(cause)
            if cause is error:
                raise
            raise cause from None
        finally:
            self._busy.release()

    def abandon(self) -> None:
        """Abort the group because of the exception that is being handled."""
        self._abort(sys.exception() or KeyboardInterrupt())

    def _root_cause(self, error: BaseException) -> BaseException:
        """Prefer the router's account of a failure, if it comes soon.

        The workspace and the bridge know only which rank stopped, and that rank may have aborted
        because of another. Its message to the router names the original one.
        """
        if not isinstance(error, TransportError):
            return error
        router = self._state.router
        return router.changed.wait_for(router.first_failure, Deadline(_ROOT_CAUSE_SECONDS)) or error

    def _abort(self, cause: BaseException) -> None:
        if self._has_aborted or self._state.router.is_inherited:
            return
        self._state.router.abort(cause)
        if self._state.workspace:
            self._state.workspace.abandon()
        if self._state.bridge:  # left open, it might write to buffers that the caller has dropped
            self._state.bridge.close()
        self._has_aborted = True

    def exchange(
        self, label: str, sends: Sequence[Buffer | None], receives: Sequence[Buffer | None]
    ) -> None:
        """Copy buffers between all the ranks, as `Collectives.exchange` describes."""
        outgoing = [None if each is None else as_bytes(each) for each in sends]
        incoming = [None if each is None else as_bytes(each, writable=True) for each in receives]
        self._run(self._everyone.exchange, label, outgoing, incoming)

    def reduce_scatter(
        self, output: Buffer, inputs: Sequence[Buffer], op: str, dtype: str | None
    ) -> None:
        """Send each rank its inputs to reduce, as `Collectives.reduce_scatter` describes."""
        target, dtype = _reducible(output, op, dtype)
        pieces = [as_bytes(each) for each in inputs]
        self._run(self._everyone.reduce_scatter, target, pieces, op, dtype)

    def reduce(self, buffer: Buffer, op: str, dtype: str | None, root: int) -> None:
        """Reduce in place, on `root` or on ALL_RANKS."""
        data, dtype = _reducible(buffer, op, dtype, writable=root in (ALL_RANKS, self._state.rank))
        call = "all_reduce" if root == ALL_RANKS else f"reduce to rank {root}"
        label = f"{call} ({op}) of {len(data) // _native.ITEM_BYTES[dtype]} {dtype}"
        reduce = self._everyone.reduce if self._is_flat else self._reduce_by_domains
        self._run(reduce, label, data, op, dtype, root)

    def _reduce_by_domains(
        self, label: str, data: memoryview, op: str, dtype: str, root: int
    ) -> None:
        """Run the three steps that are described at the top of this module."""
        self._everyone.agree(label)
        state, timeout = self._state, self._state.collective_timeout
        keeps = [root in (ALL_RANKS, rank) for rank in state.domain]
        is_kept = root in (ALL_RANKS, state.rank)
        partial, wide = data, dtype
        if dtype in _HALF_FLOATS:
            partial, wide = memoryview(bytearray(2 * len(data))), "float32"
            _native.convert(partial, wide, data, dtype)
        elif not is_kept:
            partial = memoryview(bytearray(data))
        if state.workspace:
            state.workspace.reduce(partial, "sum" if op == "avg" else op, wide, 0)
        if self._leaders:
            self._leaders.reduce(label, partial, op, wide, ALL_RANKS, self._size)
        if state.workspace:
            sends = [partial if keep and self._leaders else None for keep in keeps]
            receives = [partial if is_kept else None, *[None] * (len(keeps) - 1)]
            # Only the leader knows which remote rank is late, so its timeout must pass first.
            state.workspace.timeout = timeout and timeout + _LEADERS_GRACE_SECONDS
            state.workspace.exchange(label, sends, receives)
            state.workspace.timeout = state.collective_timeout
        if is_kept and wide != dtype:
            _native.convert(data, dtype, partial, wide)


def _reducible(
    buffer: Buffer, op: str, dtype: str | None, *, writable: bool = True
) -> tuple[memoryview, str]:
    """Check now for what the kernels would otherwise refuse after the other ranks had begun."""
    data, dtype = as_bytes(buffer, writable=writable), dtype or _native.dtype_of(buffer)
    _native.combine(bytearray(), [b""], op, dtype)
    if len(data) % _native.ITEM_BYTES[dtype]:
        raise ValueError(f"{len(data)} bytes are not a whole number of {dtype}")
    return data, dtype
