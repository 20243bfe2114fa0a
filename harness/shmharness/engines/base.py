"""What the runner needs of an engine."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from shmharness.cell import Cell
from shmharness.inside.job import Job
from shmharness.inside.requests import Reply, Request


class LaunchError(Exception):
    """The engine failed a cell, which says nothing about the transport."""


class Launch(Protocol):
    warnings: list[str]  # about settings that the engine dropped

    def ending(self) -> str | None:
        """How the main container ended, as in "exited with 1", or None while it runs."""

    def act(self, request: Request) -> Reply:
        """Do to a container what only the engine can."""


class Engine(Protocol):
    name: str
    note: str

    def why_not(self, cell: Cell) -> str | None:
        """Why this engine cannot run the cell, if it cannot."""

    def launch(self, job: Job, folder: Path) -> AbstractContextManager[Launch]:
        """Start the cell. On exit, put each container's log in `folder`, and remove the rest."""

    def commands(self, job: Job) -> list[str]:
        """Shell lines that do what `launch` does."""
