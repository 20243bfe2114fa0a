"""Compares latency and CPU use when messages are milliseconds apart. `rank` measures it."""

import importlib.util
import multiprocessing
from collections.abc import Callable, Sequence

from shmharness.bench import ranks, timing
from shmharness.bench.broadcast import INSTALL_VLLM, VLLM
from shmharness.bench.results import OURS, BenchmarkResult, Case, CaseResult
from shmharness.util.errors import CannotRunError

PIPE, SLEEPING = "multiprocessing", "ours, busy_poll=0"
QUEUE = "queue, 3 to 8 ms apart"
# The least and the most seconds between two messages.
GAPS = {
    "pipe, 1 ms apart": (0.001, 0.001),
    "pipe, 10 ms apart": (0.01, 0.01),
    QUEUE: (0.003, 0.008),
}
MEASURES = ("latency", "reader's CPU", "writer's CPU")

CASES = tuple(
    Case(
        f"{traffic}: {measure}",
        "latency" if measure == "latency" else "load",
        message_bytes=1024,
        batch=1,
        contenders=(OURS, SLEEPING, VLLM) if traffic == QUEUE else (OURS, PIPE),
    )
    for traffic in GAPS
    for measure in MEASURES
)


def run(
    cases: Sequence[Case], rounds: int, seconds: float, on_progress: Callable[[str], None]
) -> BenchmarkResult:
    """Measure the cases. Those of one kind of traffic come from the same messages."""
    from shmharness.bench.sparse import rank

    has_vllm = all(map(importlib.util.find_spec, ("vllm", "zmq", "torch")))
    missing = {} if has_vllm else {VLLM: INSTALL_VLLM}
    results = [CaseResult(it, {n: [] for n in it.contenders if n not in missing}) for it in cases]
    for number in range(rounds):
        for traffic in GAPS:
            alike = [each for each in results if each.case.name.startswith(traffic)]
            for name in timing.alternate(list(alike[0].seconds) if alike else [], number):
                on_progress(f"round {number + 1} of {rounds}: {traffic}, {name}")
                job = (multiprocessing.Pipe(), name, traffic, alike[0].case.message_bytes, seconds)
                if not (figures := ranks.launch(2, ranks.TIMEOUT + seconds, rank.main, *job)):
                    raise CannotRunError(f"{name} did not finish: {traffic}")
                for each in alike:
                    each.seconds[name].append(figures[each.case.name.partition(": ")[2]])
    return BenchmarkResult(results, {}, missing)
