"""`doctor --container`: inspects a container from the host.

It asks the engine and reads /proc. It runs nothing in the container, so any image will do.
"""

import contextlib
import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import docker

from shmharness.diagnose.doctor import docker_inspect, exits, probe, procfs
from shmharness.diagnose.doctor.docker_inspect import Description
from shmharness.diagnose.doctor.facts import Facts
from shmharness.diagnose.doctor.local import Diagnosis, make_diagnosis
from shmharness.diagnose.doctor.outside import all_findings
from shmharness.diagnose.findings import Finding
from shmharness.util.errors import CannotRunError

_START_SECONDS = 0.5  # a process can write before the engine notes that it has started


class InspectedContainer(NamedTuple):
    """A container's `docker inspect` output and its IPC donor's, with its facts and findings."""

    description: Description
    donor: Description | None
    facts: Facts
    findings: list[Finding]

    @property
    def name(self) -> str:
        """The container's name."""
        return docker_inspect.name_of(self.description)

    @property
    def transports_variable(self) -> str:
        """The value of SHMTRANSPORT_TRANSPORTS in the container, or ""."""
        return docker_inspect.variable(self.description, "SHMTRANSPORT_TRANSPORTS")

    def diagnosis(self) -> Diagnosis:
        """Return the diagnosis of this container alone."""
        state = self.description["State"]
        status = (
            f"exited with {state['ExitCode']}" if state["Status"] == "exited" else state["Status"]
        )
        rows = [("container", f"{self.name}, {status}"), *exits.summarise(self.facts)]
        details = {"container": self.name, "status": status}
        return make_diagnosis(self.facts, self.findings, self.transports_variable, rows, **details)


def inspect_container(
    client: docker.DockerClient, name: str, need: int | None, platform: str | None = None
) -> InspectedContainer:
    """Gather the facts and findings for one container, which may have exited.

    `need` and `platform` are the options' values. Raises CannotRunError if the engine fails or has
    no such container, or if the container exits during the inspection.
    """
    try:
        return _inspect(client, name, need, platform)
    except (docker.errors.DockerException, OSError) as error:
        explanation = getattr(error, "explanation", None)
        raise CannotRunError(explanation or f"the Docker engine failed: {error}") from None


def _inspect(
    client: docker.DockerClient, name: str, need: int | None, platform: str | None
) -> InspectedContainer:
    description, donor = client.api.inspect_container(name), None
    if donor_id := docker_inspect.joined(description, "Ipc"):
        with contextlib.suppress(docker.errors.NotFound):
            donor = client.api.inspect_container(donor_id)
    facts, state = docker_inspect.to_facts(description, donor), description["State"]
    exits.read_history(client, description, facts)
    if state["Running"] and not state.get("Restarting"):
        _probe_from_proc(description, facts)
    else:
        facts.unchecked.append("what /dev/shm held: it is gone with the container's processes")
    facts.platform = platform or facts.platform
    from_exit = exits.explain_history(facts, oom_killed=state["OOMKilled"])
    log, has_exited = _log(client, description, facts), state["Status"] == "exited"
    findings = all_findings(facts, need, log, from_exit, has_exited=has_exited)
    return InspectedContainer(description, donor, facts, findings)


def _probe_from_proc(description: Description, facts: Facts) -> None:
    process = Path("/proc", str(description["State"]["Pid"]))
    name, identifier = docker_inspect.name_of(description), description["Id"]
    inside = f"if it has Python, run: shmharness doctor --script | docker exec -i {name} python3 -"
    # /proc would describe gVisor itself.
    is_sandbox = procfs.read(process / "cmdline").startswith("runsc")
    if is_sandbox or not _is_in_container(process, identifier):
        facts.mark_incomplete(
            f"anything but its settings, since its processes cannot be seen here; {inside}"
        )
        return
    probe.probe_process(process, facts, identifier)
    if not procfs.mounts(process):
        raise CannotRunError(f"{name} ended while doctor was looking at it; run doctor again")
    facts.unchecked.append(f"somaxconn, and the calls that have to be tried; {inside}")


def _is_in_container(process: Path, identifier: str) -> bool:
    """Return whether the process is the container's. With a remote engine, it is not."""
    hostnames = [mount.root for mount in procfs.mounts(process) if mount.point == "/etc/hostname"]
    return any(identifier in text for text in (procfs.read(process / "cgroup"), *hostnames))


def _log(client: docker.DockerClient, container: Description, facts: Facts) -> Iterator[bytes]:
    state, since = container["State"], None
    if state["Status"] == "created":
        return
    # Read only the current start's log, unless the container failed or is being restarted.
    if not state["ExitCode"] and not container.get("RestartCount"):
        since = datetime.datetime.fromisoformat(state["StartedAt"]).timestamp() - _START_SECONDS
    try:
        if container["Config"].get("Tty"):  # the SDK would stream this a byte at a time
            yield client.api.logs(container["Id"], since=since)
        else:
            yield from client.api.logs(container["Id"], since=since, stream=True, follow=False)
    except docker.errors.APIError as error:
        facts.mark_incomplete(f"its log: {error.explanation or error}")
