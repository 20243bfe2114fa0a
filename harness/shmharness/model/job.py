"""The instructions that the host passes to a cell's containers, on their command line."""

import dataclasses
import json
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass

from shmharness.model.cell import MAIN, Cell, Conditions

DIRECTORY = "/cell"  # where a container mounts the directory that it shares with the host
OUT = "out"  # in that directory: what a user's command leaves here is kept with its logs
RUN_SCRIPT = "run.sh"  # in that directory, with `shell`: it runs the cell's test
ANY_NODE = "any node"  # the host's ipc namespace, if the cell is a pod that a cluster places


@dataclass(frozen=True)
class Job:
    """One run of a cell.

    The host's ipc namespace and /dev/shm device let a container tell its own /dev/shm from the
    host's, which it must never fill or wipe.
    """

    cell: Cell
    seed: int
    host_ipc_namespace: str
    host_shm_device: int | None
    keep_cores: bool = False  # whether a process that crashes leaves a core file in the directory
    shell: bool = False  # whether the main container runs a shell instead, on the host's terminal

    def arguments(self, role: str, directory: str) -> list[str]:
        """Return the Python interpreter's arguments for the container with that role."""
        module = (
            "shmharness.container.monitor" if self.cell.runs_command else "shmharness.container"
        )
        if self.shell and role == MAIN:
            module = "shmharness.container.shell"
        return ["-uP", "-m", module, role, directory, self.to_json()]

    def exit_if_abandoned(self, grace: int = 30, before: Callable[[], None] | None = None) -> None:
        """Make this process exit `grace` seconds after the cell's timeout.

        That stops the container even if the host has died. `before` is called just before the exit.
        """

        def end(*_: object) -> None:  # process 1 ignores an alarm that has no handler
            if before:
                before()
            os._exit(128 + signal.SIGKILL)

        signal.signal(signal.SIGALRM, end)
        signal.alarm(min(int(self.cell.timeout) + grace, 2**31 - 1))

    def to_json(self) -> str:
        """Serialise the job without its variables' values, since a command line is public."""
        job = dataclasses.replace(self, cell=self.cell.without_values())
        return json.dumps(dataclasses.asdict(job), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Job":
        """Parse the result of `to_json`."""
        fields = json.loads(text)
        cell = fields.pop("cell")
        cell["conditions"] = Conditions(**cell["conditions"])
        return cls(Cell(**cell), **fields)
