"""A cell as arguments to the Docker SDK. Nothing here talks to an engine."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shmharness.cell import DEFAULT_SHM_SIZE, DONOR, KILLER, MAIN, PEER, WATCHER, Cell, Conditions
from shmharness.engines import host_python
from shmharness.engines.docker_line import merge_options
from shmharness.engines.runtime import FOLDER, Runtime
from shmharness.inside.job import Job

LABEL = "shmharness.run"
DENY_MEMFD = Path(__file__).with_name("deny-memfd.json")


@dataclass(frozen=True)
class Plan:
    network: str | None  # an internal one to create first
    containers: dict[str, dict[str, Any]]  # by role, in the order in which to start them


def make_plan(
    job: Job, runtime: Runtime, shared: str, prefix: str, *, watched: bool = True
) -> Plan:
    """Without `watched`, a command gets only the containers that its user would start."""
    conditions = job.cell.conditions
    network = f"{prefix}-network" if conditions.share in ("ipc+tcp", "tcp") else None

    def container(role: str, options: dict[str, Any]) -> dict[str, Any]:
        of_role = {
            "name": f"{prefix}-{role}",
            "command": job.arguments(role, FOLDER),
            "network_mode": "none" if role == DONOR else network or "none",
            "volumes": [f"{shared}:{FOLDER}"],
        }
        common = merge_options(of_role, runtime.options)
        if role == MAIN and job.cell.command_line:
            common |= _running(job.cell)
        merged = merge_options(common, options)
        if role == MAIN and job.cell.command_line:  # the last mount on a folder is the user's
            merged["volumes"] = [*{v.split(":")[1]: v for v in merged["volumes"]}.values()]
        return {name: value for name, value in merged.items() if value not in (None, {})}

    containers = {}
    own = _own_options(job.cell, f"container:{prefix}-{DONOR}", runtime.site.cpus)
    if job.cell.command_line and watched and _can_watch(conditions):
        # It starts first and owns /dev/shm, so it misses no moment, and sees what is left behind.
        mode = "host" if conditions.ipc == "host" else "shareable"
        watcher = {"ipc_mode": mode, "shm_size": conditions.asked_shm_size}
        containers[WATCHER] = container(WATCHER, watcher)
        own |= {"ipc_mode": "host" if mode == "host" else f"container:{prefix}-{WATCHER}"}
        own.pop("shm_size", None)
    elif conditions.ipc == "container":
        donor = {"ipc_mode": "shareable", "shm_size": conditions.donor_shm_size}
        containers[DONOR] = container(DONOR, donor)
    containers[MAIN] = container(MAIN, own)
    if conditions.share:
        containers[PEER] = container(PEER, own | _joining(conditions, f"container:{prefix}-{MAIN}"))
    if job.cell.fault == "kill-worker" and watched:
        containers[KILLER] = container(KILLER, {"pid_mode": f"container:{prefix}-{MAIN}"})
    return Plan(network, containers)


def _can_watch(conditions: Conditions) -> bool:
    return not (
        conditions.ipc == "none" or conditions.mounts_own_shm or conditions.shm == "read-only"
    )


def _running(cell: Cell) -> dict[str, Any]:
    """The options for a command. A variable of None takes its value from the harness's own."""
    program, *arguments = cell.command_line
    options: dict[str, Any] = {"entrypoint": [program], "command": arguments, "volumes": []}
    directory = Path(cell.directory) if cell.directory else None
    if directory and host_python.is_system_path(directory):
        directory = None
    paths = [] if cell.image else host_python.mounts_for(cell.command, directory)
    options["volumes"] = [f"{path}:{path}:ro" for path in paths]
    if directory:
        options["working_dir"] = str(directory)
        options["volumes"] += [] if directory in paths else [f"{directory}:{directory}"]
    if cell.image:
        options["image"] = cell.image
    elif os.geteuid():  # or what it writes would be root's
        options["user"] = f"{os.geteuid()}:{os.getegid()}"
    usual = {} if cell.image else host_python.command_environment()
    return options | {"environment": usual | dict.fromkeys(cell.pass_env)}


def _own_options(cell: Cell, donor: str, cpus: list[int]) -> dict[str, Any]:
    conditions = cell.conditions
    options: dict[str, Any] = {
        "ipc_mode": donor if conditions.ipc == "container" else conditions.ipc,
        "shm_size": conditions.shm_size,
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
    return merge_options(given, conditions.docker)


def _joining(conditions: Conditions, main: str) -> dict[str, Any]:
    if conditions.share == "network":
        return {"network_mode": main, "sysctls": None, "hostname": None}  # those come with it
    if conditions.share == "ipc+tcp" and conditions.ipc == "shareable":
        return {"ipc_mode": main, "shm_size": None}
    return {}
