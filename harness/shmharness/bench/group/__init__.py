"""Compares the CPU time that all ranks take to form a group. `rank` measures it."""

import multiprocessing
from collections.abc import Iterator, Sequence

from shmharness.bench import ranks, timing
from shmharness.bench.results import (
    GLOO,
    OURS,
    BenchmarkResult,
    Case,
    Progress,
    Sample,
    measure_rounds,
)
from shmharness.util.errors import CannotRunError

CASES = tuple(
    Case(f"CPU for {size} ranks", "latency", 0, 1, (OURS, GLOO), ranks=size) for size in (8, 64)
)


def run(
    cases: Sequence[Case], rounds: int, seconds: float, on_progress: Progress
) -> BenchmarkResult:
    """Form each group once in every round, however many `seconds` that takes."""
    ranks.prepare_torch()
    from shmharness.bench.group import rank

    def run_round(number: int, report: Progress) -> Iterator[Sample]:
        for case in cases:
            for name in timing.alternate(case.contenders, number):
                report(f"{case.name}, {name}")
                ports = multiprocessing.get_context("forkserver").SimpleQueue()
                if not (used := ranks.launch(case.ranks, ranks.TIMEOUT, rank.form, ports, name)):
                    raise CannotRunError(f"{name} did not finish with {case.ranks} ranks")
                yield case, name, used

    return BenchmarkResult(measure_rounds(cases, rounds, on_progress, run_round), {}, {})
