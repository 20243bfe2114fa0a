"""What a cell needs of this machine, whose programs and Python its containers use."""

import importlib.util
import shutil

from shmharness.cell import Cell
from shmharness.errors import INSTALL_TORCH
from shmharness.faults.catalog import FAULTS
from shmharness.peers.catalog import PEERS

_MOUNTED_PATH = "/usr/local/bin:/usr/bin:/bin"
_SUITE_MODULES = ("torch", "expecttest", "numpy")


def what_is_missing(cell: Cell) -> str | None:
    program = cell.fault and FAULTS[cell.fault].program
    if program and not shutil.which(program, path=_MOUNTED_PATH):
        return f"the fault {cell.fault} needs {program} on this machine: apt-get install {program}"
    if cell.peer and not all(map(importlib.util.find_spec, PEERS[cell.peer].needs)):
        return f"{cell.peer} is not installed: {PEERS[cell.peer].install}"
    if cell.runs_pytorchs_tests and not all(map(importlib.util.find_spec, _SUITE_MODULES)):
        return f"PyTorch's suites need the extra: {INSTALL_TORCH}"
    needs_plugin = cell.suite == "rpc" and not cell.stock_transport
    if needs_plugin and not shutil.which("c++", path=_MOUNTED_PATH):
        return "the RPC plugin needs a C++ compiler on this machine: apt-get install g++"
    return None
