"""As a reader would run them: each in a fresh clone, with the project installed from one."""

import subprocess
import sys

import pytest

from docs.plans import examples_to_run, plan_for
from docs.running import carry_out
from support import copy_checkout


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    clone, venv = copy_checkout(tmp_path_factory.mktemp("clone")), tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--quiet", f"{clone}[torch]"], check=True)
    return venv / "bin"


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("example", examples_to_run(long=True), ids=str)
def test_example(example, programs, tmp_path, request, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    carry_out(plan_for(example), copy_checkout(tmp_path), programs, request)
