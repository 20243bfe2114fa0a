"""Tests `doctor` in every cell: it has to find each harmful setting and predict the transport."""

import dataclasses
import os

from shmharness.diagnose.doctor import rules
from shmharness.diagnose.doctor.facts import Facts
from shmharness.diagnose.doctor.prediction import predict
from shmharness.model.adapters import OURS
from shmharness.model.cell import DEFAULT_SHM_SIZE, Cell, Conditions
from shmharness.model.outcome import Outcome, Problem

_AGENT_BYTES = 32 << 20  # a lower bound on the memory that a cell's own processes need


def expected_causes(conditions: Conditions) -> dict[str, str]:
    """Return the cell's harmful settings, each with the cause that doctor has to report."""
    size, memory, docker = conditions.real_shm_size, conditions.memory_limit, conditions.docker
    open_files = [each["hard"] for each in docker.get("ulimits", ()) if each["name"] == "nofile"]
    backlog = int(docker.get("sysctls", {}).get("net.core.somaxconn", 4096))
    is_overridden = conditions.ipc in ("host", "none") and not conditions.mounts_own_shm
    checks = {
        ("a small /dev/shm", "shm-too-small"): size and size < DEFAULT_SHM_SIZE // 2,
        ("a full /dev/shm", "shm-too-small"): conditions.shm == "full",
        ("a read-only /dev/shm", "shm-unavailable"): conditions.shm == "read-only",
        ("no /dev/shm", "shm-unavailable"): is_overridden and conditions.ipc == "none",
        ("no memfd", "shm-unavailable"): conditions.memfd == "denied",
        ("an ignored shm_size", "shm-setting-ignored"): conditions.shm_size and is_overridden,
        ("little memory", "shm-memory-limit"): (
            size and memory and conditions.shm == "normal" and size + _AGENT_BYTES >= memory
        ),
        ("no common /dev/shm", "shm-not-shared"): conditions.share and not conditions.shares_ipc,
        ("few descriptors", "fd-or-map-limit"): any(0 <= limit < 1024 for limit in open_files),
        ("a short backlog", "listen-backlog"): backlog <= 128,
        ("little CPU", "cpu-limit"): (
            (conditions.cpus or 1) < 1 or (conditions.one_cpu and (os.cpu_count() or 1) > 1)
        ),
    }
    return {setting: cause for (setting, cause), is_set in checks.items() if is_set}


def check_doctor(cell: Cell, ends: list[Facts], outcome: Outcome) -> list[Problem]:
    """Run doctor's rules on the facts from each container, and return its mistakes.

    Doctor's findings and its prediction are stored in `outcome`.
    """
    asked = dataclasses.replace(ends[0], asked_shm_size=cell.conditions.shm_size)
    outcome.findings = [*rules.check_sharing(ends), *rules.check(asked)]
    causes = {finding.cause for finding in outcome.findings}
    problems = [
        Problem("doctor", f"the cell has {setting}, and doctor does not say {cause}")
        for setting, cause in expected_causes(cell.conditions).items()
        if cause not in causes
    ]
    if outcome.connections and cell.adapter == OURS:
        over_tcp = cell.address == "tcp"
        same_network = len({end.network_namespace for end in ends}) == 1
        outcome.predicted = (
            predict(
                ends, cell.transports, unix_route=same_network or not over_tcp, tcp_route=over_tcp
            )
            or "none"
        )
        selected = outcome.connections[0].transport or "none"
        if outcome.predicted != selected:
            detail = f"doctor predicted {outcome.predicted}, and the pipe got {selected}"
            problems.append(Problem("prediction", detail))
    return problems
