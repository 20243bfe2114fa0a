"""Translates a cell into options for the Docker SDK. Nothing here talks to an engine.

The package's docstring describes the role of each container.
"""

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shmharness.host.engines import mounts
from shmharness.host.engines.docker.flags import merge_options
from shmharness.host.engines.docker.python.base import PythonSource
from shmharness.model.cell import (
    DEFAULT_SHM_SIZE,
    DONOR,
    KILLER,
    MAIN,
    PEER,
    PROBE,
    WATCHER,
    Cell,
    Conditions,
)
from shmharness.model.conditions import probe_cell
from shmharness.model.job import DIRECTORY, OUT, Job

LABEL = "shmharness.run"
DENY_MEMFD = Path(__file__).with_name("deny-memfd.json")


@dataclass(frozen=True)
class LaunchSpec:
    """The network and the containers that one cell needs."""

    network: str | None  # the name of an internal network to create first
    containers: dict[str, dict[str, Any]]  # SDK options by role, in starting order


def make_spec(
    job: Job, python: PythonSource, shared: str, prefix: str, *, watched: bool = True
) -> LaunchSpec:
    """Return the spec for a job. The names of its containers and network start with `prefix`.

    `shared` is the directory or volume that every container mounts as the cell's directory. With
    `watched` false, a user's command gets no watcher, probe or killer.
    """
    conditions = job.cell.conditions
    network = f"{prefix}-network" if conditions.share in ("ipc+tcp", "tcp") else None

    def container(role: str, options: dict[str, Any]) -> dict[str, Any]:
        role_options = {
            "name": f"{prefix}-{role}",
            "command": job.arguments(role, DIRECTORY),
            "network_mode": "none" if role == DONOR else network or "none",
            "volumes": [f"{shared}:{DIRECTORY}"],
        }
        common = merge_options(role_options, python.options)
        if role == MAIN and job.cell.runs_command:
            common |= _command_options(job.cell, python.user, shared if watched else None)
        elif not (job.cell.runs_command or python.image):  # an adapter's files, for one
            paths = mounts.mounts_for(job.cell)
            common["volumes"] = [*role_options["volumes"], *(f"{each}:{each}:ro" for each in paths)]
        merged = merge_options(common, options)
        if merged["network_mode"] == "none":
            merged = merge_options(_hostname_options(merged), merged)
        # Of several mounts on one target, keep the last, which is the user's.
        if role == MAIN and job.cell.runs_command:
            merged["volumes"] = [*{v.split(":")[1]: v for v in merged["volumes"]}.values()]
        return {name: value for name, value in merged.items() if value not in (None, {})}

    containers = {}
    is_watched = job.cell.runs_command and watched
    ipc: dict[str, Any] = {"ipc_mode": conditions.ipc, "shm_size": conditions.shm_size}
    if is_watched and _can_watch(conditions):
        # The watcher starts first and owns /dev/shm, so it sees all use and any leaked files.
        mode = "host" if conditions.ipc == "host" else "shareable"
        watcher = {"ipc_mode": mode, "shm_size": conditions.asked_shm_size}
        containers[WATCHER] = container(WATCHER, watcher)
        ipc = {"ipc_mode": "host" if mode == "host" else f"container:{prefix}-{WATCHER}"}
    elif conditions.ipc == "container":
        donor = {"ipc_mode": "shareable", "shm_size": conditions.donor_shm_size}
        containers[DONOR] = container(DONOR, donor)
        ipc["ipc_mode"] = f"container:{prefix}-{DONOR}"
    probed = _condition_options(probe_cell(job.cell), python.capabilities.cpus)
    # Without a probe, the watcher checks the settings.
    if is_watched and (probed or WATCHER not in containers):
        containers[PROBE] = container(PROBE, ipc | probed)
    own = ipc | _condition_options(job.cell, python.capabilities.cpus)
    if job.keep_cores:
        others = [limit for limit in own.get("ulimits", ()) if limit["name"] != "core"]
        own["ulimits"] = [*others, {"name": "core", "soft": -1, "hard": -1}]
    containers[MAIN] = container(MAIN, own)
    if job.shell:  # this one only waits, and `docker exec` starts the user's
        containers[MAIN] |= {"entrypoint": ["sh"], "command": [], "stdin_open": True}
    if conditions.share:
        containers[PEER] = container(
            PEER, own | _peer_options(conditions, f"container:{prefix}-{MAIN}")
        )
    # In another PID namespace, process 1 is not the command, and must not be killed.
    if is_watched and "pid_mode" not in own and not job.shell:
        killer = {"pid_mode": f"container:{prefix}-{MAIN}", "cap_add": ["SYS_PTRACE"]}
        containers[KILLER] = container(KILLER, ipc | killer if WATCHER in containers else killer)
    return LaunchSpec(network, containers)


def _hostname_options(options: dict[str, Any]) -> dict[str, Any]:
    """Put the container's name in its /etc/hosts, which Docker omits when there is no network."""
    if options.get("uts_mode") == "host":
        return {"extra_hosts": {socket.gethostname(): "127.0.0.1"}}
    name = options.get("hostname") or options["name"]
    return {"hostname": name, "extra_hosts": {name: "127.0.0.1"}}


def _can_watch(conditions: Conditions) -> bool:
    return not (
        conditions.ipc == "none" or conditions.mounts_own_shm or conditions.shm == "read-only"
    )


def _command_options(cell: Cell, user: str | None, shared: str | None) -> dict[str, Any]:
    """Return the options that run a user's command. An image keeps its ENTRYPOINT and CMD."""
    directory = mounts.working_directory(cell)
    volumes = [
        f"{path}:{path}" + ("" if is_writable else ":ro")
        for path, is_writable in mounts.mounts_for(cell).items()
    ]
    options: dict[str, Any] = {
        "entrypoint": None,
        "command": cell.command_line,
        "working_dir": directory and str(directory),
        "volumes": [*volumes, f"{shared}/{OUT}:{DIRECTORY}/{OUT}"] if shared else volumes,
        "environment": mounts.command_environment(cell, f"{DIRECTORY}/{OUT}" if shared else "/tmp"),
        "network_mode": cell.conditions.network or "none",
    }
    return options | ({"image": cell.image} if cell.image else {"user": user})


def _condition_options(cell: Cell, cpus: list[int]) -> dict[str, Any]:
    conditions = cell.conditions
    options: dict[str, Any] = {
        "environment": dict.fromkeys(cell.pass_env) or None,  # None passes on the harness's value
        "user": conditions.user,
        "read_only": conditions.read_only or None,
        "cap_drop": ["ALL"] if conditions.drop_capabilities else None,
        "mem_limit": conditions.memory,
        "memswap_limit": conditions.memory,  # swap would soften the limit
        "nano_cpus": conditions.cpus and round(conditions.cpus * 1e9),
        "cpuset_cpus": str(cell.cpu(cpus)) if conditions.one_cpu else None,
    }
    if conditions.shm == "read-only":
        options["tmpfs"] = {"/dev/shm": f"ro,size={conditions.shm_size or DEFAULT_SHM_SIZE}"}
    if conditions.memfd == "denied":
        options["security_opt"] = [f"seccomp={DENY_MEMFD}"]
    given = {name: value for name, value in options.items() if value is not None}
    merged = merge_options(given, conditions.docker)
    if "entrypoint" in merged:  # one word, which the SDK would split at its spaces
        merged["entrypoint"] = [merged["entrypoint"]]
    return merged


def _peer_options(conditions: Conditions, main: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if conditions.share in ("network", "pod"):
        options |= {"network_mode": main, **dict.fromkeys(("sysctls", "hostname", "extra_hosts"))}
    if conditions.shares_ipc and conditions.ipc == "shareable":
        options |= {"ipc_mode": main, "shm_size": None}
    return options
