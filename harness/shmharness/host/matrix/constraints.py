"""Finds keys of a cell that are each valid, but cannot be combined."""

import re

from shmharness.container.faults.registry import FAULTS, FAULTS_FOR_COMMANDS
from shmharness.model.adapters import OURS
from shmharness.model.cell import Cell

_COMMAND_KEYS = (
    *("directory", "python_prefix", "ready", "drive", "max_peak", "network"),
    *("fault_at", "fault_after", "expect_error"),
)


def find_conflict(cell: Cell) -> str | None:
    """Return a message for the first conflict among the cell's keys, or None."""
    return (
        _adapter_conflict(cell)
        or _command_conflict(cell)
        or _condition_conflict(cell)
        or _suite_conflict(cell)
        or _workload_conflict(cell)
    )


def _adapter_conflict(cell: Cell) -> str | None:
    is_pipe = cell.workload == "pipe" and cell.suite == "conformance" and not cell.runs_command
    if cell.adapter != OURS and not is_pipe:
        return "an adapter has only pipes, so it cannot go with a command, a workload or a suite"
    return None


def _command_conflict(cell: Cell) -> str | None:
    user = cell.conditions.user
    if user and not cell.image and not re.fullmatch(r"\d+(:\d+)?", user, re.ASCII):
        return f'only an image knows the user {user!r}; give a numeric user, such as "1000:1000"'
    if "entrypoint" in cell.conditions.docker and not cell.image:
        return "only an image has an entrypoint to replace"
    if not cell.runs_command:
        given = vars(cell) | vars(cell.conditions)
        return next((f"{key} needs a command" for key in _COMMAND_KEYS if given[key]), None)
    if cell.python_prefix and cell.image:
        return "an image brings its own Python, so python_prefix cannot go with it"
    if cell.peer and (cell.command or cell.image):
        return "a peer is a command of its own, in this Python environment"
    if cell.conditions.share or cell.runs_pytorchs_tests:
        return "a command runs in one container, and in place of any suite"
    if cell.fault and cell.fault not in FAULTS_FOR_COMMANDS:
        return f"a command's fault is one of {', '.join(FAULTS_FOR_COMMANDS)}, not {cell.fault}"
    if cell.signals_processes and cell.conditions.docker.get("pid_mode"):
        return f"{cell.fault} needs the command's own pid namespace, or it would hit a bystander"
    if cell.directory and ":" in cell.directory:
        return f"Docker cannot mount {cell.directory}, which has a colon in it"
    return None


def _condition_conflict(cell: Cell) -> str | None:
    conditions = cell.conditions
    if conditions.shm == "full" and conditions.real_shm_size is None:
        return "shm = \"full\" needs a /dev/shm of the cell's own; the host's is never filled"
    if conditions.shm == "read-only" and conditions.mounts_own_shm:
        return 'the mount on /dev/shm in the docker options would undo shm = "read-only"'
    if conditions.shm == "read-only" and (
        conditions.ipc not in ("private", "shareable") or conditions.shares_ipc
    ):
        return 'shm = "read-only" needs a /dev/shm that is not shared with another container'
    if conditions.shares_ipc and conditions.ipc in ("private", "none"):
        return f'share = "{conditions.share}" cannot go with ipc = "{conditions.ipc}"'
    if conditions.share and not conditions.shares_ipc and conditions.ipc in ("host", "container"):
        return f'with ipc = "{conditions.ipc}" the pair would share ipc too; use share = "ipc+tcp"'
    has_folder = conditions.share == "folder"
    has_route = (has_folder or cell.adapter != OURS) if cell.address == "unix" else not has_folder
    if conditions.share not in (None, "pod") and not has_route:
        return f'share = "{conditions.share}" leaves no way to a {cell.address} address'
    if cell.fault and cell.expect == "none" and not cell.runs_command:
        return 'a fault needs a pipe, so it cannot go with expect = "none"'
    if not cell.fault or (FAULTS[cell.fault].only_ours and cell.adapter != OURS):
        return None  # such a fault is left out, whatever the conditions
    if (need := FAULTS[cell.fault].requires) and not need.is_met(cell):
        return f"the fault {cell.fault} needs {need.description}"
    return None


def _suite_conflict(cell: Cell) -> str | None:
    if cell.stock_transport and cell.suite != "rpc":
        return f'{cell.transport} needs suite = "rpc"'
    if cell.tests and not cell.runs_suite:
        return "tests selects from a suite, and this cell runs a command, a fault or a workload"
    if cell.runs_pytorchs_tests and (cell.fault or cell.conditions.share or cell.expect == "none"):
        suite = f'suite = "{cell.suite}"'
        return f"{suite} runs in one container, on a transport that works, and with no fault"
    if cell.suite == "model" and (cell.workload == "pipe" or cell.fault):
        return 'suite = "model" needs workload = "queue", "store" or "collectives", and no fault'
    if cell.channel != "basic" and not cell.stock_transport:
        return f"the channel {cell.channel} goes only with tensorpipe-shm or tensorpipe-uv"
    is_stock = cell.adapter == OURS and "tensorpipe" in cell.expect + cell.transport
    if is_stock and cell.expect != cell.transport:
        return "stock TensorPipe is only ever forced: name it in transport, and leave expect out"
    return None


def _workload_conflict(cell: Cell) -> str | None:
    if cell.workload == "pipe":
        return None
    workload = f'workload = "{cell.workload}"'
    if cell.runs_command or cell.runs_pytorchs_tests or cell.expect == "none":
        return (
            f"{workload} runs in place of PyTorch's suites or a command, on a transport that works"
        )
    if cell.fault and FAULTS[cell.fault].plan:
        return f"the fault {cell.fault} is for pipes, and not for {workload}"
    if cell.address == "unix" and not (cell.workload == "queue" and cell.conditions.share):
        return f"{workload} needs a tcp address, and containers with a network between them"
    return None
