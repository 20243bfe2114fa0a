"""Controls the cell in a running pod, through commands in its helper container."""

import contextlib
import math
import signal
import tarfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path

from shmharness.diagnose.cluster import Cluster, ClusterError, CommandError
from shmharness.host.engines import in_image
from shmharness.host.engines.base import Exit, Launch, LaunchError, UnmetConditionsError
from shmharness.host.engines.in_image import PYTHON
from shmharness.host.engines.kubernetes.manifest import Manifests
from shmharness.host.engines.kubernetes.pod import Pod, parse_time
from shmharness.model import cell_files, monitor_files
from shmharness.model.cell import HELPER, MAIN, Cell
from shmharness.model.engine_requests import Reply, Request
from shmharness.util.log_file import copy_head_and_tail
from shmharness.util.polling import wait_until

_POLL_SECONDS, _PROGRESS_SECONDS, _LOG_SECONDS, _MAX_LAG_SECONDS = 1, 5, 120, 5
_UNFINISHED = "output may be missing from the log: it had not been read to its end"
_FROM_KUBELET = (
    "output may be missing from the log, since kubelet kept it; to get all of it, pass "
    "--docker entrypoint=PROGRAM, and the image of docker/Dockerfile as --watcher-image"
)


class PodLaunch(Launch):
    """One cell's pod. Without a helper, it sees only a command's output and exit."""

    def __init__(
        self, cluster: Cluster, pod: Pod, cell: Cell, directory: Path, manifests: Manifests
    ) -> None:
        node = pod.object["spec"]["nodeName"]
        super().__init__(directory, is_watched=bool(manifests.image), node=node)
        self._cluster, self._pod, self._cell = cluster, pod, cell
        self._is_redirected = manifests.redirects(cell)
        (state,) = pod.state(MAIN).values()
        if state.get("reason") in ("StartError", "ContainerCannotRun"):
            why = state.get("message", "").rpartition("process: ")[2]
            raise UnmetConditionsError(f"cannot start the command: {why}")
        lag = time.time() - parse_time(state["startedAt"])
        self.started -= min(max(lag, 0), _MAX_LAG_SECONDS)  # clocks may differ
        self._fetched_at = time.monotonic()
        self._log_ends = {role: Future[None]() for role in cell.conditions.containers}
        for role in self._log_ends:
            (directory / f"{role}.log").touch()
            threading.Thread(target=self._save_log, args=[role], daemon=True).start()
        if cell.runs_command and self.is_watched:
            self._fetch(cell_files.NOTES)

    def _save_log(self, role: str) -> None:
        path = self._directory / f"{role}.log"
        try:
            if self._is_redirected:
                self._pod.copy_helpers_log(role, path)
            else:
                copy_head_and_tail(self._pod.follow_log(role), path)
            self._log_ends[role].set_result(None)
        except (ClusterError, LaunchError, OSError) as error:
            self._log_ends[role].set_exception(error)

    def poll(self) -> Exit | None:
        """Return the main container's exit, or None while it runs."""
        if not (end := self._pod.state(MAIN, _POLL_SECONDS).get("terminated")):
            return None
        if end.get("reason") == "ContainerStatusUnknown":
            raise LaunchError(f"the node lost the container: {end.get('message')}")
        return Exit(end["exitCode"], end.get("reason") == "OOMKilled")

    def execute(self, line: str, log: Path) -> int:
        """Run a shell line in the main container, as `kubectl exec` does."""
        command = ["sh", "-c", f"exec 2>&1\n{line}"]
        output = self._cluster.execute(self._pod.name, MAIN, command, self._cell.timeout)
        try:
            copy_head_and_tail(output, log)
        except CommandError as error:
            if error.code is None:  # it has no shell, or has exited
                log.write_text(str(error))
            return error.code or (127 if "not found" in str(error) else 1)
        return 0

    def post_note(self, name: str) -> None:
        """Create the note in the pod, and fetch the monitor's own."""
        if self.is_watched:
            self._fetch(cell_files.NOTES, name)

    def serve_request(self) -> None:
        """Kill the peer if the cell asks for that. For a command, fetch its progress."""
        if not self._cell.runs_command:
            if request := in_image.take_request(self._relay):
                in_image.send_reply(self._relay, Reply(self._carry_out(request), request.taken_at))
        elif self.is_watched and time.monotonic() > self._fetched_at + _PROGRESS_SECONDS:
            self._fetch(cell_files.NOTES)

    def _relay(self, command: list[str], role: str = HELPER) -> bytes:
        with contextlib.suppress(CommandError):
            return self._cluster.retry(
                lambda: b"".join(self._cluster.execute(self._pod.name, role, command))
            )
        return b""

    def _carry_out(self, request: Request) -> bool:
        def has_ended() -> bool:
            now = self._pod.status(request.role)
            return now["restartCount"] > before or "running" not in now["state"]

        if request.action == "start":  # kubelet restarts a sidecar by itself
            return True
        # Process 1 ignores SIGKILL from inside. It exits on the alarm of `exit_if_abandoned`, and
        # the kernel then kills the container's other processes.
        wait_until(lambda: "running" in self._pod.state(request.role))
        before = self._pod.status(request.role)["restartCount"]
        self._relay([PYTHON, "-Sc", f"import os; os.kill(1, {signal.SIGALRM:d})"], request.role)
        return wait_until(has_ended)

    def finish(self) -> None:
        """Fetch the cell's files and the rest of its logs. Set `log_gap` unless those are whole."""
        if self.is_watched:
            self._fetch(cell_files.EVERYTHING)
        # The helper kills a command before it reports.
        is_over = (self._directory / monitor_files.USAGE).exists() or self.poll()
        ends = self._log_ends.values() if self._is_redirected else [self._log_ends[MAIN]]
        ended, unfinished = wait(ends, _LOG_SECONDS if is_over else 0)
        for each in ended:
            each.result()
        if unfinished:
            self.log_gap = _UNFINISHED
        elif not (self._is_redirected or self._pod.has_whole_log(self._quiet_until())):
            self.log_gap = _FROM_KUBELET

    def _quiet_until(self) -> float:
        if (note := self._directory / monitor_files.QUIET).exists():
            return float(note.read_text())
        return math.inf if self.is_watched and self._cell.runs_command else 0  # or nobody counted

    def _fetch(self, pattern: str, *note: str) -> None:
        def output() -> Iterator[bytes]:
            if "terminated" in self._pod.state(HELPER, math.inf):
                raise LaunchError(f"the cell's files are lost: {self._pod.failure()}")
            command = [PYTHON, "-m", cell_files.__name__, pattern, *note]
            return self._cluster.execute(self._pod.name, HELPER, command)

        def attempt() -> None:
            try:
                in_image.unpack(output(), self._directory.joinpath)
            except (EOFError, tarfile.TarError) as error:
                raise ClusterError(f"the cell's files arrived incomplete: {error}") from None
            except ClusterError:
                self._pod.state(HELPER, 0)  # the pod's end, if that is the cause, says more
                raise

        self._cluster.retry(attempt)
        self._fetched_at = time.monotonic()
