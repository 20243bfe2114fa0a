"""Runs cells on an image's own Python, with a volume as their shared directory.

Nothing is bind-mounted, so the engine may be on another machine.
"""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docker
from docker.models.containers import Container

from shmharness.host.engines import in_image
from shmharness.host.engines.base import LaunchError
from shmharness.host.engines.docker.containers import copy_out, stop
from shmharness.host.engines.docker.reproduce import (
    DIRECTORY_PLACEHOLDER,
    run_command_with_directory,
)
from shmharness.model import capabilities
from shmharness.model.cell import Cell
from shmharness.model.engine_requests import Reply, Request
from shmharness.model.job import DIRECTORY
from shmharness.util.errors import CannotRunError

_HELPER_SECONDS = 60


class ImagePython:
    """Implements `PythonSource`. Raises CannotRunError unless the image has this release."""

    user: str | None = None
    directory_description = "the volume $CELL"

    def __init__(self, client: docker.DockerClient, labels: dict[str, str], image: str) -> None:
        self._client, self._labels = client, labels
        self.image: str | None = image
        try:
            self.notes = [f"image {image}", client.images.get(image).short_id]
        except docker.errors.ImageNotFound:
            raise CannotRunError(
                f"this engine has no image {image!r}; pull it, or build it: {in_image.HOW_TO_BUILD}"
            ) from None
        self.options: dict[str, Any] = {"image": image, "entrypoint": [in_image.PYTHON]}
        self.capabilities = self._detect_capabilities()
        self.image_commands: list[str] = []
        self.directory_commands = [
            "CELL=$(docker volume create)",
            run_command_with_directory(self._chmod_options(DIRECTORY_PLACEHOLDER), "--rm"),
        ]

    def _helper_options(self, code: str, **more: Any) -> dict[str, Any]:
        return self.options | {"command": ["-c", code], "network_mode": "none", **more}

    def _chmod_options(self, volume: str) -> dict[str, Any]:
        """Return the options of a helper that makes a new volume writable for every user."""
        code = f'import os; os.chmod("{DIRECTORY}", 0o777)'
        return self._helper_options(code, user="0", volumes=[f"{volume}:{DIRECTORY}"])

    def _run_helper(self, options: dict[str, Any]) -> tuple[list[str], str | None]:
        """Run a short-lived container. Return its output lines, and its error if it failed."""
        container = self._client.containers.create(**options, labels=self._labels)
        try:
            try:
                container.start()
            except docker.errors.APIError as error:
                return [], str(error.explanation)
            code = container.wait(timeout=_HELPER_SECONDS)["StatusCode"]
            printed = container.logs(stderr=False).decode(errors="replace").splitlines()
            if not code:
                return printed, None
            errors = container.logs(stdout=False).decode(errors="replace").strip()
            return printed, errors.rpartition("\n")[2] or f"{in_image.PYTHON} exited with {code}"
        finally:
            container.remove(force=True, v=True)

    def _detect_capabilities(self) -> capabilities.Capabilities:
        options = self._helper_options(in_image.DETECT_CAPABILITIES, ipc_mode="host")
        return in_image.read_capabilities(str(self.image), *self._run_helper(options))

    def why_unsupported(self, cell: Cell) -> str | None:
        """Reject a user's command, whose watcher needs this machine's Python."""
        if cell.runs_command:
            return "a command is watched by this machine's Python, so it cannot go with --image"
        return None

    @contextlib.contextmanager
    def share(self, directory: Path) -> Iterator[str]:
        """Yield a new volume, and remove it on exit."""
        volume = self._client.volumes.create(labels=self._labels)
        try:
            if failure := self._run_helper(self._chmod_options(volume.name))[1]:
                raise LaunchError(f"the cell's volume could not be opened: {failure}")
            yield volume.name
        finally:
            volume.remove()

    def take_request(self, main: Container, directory: Path) -> Request | None:
        """Fetch the pending request from the volume, through the main container."""
        return in_image.take_request(functools.partial(_execute, main))

    def send_reply(self, main: Container, directory: Path, reply: Reply) -> None:
        """Write the reply into the volume, through the main container."""
        in_image.send_reply(functools.partial(_execute, main), reply)

    def collect(self, main: Container, directory: Path) -> None:
        """Stop the main container, and copy the volume's top-level files into `directory`."""
        stop(main)  # a file that grows meanwhile would break the archive
        copy_out(main, DIRECTORY, directory)


def _execute(main: Container, command: list[str]) -> bytes:
    with contextlib.suppress(docker.errors.APIError):
        code, printed = main.exec_run(command, stderr=False)
        if code == 0 and isinstance(printed, bytes):
            return printed
    return b""
