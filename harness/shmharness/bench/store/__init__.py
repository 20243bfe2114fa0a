"""Compares our store with libuv TCPStore, with one client and with eight. `rank` measures it."""

import dataclasses
import multiprocessing
from collections.abc import Callable, Sequence

from shmharness.bench import ranks
from shmharness.bench.results import OURS, BenchmarkResult, Case, from_rounds
from shmharness.bench.store import floor
from shmharness.bench.timing import alternate
from shmharness.util.errors import CannotRunError

TCP_STORE, TCP, FLOOR = "TCPStore", "ours on tcp", "bare pipes, no store"
CONTENDERS = (OURS, TCP_STORE, TCP)

SETS = Case("sets", "rate", 64, 2000, CONTENDERS)
GETS = Case("gets", "rate", 64, 200, CONTENDERS)
PAIRS = Case("set then get", "rate", 64, 100, CONTENDERS)
PREFIXED_GETS = Case("gets behind PrefixStore", "rate", 64, 200, CONTENDERS)
ADDS = Case("adds", "rate", 8, 200, CONTENDERS)
_CROWDED = (
    dataclasses.replace(case, name=f"{case.name}, 8 clients", ranks=9)
    for case in (SETS, GETS, PAIRS, ADDS)
)
CASES = (SETS, GETS, PAIRS, PREFIXED_GETS, *_CROWDED)


def run(
    cases: Sequence[Case], rounds: int, seconds: float, on_progress: Callable[[str], None]
) -> BenchmarkResult:
    """Measure the cases, and return the times of every contender that could run."""
    ranks.prepare_torch()
    samples: dict[str, list[list[float]]] = {name: [] for name in CONTENDERS}
    floors: list[float] = []
    adds = CASES[-1]  # with 8 clients
    for number in range(rounds):
        for name in alternate(CONTENDERS, number):
            on_progress(f"round {number + 1} of {rounds}: {name}")
            samples[name].append(_measure(name, cases, seconds))
        if adds in cases:
            timeout, message = ranks.TIMEOUT + seconds, bytes(adds.message_bytes)
            if not (trip := ranks.launch(adds.ranks, timeout, floor.main, message, seconds)):
                raise CannotRunError(f"{FLOOR} did not finish")
            floors.append(trip)
    result = from_rounds(cases, samples, {})
    if floors:
        result.cases[-1].seconds[FLOOR] = floors
    return result


def _measure(contender: str, cases: Sequence[Case], seconds: float) -> list[float]:
    """Return the seconds for an operation in each case, and then the master's idle percentage."""
    from shmharness.bench.store import rank

    timeout = ranks.TIMEOUT + 2 * len(cases) * seconds
    size = max(case.ranks for case in cases)
    controls = [multiprocessing.Pipe() for _ in range(size - 1)]
    if figures := ranks.launch(size, timeout, rank.main, controls, contender, cases, seconds):
        return figures
    raise CannotRunError(f"{contender} did not finish")
