"""Compares the shm backend with Gloo on what a training job does, through `torch.distributed`.

`cases` lists what is measured, and `rank` measures it.
"""

from collections.abc import Iterator, Sequence

from shmharness.bench import ranks
from shmharness.bench.results import BenchmarkResult, Case, Progress, Sample, measure_rounds
from shmharness.bench.training.cases import CASES
from shmharness.util.errors import CannotRunError

__all__ = ["CASES", "run"]


def run(
    cases: Sequence[Case], rounds: int, seconds: float, on_progress: Progress
) -> BenchmarkResult:
    """Measure the cases, and return the times of every contender."""
    ranks.prepare_torch()
    from shmharness.bench.training import rank

    def run_round(_: int, report: Progress) -> Iterator[Sample]:
        for case in cases:
            report(case.name)
            timeout = ranks.TIMEOUT + 3 * seconds * len(case.contenders)
            if not (figures := ranks.launch(case.ranks, timeout, rank.main, case, seconds)):
                raise CannotRunError(f"the case {case.name!r} did not finish")
            yield from ((case, name, figure) for name, figure in figures.items())

    return BenchmarkResult(measure_rounds(cases, rounds, on_progress, run_round), {}, {})
