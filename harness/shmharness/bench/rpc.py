"""torch RPC on our plugin, beside each choice of stock transport and channel."""

import statistics
from collections.abc import Callable, Sequence

import shmtransport
from shmharness.bench import ranks
from shmharness.bench.cases import OURS, RPC_CASES, RPC_CONTENDERS, Case
from shmharness.bench.measured import Figures, Measured, in_turn
from shmharness.errors import CannotRunError

CASES = RPC_CASES
_IDLE_TARGET_PERCENT = 2.0


def run(
    cases: Sequence[Case], rounds: int, seconds: float, on_progress: Callable[[str], None]
) -> Figures:
    _prepare()
    taken: dict[str, list[list[float]]] = {name: [] for name in RPC_CONTENDERS}
    missing = {}
    for number in range(rounds):
        for name in in_turn(list(taken), number):
            on_progress(f"round {number + 1} of {rounds}: {name}")
            if figures := _measure(name, cases, seconds):
                taken[name].append(figures)
            elif name == OURS:
                raise CannotRunError(f"{name} did not finish")
            else:
                del taken[name]
                missing[name] = "its workers failed; in a container, cma may need SYS_PTRACE"
    measured = [
        Measured(case, {name: [each[index] for each in taken[name]] for name in taken})
        for index, case in enumerate(cases)
    ]
    idle = {name: statistics.median(each[-1] for each in taken[name]) for name in taken}
    return Figures(measured, idle, _IDLE_TARGET_PERCENT, missing)


def _prepare() -> None:
    ranks.need_torch()
    from shmtransport.pytorch.rpc import backend_options

    try:
        backend_options()
    except shmtransport.TransportError as error:
        raise CannotRunError(str(error)) from None


def _measure(contender: str, cases: Sequence[Case], seconds: float) -> list[float] | None:
    """Return the seconds for a call in each case, and then the callee's idle percentage."""
    from shmharness.bench import rpc_rank

    timeout = ranks.TIMEOUT + 2 * len(cases) * seconds
    return ranks.launch(2, timeout, rpc_rank.main, contender, cases, seconds)
