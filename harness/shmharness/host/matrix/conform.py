"""The matrix of `shmharness conform`: the suite under each condition, and then every fault."""

import contextlib
from typing import Any

from shmharness.container.faults.registry import FAULTS
from shmharness.host.matrix.loader import expand_groups
from shmharness.host.matrix.schema import Settings, check
from shmharness.model.adapters import CONFORM, OURS
from shmharness.model.cell import Cell
from shmharness.util.errors import CannotRunError
from shmharness.util.sizes import format_size

_MAX_FAULT_SHM_SIZE = 1 << 30  # `shm-fill` takes that much memory
_FAULT_SECONDS = 900


def conform_cells(
    adapter: str, sizes: list[str], modes: list[str], *, in_pods: bool = False
) -> list[Cell]:
    """Return the cells for an adapter. Raises CannotRunError for an invalid argument."""
    parsed = {check(Settings, {"shm_size": size}, CONFORM).shm_size or 0 for size in sizes}
    # The largest comes first, where an error cannot be put down to a lack of space.
    ordered = sorted(parsed, reverse=True)
    common: dict[str, Any] = {"adapter": adapter}
    pair = {"share": "ipc+tcp"}
    if adapter == OURS:
        common["expect"], pair["share"] = "shm-memfd", "folder"
    pod = {"share": "pod"}
    pair = pod if in_pods else pair

    groups: list[dict[str, Any]] = []
    for mode in dict.fromkeys(check(Settings, {"ipc": mode}, CONFORM).ipc for mode in modes):
        if mode in ("host", "none"):  # Docker would ignore a size
            groups.append({"name": f"suite-ipc-{mode}", "ipc": mode})
        else:
            key = "donor_shm_size" if mode == "container" else "shm_size"
            groups += [
                {"name": f"suite-{format_size(size)}-{mode}", "ipc": mode, key: size}
                for size in ordered
            ]
    plain = {"shm_size": min(ordered[0], _MAX_FAULT_SHM_SIZE)}
    groups.append({"name": "suite-two-containers", **plain, **pair})
    conditions = [
        plain,
        plain | pair,
        plain | pod,
        plain | ({"cpus": 0.5} if in_pods else {"one_cpu": True}),
        plain | {"memory": "96m"},
        {"ipc": "container", "donor_shm_size": plain["shm_size"]},
    ]
    cells = expand_groups(groups, CONFORM, common)
    faults = [name for name, fault in FAULTS.items() if fault.inject or fault.plan]
    return cells + [_fault_cell(name, conditions, common) for name in faults]


def _fault_cell(fault: str, conditions: list[Any], common: dict[str, Any]) -> Cell:
    """Return the fault's cell, under the first of the conditions that has what it requires."""
    group = {"name": f"fault-{fault}", "fault": fault, "timeout": _FAULT_SECONDS}
    for each in conditions[:-1]:
        with contextlib.suppress(CannotRunError):
            return expand_groups([group | each], CONFORM, common)[0]
    return expand_groups([group | conditions[-1]], CONFORM, common)[0]
