"""The monitor's process: `python -m shmharness.container.monitor ROLE DIRECTORY JOB`."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from shmharness.container.control import dev_shm
from shmharness.container.monitor import processes
from shmharness.container.monitor.faults import Injector
from shmharness.container.monitor.sampler import INTERVAL, Sampler, follow_kinds
from shmharness.diagnose.doctor import procfs
from shmharness.model import monitor_files, pod_logs
from shmharness.model.cell import HELPER, KILLER, MAIN, PROBE, WATCHER, Cell
from shmharness.model.job import Job
from shmharness.model.observe import SHM, observe

_SAMPLES_PER_POLL = 20
_PROGRESS_SECONDS = 0.5
_QUIET_BYTES = 128 << 10  # kubelet rotates at 10 MiB, and counts 40 more bytes for a line
_QUIET_POLL_SECONDS = 0.02
_CANNOT_START = 127  # a shell's exit status for a missing command
_GRACE_SECONDS = 3  # lets the host, if it is alive, end the command first


class Monitor:
    """Samples /dev/shm and injects the cell's fault, as far as its role calls for either."""

    def __init__(self, role: str, directory: Path, job: Job) -> None:
        self._directory, self._job = directory, job
        if role != KILLER and job.cell.conditions.shm == "full":
            dev_shm.fill(job.host_shm_device)
        self._sampler = Sampler() if role != KILLER and SHM.is_dir() else None
        bystander = WATCHER if job.cell.signals_processes else KILLER
        self._injects = bool(job.cell.fault) and role != bystander
        self._sees_processes = role != WATCHER
        self._next_progress = 0.0

    def run_until_stopped(self, command: subprocess.Popen[bytes] | None) -> None:
        """Run until the host says to stop, or until `command`, if there is one, has exited."""
        directory = self._directory
        if self._sees_processes:
            threading.Thread(target=follow_kinds, args=[directory], daemon=True).start()
        while not (directory / monitor_files.STOP).exists() and not (
            command and _has_exited(command)
        ):
            if self._injects and (directory / monitor_files.INJECT).exists():
                self._injects = False
                Injector(self._job, directory, self._pid(command), self._sampler).inject()
            if (directory / monitor_files.TERMINATE).exists():
                (directory / monitor_files.TERMINATE).unlink()
                processes.send(processes.of_command(self._pid(command))[:1], signal.SIGTERM)
            self._sample_batch()

    def _pid(self, command: subprocess.Popen[bytes] | None) -> int:
        return command.pid if command else 1

    def _sample_batch(self) -> None:
        if not self._sampler:
            time.sleep(_SAMPLES_PER_POLL * INTERVAL)
            return
        for _ in range(_SAMPLES_PER_POLL):
            self._sampler.sample()
            time.sleep(INTERVAL)
        if time.monotonic() > self._next_progress:
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS
            monitor_files.post(self._directory, monitor_files.PROGRESS, self._sampler.use)

    def report(self) -> None:
        """Post the use of /dev/shm for the host, if this monitor sampled it."""
        if self._sampler:
            use = self._sampler.finish()
            monitor_files.post(self._directory, monitor_files.USAGE, use)


class PodMonitor(Monitor):
    """A pod's helper. The command is in another container, which shares its process namespace."""

    def __init__(self, role: str, directory: Path, job: Job) -> None:
        super().__init__(role, directory, job)
        # The probe has the command's limits, but ran before /dev/shm was filled.
        facts = json.loads((directory / monitor_files.FACTS).read_text())
        monitor_files.post(directory, monitor_files.FACTS, facts | {"shm_free": observe().shm_free})
        pod_logs.keep(MAIN)
        if pod_logs.WRAPPER.exists():  # the command's image does not have it
            shutil.copy(pod_logs.WRAPPER, pod_logs.LOGS)
        threading.Thread(target=self._report_end_of_quiet, daemon=True).start()

    def _report_end_of_quiet(self) -> None:
        """Post until when the other processes wrote so little that kubelet rotated no log."""
        own, quiet_until = str(os.getpid()), time.time()
        while True:
            counts = (procfs.read(path / "io") for path in procfs.processes() if path.name != own)
            if sum(map(int, re.findall(r"wchar: (\d+)", "".join(counts)))) > _QUIET_BYTES:
                return monitor_files.post(self._directory, monitor_files.QUIET, quiet_until)
            quiet_until = time.time()
            time.sleep(_QUIET_POLL_SECONDS)

    def _pid(self, command: subprocess.Popen[bytes] | None) -> int:
        return processes.command_in_pod()

    def report(self) -> None:
        """Kill the command, post the use of /dev/shm, and stay for the host to fetch the files."""
        processes.send(processes.of_command(self._pid(None)), signal.SIGKILL)
        super().report()
        signal.pause()


def _has_exited(command: subprocess.Popen[bytes]) -> bool:
    """Return whether the command has exited. As process 1, also reap its orphans."""
    while command.poll() is None:
        orphan = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if not orphan:
            return False
        if orphan.si_pid != command.pid:
            os.waitpid(orphan.si_pid, 0)
    return True


def _run_command(cell: Cell, monitor: Monitor) -> int:
    """Run the command under the monitor, and return its exit status as a shell would."""
    variables = json.loads(os.environ.pop(monitor_files.VARIABLES))
    try:
        command = subprocess.Popen(cell.command_line, env=os.environ | variables, umask=0o022)
    except OSError as error:
        print(f"cannot start {cell.command_line[0]}: {error.strerror}")
        return _CANNOT_START
    monitor.run_until_stopped(command)
    if os.getpid() == 1:  # as in Docker, all other processes die with the command
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
    code = command.wait()
    with contextlib.suppress(ChildProcessError):  # they detach their System V segments as they exit
        while os.getpid() == 1:
            os.wait()
    return code if code >= 0 else 128 - code


def main(role: str, directory_name: str, job_json: str) -> int:
    """Do the work of one role. Return the command's exit status for `main`, and otherwise 0."""
    job, directory = Job.from_json(job_json), Path(directory_name)
    os.umask(0)  # the host may run as another user, and has to remove these files
    if role in (MAIN, KILLER):
        before = processes.kill_process_1_on_exit if role == KILLER else None
        job.exit_if_abandoned(_GRACE_SECONDS, before)
    else:
        job.exit_if_abandoned()
    kind = PodMonitor if role == HELPER else Monitor
    monitor = None if role == PROBE else kind(role, directory, job)
    if role in (MAIN, WATCHER, PROBE):
        facts = observe(job.cell.conditions.docker.get("sysctls", ()))
        monitor_files.post(directory, monitor_files.FACTS, facts)
    (directory / f"{role}-{monitor_files.READY}").touch()
    if not monitor:
        return 0
    code = 0
    if role == MAIN:
        code = _run_command(job.cell, monitor)
    else:
        monitor.run_until_stopped(None)
    monitor.report()
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
