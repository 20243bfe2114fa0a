"""A cell as arguments to the Docker SDK. Nothing here talks to an engine."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shmharness.cell import DEFAULT_SHM_SIZE, DONOR, MAIN, PEER, Conditions
from shmharness.engines import host_python
from shmharness.inside.job import Job

LABEL = "shmharness.run"
DENY_MEMFD = Path(__file__).with_name("deny-memfd.json")
_FOLDER = "/cell"


@dataclass(frozen=True)
class Plan:
    network: str | None  # an internal one to create first
    containers: dict[str, dict[str, Any]]  # by role, in the order in which to start them


def make_plan(job: Job, image: str, folder: str, prefix: str) -> Plan:
    conditions = job.cell.conditions
    network = f"{prefix}-network" if conditions.share in ("ipc+tcp", "tcp") else None

    def container(role: str, options: dict[str, Any]) -> dict[str, Any]:
        common = {
            "image": image,
            "name": f"{prefix}-{role}",
            "command": [sys.executable, *job.arguments(role, _FOLDER)],
            "network_mode": "none" if role == DONOR else network or "none",
            "volumes": [f"{folder}:{_FOLDER}", *(f"{p}:{p}:ro" for p in host_python.mounts())],
            "environment": host_python.environment(),
        }
        merged = _merge(common, options)
        return {name: value for name, value in merged.items() if value not in (None, {})}

    containers = {}
    own = _own_options(job, f"container:{prefix}-{DONOR}")
    if conditions.ipc == "container":
        donor = {"ipc_mode": "shareable", "shm_size": conditions.donor_shm_size}
        containers[DONOR] = container(DONOR, donor)
    containers[MAIN] = container(MAIN, own)
    if conditions.share:
        containers[PEER] = container(PEER, own | _joining(conditions, f"container:{prefix}-{MAIN}"))
    return Plan(network, containers)


def _own_options(job: Job, donor: str) -> dict[str, Any]:
    conditions = job.cell.conditions
    options: dict[str, Any] = {
        "ipc_mode": donor if conditions.ipc == "container" else conditions.ipc,
        "shm_size": conditions.shm_size,
        "user": conditions.user,
        "read_only": conditions.read_only or None,
        "cap_drop": ["ALL"] if conditions.drop_capabilities else None,
        "mem_limit": conditions.memory,
        "memswap_limit": conditions.memory,  # swap would soften the limit
        "nano_cpus": conditions.cpus and round(conditions.cpus * 1e9),
        "cpuset_cpus": str(job.cell.cpu()) if conditions.one_cpu else None,
    }
    if conditions.shm == "read-only":
        options["tmpfs"] = {"/dev/shm": f"ro,size={conditions.shm_size or DEFAULT_SHM_SIZE}"}
    if conditions.memfd == "denied":
        options["security_opt"] = [f"seccomp={DENY_MEMFD}"]
    return _merge(options, conditions.docker)


def _joining(conditions: Conditions, main: str) -> dict[str, Any]:
    if conditions.share == "network":
        return {"network_mode": main, "sysctls": None, "hostname": None}  # those come with it
    if conditions.share == "ipc+tcp" and conditions.ipc == "shareable":
        return {"ipc_mode": main, "shm_size": None}
    return {}


def _merge(base: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    merged = base | added
    for name in base.keys() & added.keys():
        if isinstance(base[name], list):
            merged[name] = base[name] + added[name]
        elif isinstance(base[name], dict):
            merged[name] = base[name] | added[name]
    return merged
