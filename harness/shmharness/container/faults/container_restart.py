"""The fault `container-restart`. In a pod, /dev/shm outlives a container, and so do its files."""

import os
from functools import partial

from shmharness.container.control import under_test
from shmharness.container.control.dev_shm import BALLAST
from shmharness.container.control.round import Round
from shmharness.container.faults import container_kill, memory
from shmharness.container.faults.base import OWN_SHM, Fault, Requirement
from shmharness.container.scenarios.during_stream import do_nothing, run_round
from shmharness.model.observe import SHM, observe
from shmharness.util.sizes import amount

_POD = Requirement(
    'share = "pod", and a writable /dev/shm of its own',
    lambda cell: cell.conditions.share == "pod" and OWN_SHM.is_met(cell),
)


def _write_file() -> None:
    """Take half of what this container could put in /dev/shm."""
    facts = observe()
    free = facts.shm_free or 0
    with (SHM / BALLAST).open("ab") as file:
        os.posix_fallocate(file.fileno(), 0, max(min(free, facts.memory_limit or free) // 2, 1))


def _leave_file(round_: Round) -> None:
    round_.context.connecting.call(_write_file)


def _note_leftover(round_: Round) -> None:
    size = round_.context.connecting.call(os.path.getsize, SHM / BALLAST)
    round_.record_fault(f"the restarted container found its {amount(size)} file", fired=size > 0)


def _run_after_restart(round_: Round) -> None:
    """Under a limit, ask for too much: the file counts against it, but not in the new cgroup."""
    if round_.context.cell.conditions.memory and under_test.is_ours():
        _note_leftover(round_)
        memory.run_memory(round_)
    else:
        run_round(_note_leftover, do_nothing, round_)


FAULTS = [
    Fault(
        "container-restart",
        plan=lambda: [partial(run_round, container_kill.kill, _leave_file), _run_after_restart],
        requires=_POD,
        uses_engine=True,
    )
]
