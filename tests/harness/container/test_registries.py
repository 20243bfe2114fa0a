"""Modules and functions that are named by a string, which no linter follows."""

import ast
import importlib.util
import pkgutil
import shutil
import typing
from pathlib import Path

import pytest

import shmharness as package
from shmharness.container import faults
from shmharness.container.faults.registry import FAULTS
from shmharness.container.peers.registry import PEERS
from shmharness.model.cell import Workload
from support import shmharness


def functions_in(module):
    """Return the names of a module's functions, without importing its optional dependencies."""
    source = Path(importlib.util.find_spec(f"shmharness.container.{module}").origin).read_text()
    return {node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}


@pytest.mark.parametrize("name", [name for name, peer in PEERS.items() if peer.module])
def test_every_peer_has_its_function(name):
    assert f"over_{name.replace('-', '_')}" in functions_in(f"peers.{PEERS[name].module}")


@pytest.mark.parametrize("name", [name for name in typing.get_args(Workload) if name != "pipe"])
def test_every_group_workload_has_its_steps(name):
    assert {"create", "join", "run", "teardown"} <= functions_in(f"workloads.{name}")


def test_no_two_faults_have_one_name():
    names = {each.name for each in pkgutil.iter_modules(faults.__path__)} - {"registry", "base"}
    modules = [importlib.import_module(f"{faults.__name__}.{name}") for name in names]
    assert sum(len(module.FAULTS) for module in modules) == len(FAULTS)


NEW_FAULT = """
from shmharness.container.faults.base import Fault
FAULTS = [Fault("nudge", inject=lambda round_: round_.record_fault("a nudge", fired=True))]
"""
NEW_ENGINE = """
import contextlib
from shmharness.host.engines.namespaces import NamespaceEngine
def open_engine(options):
    return contextlib.nullcontext(NamespaceEngine("from a new file"))
"""


def test_a_new_fault_and_a_new_engine_each_take_one_file(tmp_path):
    copy = shutil.copytree(package.__path__[0], tmp_path / "shmharness")
    (copy / "container/faults/nudge.py").write_text(NEW_FAULT)
    (copy / "host/engines/novel.py").write_text(NEW_ENGINE)
    done = shmharness("conform", "unix_socket", "--engine=novel", "--only=nudge", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "from a new file" in done.stdout
    assert "1 fault, " in done.stdout
