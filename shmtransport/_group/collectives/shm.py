"""Collectives within one workspace, and the wording of their errors.

The algorithms are in C, in `_core/collectives/`. The C core identifies a rank by its local rank,
which is its position among the ranks of the workspace.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from shmtransport import _errors, _native
from shmtransport._group.collectives.base import ALL_RANKS
from shmtransport._os.waiting import WaitLogger
from shmtransport._transports.shared_segment import SegmentSpec

_BYTES_PER_SIDE = 512 << 10
_BUSY_POLL_SECONDS = 0.002
_MAX_THREADS = 8
_SLICED_FROM_BYTES = 4 << 10
_MAX_PAIRS_SHOWN = 8

_REFUSALS = {
    "closed": (_errors.ClosedError, "the group is closed"),
    "forked": (_errors.ClosedError, "the group belongs to the process that forked this one"),
    "busy": (_errors.BusyError, "another collective is running on this group"),
}
_FAILURES: dict[str, tuple[type[Exception], str]] = {
    "closed": (_errors.PeerClosedError, "{blamed} closed the group"),
    "died": (_errors.PeerDiedError, "{blamed} died"),
    "gave-up": (
        _errors.PeerDiedError,
        "{blamed} gave up: it was interrupted, or it failed, or it never closed the group",
    ),
    "late": (TimeoutError, "{reporter} timed out waiting for {blamed} in a collective"),
    "scribbled": (
        _errors.ProtocolError,
        "the group's workspace is corrupt: something else wrote to the part of {blamed}",
    ),
}


def describe_wait(names: list[str]) -> str:
    """Say which ranks a collective is waiting for, or return "" if there are none."""
    return f"a collective is waiting for {' and '.join(names)}" if names else ""


def spec(sides: int) -> SegmentSpec:
    """Describe the segment of a workspace that up to `sides` ranks may join."""
    min_bytes = max(_native.Workspace._min_bytes(sides), _native.MIN_SHARED_BYTES)
    return SegmentSpec("a workspace", sides, sides * _BYTES_PER_SIDE, min_bytes)


class Workspace(_native.Workspace):
    """The `Collectives` of ranks that have all mapped one segment.

    `ranks` has the side and the name of each. `timeout` bounds each wait for the others. `cpus` is
    how many CPUs this rank may use for copying, and `may_busy_poll` says that it has no CPU quota
    to save. The C core calls the methods below to word its errors and its log messages.
    """

    def __init__(
        self,
        mapping: _native.Mapping,
        ranks: Sequence[tuple[int, str]],
        timeout: float | None,
        cpus: float,
        may_busy_poll: bool,
    ) -> None:
        self._names = [name for _, name in ranks]
        self.cpus = cpus
        super().__init__(
            mapping,
            tuple(side for side, _ in ranks),
            _BUSY_POLL_SECONDS if may_busy_poll else 0.0,
            int(min(max(cpus, 1), _MAX_THREADS)),
            _SLICED_FROM_BYTES,
        )
        self.timeout = timeout

    def _wait_logger(self) -> WaitLogger:
        return WaitLogger(lambda: describe_wait([self._names[n] for n in self._waiting_for()]))

    def _refusal(self, problem: str) -> Exception:
        kind, words = _REFUSALS[problem]
        return kind(words)

    def _failure(self, cause: str, blamed: list[int], reporter: int, me: int) -> Exception:
        if cause == "gave-up" and blamed == [me]:
            words = "this rank gave the group up: it was interrupted, or it failed"
            return _errors.ClosedError(words)
        kind, template = _FAILURES[cause]
        names = " and ".join(self._names[each] for each in blamed)
        who = "this rank" if reporter == me else "another rank"
        return kind(template.format(blamed=names, reporter=who))

    def _mismatch(self, calls: list[tuple[Any, ...]]) -> Exception:
        return _mismatch_error(self._names, [_Call(*call) for call in calls])


class _Call(NamedTuple):
    """One rank's call, as the C core reports it after a mismatch. Sizes are in bytes."""

    kind: str
    label: bytes
    op: str
    dtype: str
    root: int
    size: int
    sent: list[int]
    received: list[int]

    def describe(self, names: list[str]) -> str:
        if self.kind == "exchange":
            return self.label.decode(errors="replace")
        item = _native.ITEM_BYTES[self.dtype]
        if self.kind == "reduce_scatter":
            counts = [size // item for size in self.sent]
            return f"reduce_scatter ({self.op}) of {counts} {self.dtype} items"
        what = f"({self.op}) of {self.size // item} {self.dtype} items"
        if self.root == ALL_RANKS:
            return f"all_reduce {what}"
        return f"reduce {what} to {names[self.root % len(names)]}"


def _mismatch_error(names: list[str], calls: list[_Call]) -> Exception:
    callers: dict[str, list[str]] = {}
    for name, call in zip(names, calls, strict=True):
        callers.setdefault(call.describe(names), []).append(name)
    if len(callers) > 1:
        facts = [f"{' and '.join(who)} asked for {what}" for what, who in callers.items()]
        return _errors.MismatchError(f"the ranks disagree: {'; '.join(facts)}")
    facts = _unequal_sizes(names, calls)
    if len(facts) > _MAX_PAIRS_SHOWN:
        facts[_MAX_PAIRS_SHOWN:] = [f"and {len(facts) - _MAX_PAIRS_SHOWN} more"]
    return _errors.MismatchError(f"the ranks disagree in {next(iter(callers))}: {'; '.join(facts)}")


def _unequal_sizes(names: list[str], calls: list[_Call]) -> list[str]:
    indices = range(len(calls))
    if calls[0].kind == "exchange":
        return [
            f"{names[i]} sends {calls[i].sent[j]} bytes to {names[j]}, "
            f"which expects {calls[j].received[i]}"
            for i in indices
            for j in indices
            if calls[i].sent[j] != calls[j].received[i]
        ]
    if calls[0].kind == "reduce_scatter":
        item = _native.ITEM_BYTES[calls[0].dtype]
        return [
            f"the output of {names[i]} has {call.size // item} items, not {call.sent[i] // item}"
            for i, call in enumerate(calls)
            if call.size != call.sent[i]
        ]
    return [f"{name} runs a {call.kind}" for name, call in zip(names, calls, strict=True)]
