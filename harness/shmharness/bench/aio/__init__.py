"""Compares `shmtransport.aio` with asyncio's unix streams. `rank` measures it."""

import socket
from collections.abc import Callable, Sequence

from shmharness.bench import ranks
from shmharness.bench.results import OURS, BenchmarkResult, Case, from_rounds
from shmharness.bench.timing import alternate
from shmharness.util.errors import CannotRunError

STREAMS, FLOOR = "unix streams", "our blocking pipe"
_CONTENDERS = (OURS, STREAMS, FLOOR)
CASES = (
    Case("64 B round trip", "latency", 64, 500, _CONTENDERS),
    Case("64 B round trip, one CPU", "latency", 64, 500, _CONTENDERS, cpus=1),
    Case("64 B round trip after a pause", "latency", 64, 1, _CONTENDERS),
)


def run(
    cases: Sequence[Case], rounds: int, seconds: float, on_progress: Callable[[str], None]
) -> BenchmarkResult:
    """Measure the cases, and return the times of every contender."""
    from shmharness.bench.aio import rank

    samples: dict[str, list[list[float]]] = {name: [] for name in _CONTENDERS}
    for number in range(rounds):
        for name in alternate(_CONTENDERS, number):
            on_progress(f"round {number + 1} of {rounds}: {name}")
            timeout = ranks.TIMEOUT + 20 * seconds
            near, far = socket.socketpair()
            with near, far:
                figures = ranks.launch(2, timeout, rank.main, (near, far), name, cases, seconds)
            if not figures:
                raise CannotRunError(f"{name} did not finish")
            samples[name].append(figures)
    return from_rounds(cases, samples, {})
