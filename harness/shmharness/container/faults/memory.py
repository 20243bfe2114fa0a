"""The fault `memory`, which opens more pipes than the memory limit has space for."""

import time

from shmharness.container.control.round import Round
from shmharness.container.faults.base import Fault, Requirement
from shmharness.container.scenarios import overload
from shmharness.model import observe

_DEFAULT_SEGMENT = 2 << 20
_MAX_PIPES = 1000
_LIMIT_FLAGS = ("--memory", "--shm-size")  # a reason for a smaller ring or a fallback names one
_LIMIT = Requirement("a limit: set memory", lambda cell: cell.conditions.memory_limit)
_WHY = "it counts on the size of shmtransport's rings"


def run_memory(round_: Round) -> None:
    """Run a round with so many pipes that default rings would exceed the memory limit."""
    options, at = round_.context.options(), time.monotonic()
    limit = round_.context.listening.call(observe.observe).memory_limit or 0
    total_limit = len(round_.context.agents) * limit  # either end may provide the memory
    count = min(max(total_limit * 3 // 2 // _DEFAULT_SEGMENT, 2), _MAX_PIPES)
    overload.run_round(
        round_, options, lambda address: overload.start_clients(round_, address, options, count)
    )

    selections = [event["selection"] for event in round_.history.find("connected")]
    was_limited = any(cause in str(selections) for cause in _LIMIT_FLAGS)
    has_rings = round_.context.cell.expect.startswith("shm")
    fired = 0 < total_limit < count * _DEFAULT_SEGMENT and (was_limited or not has_rings)
    detail = f"{count} pipes of the default size under a limit of {limit >> 20} MiB"
    round_.record_fault(detail, fired=fired, at=at, causes=_LIMIT_FLAGS)


FAULTS = [Fault("memory", plan=lambda: [run_memory], requires=_LIMIT, only_ours=_WHY)]
