"""The record that describes a fault, and what several faults share."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from shmharness.adapter import Feature
from shmharness.container.control.round import Round
from shmharness.container.scenarios.during_stream import Step
from shmharness.model.cell import Cell


class Requirement(NamedTuple):
    """A condition on a cell. The description completes "the fault NAME needs ..."."""

    description: str
    is_met: Callable[[Cell], object]


@dataclass(frozen=True)
class Fault:
    """A fault that a matrix can name.

    Attributes:
        rounds: The default for a cell's `rounds`.
        inject: Called while messages flow, in any workload.
        prepare: Called before that, once the workers have connected.
        plan: Instead of those two, returns whole rounds. Such a fault is only for pipes.
        requires: What the cell has to provide.
        features: What an adapter has to promise.
        only_ours: Why the fault cannot be used on other transports, if it cannot.
        program: One of `model.capabilities.PROGRAMS` that it runs.
        uses_engine: Whether it has the engine kill or pause a container.
        on_commands: Whether it can also be injected into a user's command.
    """

    name: str
    _: KW_ONLY
    rounds: int = 1
    inject: Step | None = None
    prepare: Step | None = None
    plan: Callable[[], Iterable[Step]] | None = None
    requires: Requirement | None = None
    features: Collection[Feature] = ()
    only_ours: str = ""
    program: str | None = None
    uses_engine: bool = False
    on_commands: bool = False


OWN_SHM = Requirement(
    "a writable /dev/shm of the cell's own; the host's is never touched",
    lambda cell: cell.conditions.real_shm_size and cell.conditions.shm == "normal",
)


def alternating_end(round_: Round) -> str:
    """Return "sender" in even rounds, and "receiver" in odd ones."""
    return ("sender", "receiver")[round_.number % 2]
