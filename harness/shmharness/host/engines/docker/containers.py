"""The running containers of one cell."""

import contextlib
import fnmatch
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import docker
from docker.models.containers import Container

from shmharness.host.engines.base import Exit, Launch, LaunchError, wait_for_watcher
from shmharness.host.engines.docker.python.base import PythonSource
from shmharness.host.engines.in_image import unpack
from shmharness.model.cell import KILLER, MAIN, PROBE, WATCHER, Cell
from shmharness.model.engine_requests import Reply, Request
from shmharness.model.job import DIRECTORY
from shmharness.util.log_file import copy_head_and_tail
from shmharness.util.polling import wait_until

_EXIT_SECONDS = 2
_LAST_BYTES_SECONDS = 10


class DockerLaunch(Launch):
    """Starts and controls the containers of one cell."""

    def __init__(
        self, cell: Cell, python: PythonSource, directory: Path, *, is_podman: bool
    ) -> None:
        super().__init__(directory)
        self._cell, self._python, self._is_podman = cell, python, is_podman
        self._output = contextlib.ExitStack()
        self._containers: dict[str, Container] = {}
        self._starter = ThreadPoolExecutor(1)
        self._shell: subprocess.Popen[bytes] | None = None

    def start(self, containers: dict[str, Container], *, streams_output: bool) -> None:
        """Start the containers in order. The killer starts in the background, with the command.

        With `streams_output`, the main container's output is copied to its log as it appears.
        """
        self._containers = containers
        for role, container in containers.items():
            if role == MAIN:
                # Attach only now: Podman refuses until the containers that this one joins are
                # running.
                if streams_output:
                    self._output.enter_context(
                        _capture_output(container, self._directory / f"{MAIN}.log")
                    )
                self._start_main(container, containers.get(KILLER))
                self.started = time.monotonic()
                self.memory.start(_state(container)["Pid"], str(container.id))
            elif role != KILLER:
                self._start(role)

    def _start_main(self, main: Container, killer: Container | None) -> None:
        if not killer:
            main.start()
        elif self._is_podman:
            # Podman starts the command as the killer's dependency, even if it has already run.
            self._ensure_killer()
            if _state(main)["Status"] not in ("running", "stopped", "exited"):
                main.start()
        else:
            # Docker queues this request while it starts the command, so the killer starts even if
            # the harness dies at that moment. If the request is too early, `_ensure_killer` repeats
            # it.
            self._starter.submit(killer.start)
            main.start()
            self._starter.submit(self._ensure_killer)

    def _start(self, role: str) -> None:
        container = self._containers[role]
        container.start()
        if role in (WATCHER, PROBE):
            wait_for_watcher(self._directory, role, lambda: _state(container)["Running"])
        self.is_watched |= role == WATCHER

    def _ensure_killer(self) -> None:
        try:
            self._containers[KILLER].start()
        except docker.errors.APIError as error:
            # That is harmless if the command exited before the killer could join it.
            if not wait_until(self.poll, _EXIT_SECONDS):
                self.warnings.append(f"the killer container did not start: {error.explanation}")

    def open_shell(self, command: list[str], address: str | None) -> None:
        """Run a shell in the main container. `address` is that of a private daemon, if any.

        The SDK cannot connect a terminal, so this uses the `docker` command, which exits by itself
        when the container is removed.
        """
        if not shutil.which("docker"):
            raise LaunchError("--shell needs the `docker` command on the PATH")
        host = ["--host", address] if address else []
        mode = "-it" if sys.stdin.isatty() else "-i"
        main = str(self._containers[MAIN].id)
        self._shell = subprocess.Popen(["docker", *host, "exec", mode, main, *command])

    def finish(self) -> None:
        """Stop the background threads. Call this before the containers are removed."""
        self.memory.stop()
        self._starter.shutdown()
        self._output.close()

    def poll(self) -> Exit | None:
        """Return the main container's exit, or the shell's, or None while it runs."""
        if self._shell:
            return None if (code := self._shell.poll()) is None else Exit(code)
        state = _state(self._containers[MAIN])
        oom_killed = state["OOMKilled"] or self.memory.saw_oom_kill
        return None if state["Running"] else Exit(state["ExitCode"], oom_killed)

    def execute(self, line: str, log: Path) -> int:
        """Run a shell line in the main container, as `docker exec` does."""
        main = self._containers[MAIN]
        api: Any = main.client and main.client.api
        try:
            process = api.exec_create(main.id, ["sh", "-c", line])
            copy_head_and_tail(api.exec_start(process, stream=True), log)
            wait_until(lambda: not api.exec_inspect(process)["Running"], math.inf)
            return int(api.exec_inspect(process)["ExitCode"])
        except docker.errors.APIError as error:  # the container has exited, or is paused
            log.write_text(str(error.explanation))
            return 1

    def terminate(self) -> None:
        """Send the stop signal of the cell or its image. The container's own is SIGKILL."""
        main = self._containers[MAIN]
        of_image = main.image and (main.image.attrs.get("Config") or {}).get("StopSignal")
        with contextlib.suppress(docker.errors.APIError):  # it has already exited
            main.kill(self._cell.conditions.docker.get("stop_signal") or of_image or "SIGTERM")

    def stop(self) -> None:
        """Kill the main container, and wait until it has exited."""
        stop(self._containers[MAIN])

    def serve_request(self) -> None:
        """Carry out the cell's pending request, if there is one, and send the reply."""
        main = self._containers[MAIN]
        if request := self._python.take_request(main, self._directory):
            reply = Reply(self._execute(request), request.taken_at)
            self._python.send_reply(main, self._directory, reply)

    def update_logs(self) -> None:
        """Fetch each container's log. Following it instead would end when a fault kills it."""
        for role, container in self._containers.items():
            copy_head_and_tail([container.logs()], self._directory / f"{role}.log")

    def _execute(self, request: Request) -> bool:
        container = self._containers[request.role]
        match request.action:
            case "kill":
                container.kill()
                done = container.wait()["StatusCode"] == 128 + signal.SIGKILL
            case "start":
                container.start()
                done = _state(container)["Running"]
            case "pause":
                try:
                    container.pause()
                except docker.errors.APIError:
                    if _state(container)["Running"]:
                        raise
                    return False
                try:
                    done = _state(container)["Paused"]
                    time.sleep(request.seconds)
                finally:
                    container.unpause()
        return bool(done)


def stop(container: Container) -> None:
    """Kill the container if it still runs, and wait until it has exited."""
    with contextlib.suppress(docker.errors.APIError):  # it has already exited
        container.kill()
    container.wait()


def copy_out(container: Container, source: str, directory: Path) -> None:
    """Copy a container's file, or all the files of the cell's directory, into `directory`."""

    def target_of(name: Path) -> Path | None:
        path = Path(source).parent / name
        is_wanted = str(path) == source or str(path.parent) == DIRECTORY
        return directory / path.name if is_wanted else None

    unpack(container.get_archive(source)[0], target_of)


def fetch_cores(main: Container, directory: Path, core_pattern: str) -> None:
    """Copy core files into `directory`, if they are elsewhere or this user cannot read them."""
    stop(main)
    paths = [str(change["Path"]) for change in main.diff() or ()]
    closed = (path for path in directory.iterdir() if not os.access(path, os.R_OK))
    for path in [*paths, *(f"{DIRECTORY}/{path.name}" for path in closed)]:
        if fnmatch.fnmatch(Path(path).name, re.sub("%.", "*", core_pattern) + "*"):
            with contextlib.suppress(docker.errors.NotFound):  # it was changed by being deleted
                copy_out(main, path, directory)


@contextlib.contextmanager
def _capture_output(container: Container, path: Path) -> Iterator[None]:
    """Copy the container's output to `path`, and kill the container when the block ends.

    Enter it before the container starts. It attaches to the container, because the engine's log
    driver works line by line and is slow.
    """
    path.touch()
    output = container.attach(stream=True)
    copier = threading.Thread(target=copy_head_and_tail, args=(output, path), daemon=True)
    copier.start()
    try:
        yield
    finally:
        with contextlib.suppress(docker.errors.APIError):  # it has exited, or never started
            container.kill()
        container.reload()
        if container.status != "created":
            copier.join(_LAST_BYTES_SECONDS)
        output.close()


def _state(container: Container) -> Any:
    container.reload()
    return container.attrs["State"]
