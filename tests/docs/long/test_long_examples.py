"""As a reader would run them: in a clone, after `pip install '.[torch]'` there."""

import shutil
import subprocess
import sys

import pytest

from docs.plans import examples_to_run, plan_for
from docs.running import carry_out
from support import copy_checkout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    clone, venv = copy_checkout(tmp_path_factory.mktemp("clone")), tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    packages = [".[torch]", "torch==2.13.0"]  # as in tox.ini
    subprocess.run([venv / "bin/pip", "install", "--quiet", *packages], cwd=clone, check=True)
    return clone, venv


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("example", examples_to_run("long"), ids=str)
def test_example(example, installed, tmp_path, request):
    clone, venv = installed
    shutil.copytree(clone, tmp_path, dirs_exist_ok=True)
    carry_out(plan_for(example), tmp_path, venv / "bin", request)
