"""`MessageQueue` beside vLLM's, and beside Gloo's `broadcast_object_list`."""

import importlib.util
from collections.abc import Callable, Sequence

from shmharness.bench import ranks, timing
from shmharness.bench.cases import GLOO, OURS, Case
from shmharness.bench.measured import Figures, Measured, in_turn
from shmharness.errors import CannotRunError
from shmtransport import MessageQueue

VLLM = "vLLM"
_IDLE_TARGET_PERCENT = 1.0
_MEASURES = ("send", "receive", "paced send", "paced receive", "streaming")
_TARGETS = {
    1: {"send": 8, "paced receive": 4, "streaming": 8},
    3: {},
    7: {"send": 3, "paced receive": 3, "streaming": 3},
}

CASES = tuple(
    Case(
        f"{readers} reader{'s' * (readers > 1)}, {measure}",
        "lap",
        message_bytes=0,
        batch=100,
        targets={VLLM: targets[measure]} if measure in targets else {},
        ranks=1 + readers,
        contenders=(OURS, VLLM, GLOO),
    )
    for readers, targets in _TARGETS.items()
    for measure in _MEASURES
)


def run(
    cases: Sequence[Case], rounds: int, seconds: float, on_progress: Callable[[str], None]
) -> Figures:
    ranks.need_torch()
    from shmharness.bench.broadcast import rank

    missing = {}
    if not all(map(importlib.util.find_spec, ("vllm", "zmq"))):
        missing[VLLM] = "pip install --no-deps vllm, and pip install pyzmq"
    contenders = [name for name in (OURS, VLLM, GLOO) if name not in missing]
    results = [Measured(case, {name: [] for name in contenders}) for case in cases]
    for number in range(rounds):
        for size in sorted({case.ranks for case in cases}):
            for name in in_turn(contenders, number):
                on_progress(f"round {number + 1} of {rounds}: {size} ranks, {name}")
                timeout = ranks.TIMEOUT + seconds
                figures = ranks.launch(size, timeout, rank.main, name, seconds)
                if not figures:
                    raise CannotRunError(f"{name} did not finish with {size} ranks")
                for result in results:
                    if result.case.ranks == size:
                        result.seconds[name].append(figures[result.case.name.partition(", ")[2]])
    idle = {OURS: _idle_percent(timing.idle_span(seconds))}
    return Figures(results, idle, _IDLE_TARGET_PERCENT, missing)


def _idle_percent(seconds: float) -> float:
    with (
        MessageQueue(1, 1) as writer,
        MessageQueue.create_from_handle(writer.export_handle(), 0) as reader,
    ):
        reader.wait_until_ready()
        return timing.idle_percent(reader.dequeue, seconds)
