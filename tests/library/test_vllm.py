"""The vLLM plugin, on a stand-in for vLLM's class. tests/vllm_plugin runs it in vLLM itself."""

import subprocess
import sys
import tomllib
import types

import pytest

from shmtransport import MessageQueue, PeerDiedError, _vllm
from shmtransport_autoload import register_with_vllm
from support import ROOT


@pytest.fixture
def stock(monkeypatch):
    class Stock:
        def __init__(self, n_reader, n_local_reader): ...
        def enqueue(self, obj, timeout=None): ...
        def acquire_write(self, timeout=None): ...
        def _private(self): ...

        @staticmethod
        def create_from_handle(handle, rank): ...

    monkeypatch.setitem(sys.modules, _vllm._MODULE, types.SimpleNamespace(MessageQueue=Stock))
    monkeypatch.setenv("SHMTRANSPORT_VLLM_QUEUE", "1")
    return Stock


@pytest.mark.parametrize("value", ["", "0", "False"])
def test_the_entry_point_imports_nothing_while_it_is_off(value):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    module, function = project["entry-points"]["vllm.general_plugins"]["shmtransport"].split(":")
    script = f"""if True:
        import os, sys, warnings
        before = set(sys.modules)
        import {module}
        {module}.{function}()
        print(*set(sys.modules) - before)"""
    variables = {"SHMTRANSPORT_VLLM_QUEUE": value}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=variables)
    assert output.decode().split() == [module]


def test_a_misspelt_value_is_reported(stock, monkeypatch):
    monkeypatch.setenv("SHMTRANSPORT_VLLM_QUEUE", "yes please")
    with pytest.warns(RuntimeWarning, match="SHMTRANSPORT_VLLM_QUEUE must be 1 or 0"):
        register_with_vllm()
    assert type(stock(1, 1)) is stock


def test_a_class_that_was_imported_earlier_creates_our_queues(stock):
    for _ in range(2):  # vLLM may load a plugin more than once
        register_with_vllm()
    with stock(1, n_local_reader=1) as writer, stock.create_from_handle(writer.handle, 0) as reader:
        writer.enqueue("step")
        assert reader.dequeue() == "step"
        assert isinstance(writer, MessageQueue)


def test_a_shutdown_neither_waits_for_a_reader_nor_raises(stock):
    register_with_vllm()
    writer = stock(1, 1)
    with stock.create_from_handle(writer.handle, 0) as reader:
        writer.enqueue(bytes(16 << 20))
        writer.shutdown()
        with pytest.raises(PeerDiedError):
            reader.dequeue()


@pytest.mark.parametrize(
    ("name", "method", "words"),
    [
        ("peek", lambda self: None, r"peek\(\)"),
        ("enqueue", lambda self, obj, timeout, urgent: None, r"enqueue\(obj, timeout, urgent\)"),
        ("__init__", lambda self, n_local_reader, n_reader: None, r"__init__\(n_local_reader, "),
    ],
)
def test_another_interface_is_refused_and_left_unchanged(stock, name, method, words):
    setattr(stock, name, method)
    with pytest.raises(RuntimeError, match=f"it has {words}.*Unset SHMTRANSPORT_VLLM_QUEUE"):
        register_with_vllm()
    assert type(stock(1, 1)) is stock


@pytest.mark.parametrize("module", [None, types.SimpleNamespace()])
def test_a_vllm_without_the_class_is_refused(stock, monkeypatch, module):
    monkeypatch.setitem(sys.modules, _vllm._MODULE, module)
    with pytest.raises(RuntimeError, match="cannot replace this vLLM's queue"):
        register_with_vllm()


def test_a_subclass_is_refused(stock):
    register_with_vllm()
    with pytest.raises(RuntimeError, match="Custom is a subclass"):
        type("Custom", (stock,), {})(1, 1)
