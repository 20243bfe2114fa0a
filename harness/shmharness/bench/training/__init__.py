"""Compares the shm backend with Gloo on what a training job does, through `torch.distributed`.

`cases` lists what is measured, and `rank` measures it.
"""

from collections.abc import Callable, Sequence

from shmharness.bench import ranks
from shmharness.bench.results import BenchmarkResult, Case, CaseResult
from shmharness.bench.training.cases import CASES
from shmharness.util.errors import CannotRunError

__all__ = ["CASES", "run"]


def run(
    cases: Sequence[Case], rounds: int, seconds: float, on_progress: Callable[[str], None]
) -> BenchmarkResult:
    """Measure the cases, and return the times of every contender."""
    ranks.prepare_torch()
    from shmharness.bench.training import rank

    results = [CaseResult(case, {name: [] for name in case.contenders}) for case in cases]
    for number in range(rounds):
        for result in results:
            case = result.case
            on_progress(f"round {number + 1} of {rounds}: {case.name}")
            timeout = ranks.TIMEOUT + 3 * seconds * len(case.contenders)
            if not (figures := ranks.launch(case.ranks, timeout, rank.main, case, seconds)):
                raise CannotRunError(f"the case {case.name!r} did not finish")
            for name, figure in figures.items():
                result.seconds[name].append(figure)
    return BenchmarkResult(results, {}, {})
