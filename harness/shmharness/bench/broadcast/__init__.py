"""Compares `MessageQueue` with vLLM's queue, and with Gloo's `broadcast_object_list`.

`messages` makes what is sent, and `rank` measures it.
"""

import importlib.util
from collections.abc import Callable, Sequence

from shmharness.bench import ranks, timing
from shmharness.bench.broadcast.messages import SMALL_LIST, STEPS
from shmharness.bench.results import GLOO, OURS, BenchmarkResult, Case, CaseResult
from shmharness.util.errors import CannotRunError
from shmtransport import MessageQueue

VLLM = "vLLM"
INSTALL_VLLM = "pip install --no-deps vllm, and pip install pyzmq"
_MEASURES = ("send", "receive", "streaming")

CASES = tuple(
    Case(
        f"{message}, {readers} reader{'s' * (readers > 1)}, {measure}",
        "latency",
        message_bytes=0,
        batch=100,
        ranks=1 + readers,
        contenders=(OURS, VLLM, GLOO),
    )
    for message in (SMALL_LIST, *STEPS)
    for readers in (1, 3, 7)
    for measure in _MEASURES
)


def run(
    cases: Sequence[Case], rounds: int, seconds: float, on_progress: Callable[[str], None]
) -> BenchmarkResult:
    """Measure the cases, and return the times of every contender that could run."""
    ranks.prepare_torch()
    from shmharness.bench.broadcast import rank

    missing = {}
    if not all(map(importlib.util.find_spec, ("vllm", "zmq"))):
        missing[VLLM] = INSTALL_VLLM
        missing |= dict.fromkeys(STEPS.keys() & map(_message_of, cases), "the message is vLLM's")
    cases = [case for case in cases if _message_of(case) not in missing]
    contenders = [name for name in (OURS, VLLM, GLOO) if name not in missing]
    results = [CaseResult(case, {name: [] for name in contenders}) for case in cases]
    for number in range(rounds):
        for size in sorted({case.ranks for case in cases}):
            for name in timing.alternate(contenders, number):
                on_progress(f"round {number + 1} of {rounds}: {size} ranks, {name}")
                of_size = [result for result in results if result.case.ranks == size]
                messages = list(dict.fromkeys(_message_of(each.case) for each in of_size))
                timeout = ranks.TIMEOUT + seconds * len(messages)
                figures = ranks.launch(size, timeout, rank.main, name, messages, seconds)
                if not figures:
                    raise CannotRunError(f"{name} did not finish with {size} ranks")
                for result in of_size:
                    message, _, measure = result.case.name.split(", ")
                    result.seconds[name].append(figures[message][measure])
    idle = {OURS: _idle_percent(timing.idle_seconds(seconds))}
    return BenchmarkResult(results, idle, missing)


def _message_of(case: Case) -> str:
    return case.name.partition(", ")[0]


def _idle_percent(seconds: float) -> float:
    with (
        MessageQueue(1, 1) as writer,
        MessageQueue.create_from_handle(writer.export_handle(), 0) as reader,
    ):
        reader.wait_until_ready()
        return timing.idle_percent(reader.dequeue, seconds)
