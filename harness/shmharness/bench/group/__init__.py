"""Compares the CPU time that all ranks take to form a group. `rank` measures it."""

import multiprocessing
from collections.abc import Callable, Sequence

from shmharness.bench import ranks, timing
from shmharness.bench.results import GLOO, OURS, BenchmarkResult, Case, CaseResult
from shmharness.util.errors import CannotRunError

FLOOR = "its pipes, in one process"
CASES = tuple(
    Case(f"CPU for {size} ranks", "latency", 0, 1, (OURS, GLOO, FLOOR), ranks=size)
    for size in (8, 64)
)


def run(
    cases: Sequence[Case], rounds: int, seconds: float, on_progress: Callable[[str], None]
) -> BenchmarkResult:
    """Form each group once in every round, however many `seconds` that takes."""
    ranks.prepare_torch()
    from shmharness.bench.group import rank

    results = [CaseResult(case, {name: [] for name in case.contenders}) for case in cases]
    for number in range(rounds):
        for result in results:
            for name in timing.alternate(result.case.contenders, number):
                on_progress(f"round {number + 1} of {rounds}: {result.case.name}, {name}")
                size = result.case.ranks
                if name == FLOOR:
                    used = ranks.launch(1, ranks.TIMEOUT, rank.make_pipes, size * (size - 1) // 2)
                else:
                    ports = multiprocessing.get_context("forkserver").SimpleQueue()
                    used = ranks.launch(size, ranks.TIMEOUT, rank.form, ports, name)
                if not used:
                    raise CannotRunError(f"{name} did not finish with {size} ranks")
                result.seconds[name].append(used)
    return BenchmarkResult(results, {}, {})
