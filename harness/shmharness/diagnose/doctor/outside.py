"""Doctor for containers, from outside. It asks the engine and reads /proc, and runs nothing."""

import contextlib
import dataclasses
import datetime
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import docker

from shmharness.diagnose import logs
from shmharness.diagnose.doctor import inspection, probe, procfs
from shmharness.diagnose.doctor.checkup import Checkup, checkup_of
from shmharness.diagnose.doctor.endings import beyond_present_size, combine, explain_ending
from shmharness.diagnose.doctor.facts import Facts
from shmharness.diagnose.doctor.inspection import Description
from shmharness.diagnose.doctor.rules import judge
from shmharness.diagnose.findings import Finding
from shmharness.errors import CannotRunError

_LOG_LINES, _SHORT_LOG_BYTES = 2000, 200_000
_START_SECONDS = 0.5  # a process can write before the engine notes that it has started
_ENGINE_SECONDS = 10


class Patient(NamedTuple):
    description: Description
    donor: Description | None
    facts: Facts
    findings: list[Finding]

    @property
    def name(self) -> str:
        return inspection.name_of(self.description)

    @property
    def transports_variable(self) -> str:
        return inspection.variable(self.description, "SHMTRANSPORT_TRANSPORTS")

    def checkup(self) -> Checkup:
        state = self.description["State"]
        status = (
            f"exited with {state['ExitCode']}" if state["Status"] == "exited" else state["Status"]
        )
        found = checkup_of(self.facts, self.findings, self.transports_variable)
        return Checkup(
            found.findings,
            f"{'container':18}{self.name}, {status}\n{found.summary}",
            {"container": self.name, "status": status, **found.details},
        )


@contextlib.contextmanager
def open_engine() -> Iterator[docker.DockerClient]:
    try:
        with contextlib.closing(docker.from_env(timeout=_ENGINE_SECONDS)) as client:
            yield client
    except (docker.errors.DockerException, OSError) as error:
        why = getattr(error, "explanation", None)
        raise CannotRunError(why or _why_no_engine(error)) from None


def _why_no_engine(error: BaseException) -> str:
    while error.__context__:  # the SDK wraps the socket's own error three times
        error = error.__context__
    fix = "Start it, or set DOCKER_HOST"
    if isinstance(error, PermissionError):
        fix = "Run this as root, or as a member of the docker group"
    return f"no Docker engine answers ({getattr(error, 'strerror', None) or error}). {fix}."


def examine(client: docker.DockerClient, name: str, need: int | None) -> Patient:
    description, donor = client.api.inspect_container(name), None
    if donor_id := inspection.joined(description, "Ipc"):
        with contextlib.suppress(docker.errors.NotFound):
            donor = client.api.inspect_container(donor_id)
    facts, state = inspection.facts_of(description, donor), description["State"]
    if state["Running"]:
        _look_through_proc(description, facts)
    else:
        facts.unchecked.append("what /dev/shm held: it is gone with the container's processes")
    settings = judge(facts, need)
    if state["Status"] == "exited" and need is None:  # what might go wrong is no news by now
        settings = [finding for finding in settings if finding.confidence != "possible"]
    has_ended_badly = bool(state["ExitCode"] or description.get("RestartCount"))
    ending = list(explain_ending(facts, state["ExitCode"], oom_killed=state["OOMKilled"]))
    logged = _explain_log(client, description, facts) if has_ended_badly or state["Running"] else []
    return Patient(description, donor, facts, combine(ending, settings, logged))


def _look_through_proc(description: Description, facts: Facts) -> None:
    process = Path("/proc", str(description["State"]["Pid"]))
    # The engine may be on another machine, where that number is another process's.
    if description["Id"] in procfs.read(process / "cgroup") + procfs.read(process / "mountinfo"):
        probe.look_at(process, facts)
        untried = "the calls that have to be tried"
    else:
        untried = "anything but its settings, since its processes cannot be seen from here"
    name = inspection.name_of(description)
    inside = f"shmharness doctor --script | docker exec -i {name} python3 -"
    facts.unchecked.append(f"{untried}; if it has Python, run: {inside}")


def _explain_log(
    client: docker.DockerClient, container: Description, facts: Facts
) -> list[Finding]:
    state, since = container["State"], None
    if state["Running"] and not container.get("RestartCount"):  # its earlier starts are history
        since = datetime.datetime.fromisoformat(state["StartedAt"]).timestamp() - _START_SECONDS
    try:
        log = client.api.logs(container["Id"], tail=_LOG_LINES // 10, since=since)
        if len(log) < _SHORT_LOG_BYTES:  # else its lines are progress bars, and slow to fetch
            log = client.api.logs(container["Id"], tail=_LOG_LINES, since=since)
        found = beyond_present_size(logs.explain(io.BytesIO(log)), facts)
    except (docker.errors.APIError, CannotRunError) as error:
        facts.unchecked.append(f"its log: {getattr(error, 'explanation', error)}")
        return []
    return [
        dataclasses.replace(finding, evidence=f"in its log: {finding.evidence}", line=None)
        for finding in found
    ]
