"""What a cell's containers are told, on their command line."""

import dataclasses
import json
from dataclasses import dataclass

from shmharness.cell import Cell, Conditions


@dataclass(frozen=True)
class Job:
    cell: Cell
    seed: int
    host_ipc_namespace: str
    host_shm_device: int | None

    def arguments(self, role: str, folder: str) -> list[str]:
        """For the Python interpreter."""
        return ["-u", "-m", "shmharness.inside", role, folder, self.to_json()]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Job":
        fields = json.loads(text)
        cell = fields.pop("cell")
        cell["conditions"] = Conditions(**cell["conditions"])
        return cls(Cell(**cell), **fields)
