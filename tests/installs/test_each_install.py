import dataclasses
import sys
import time
from pathlib import Path

import pytest

from installs.environments import install
from installs.uses import check_diagnosis, check_matrix
from support import copy_checkout

HELP_SECONDS = 0.3
INSTALLS = [
    ("wheel", "3.11"),
    ("wheel", "3.12"),
    ("wheel", "3.13"),
    ("newest-wheel", "3.11"),
    ("sdist", "3.12"),
    ("git", "3.13"),
]


@pytest.fixture(scope="module", params=INSTALLS, ids="-".join)
def shell(request, installed):
    shell = installed(*request.param)
    assert shell.run("python", "-V").stdout.startswith(f"Python {request.param[1]}.")
    return shell


def test_the_packages_are_the_installed_ones_and_torch_is_not_there(shell):
    source = "import shmharness as a, shmtransport as b; print(a.__file__, b.__file__, sep=':')"
    files = shell.run("python", "-c", source).stdout.strip().split(":")
    assert [Path(file).is_relative_to(shell.venv) for file in files] == [True, True]
    assert "No module named 'torch'" in shell.run("python", "-c", "import torch", status=1).stderr


def test_calls_keep_their_reference_counts(shell):
    """From 3.12 on, Python's headers take None, True and False to be immortal. On 3.11 they die."""
    source = """if True:
        import sys, shmtransport
        def counts():
            return [sys.getrefcount(each) for each in (None, True, False)]
        with shmtransport.listen("unix://@" + sys.argv[1]) as listener:
            with shmtransport.connect(listener.address) as near, listener.accept() as far:
                before = counts()
                for _ in range(1000):
                    far.poll(0), near.send(b"x"), far.poll(0), far.recv()
                for _ in range(1000):
                    near.close()
                print(max(abs(a - b) for a, b in zip(before, counts())))
    """
    assert int(shell.run("python", "-c", source, shell.home).stdout) < 500


def test_matrix_in_docker(shell, engine):
    check_matrix(shell.with_docker(engine), "docker", "--engine", "docker")


def test_matrix_in_namespaces(shell):
    check_matrix(shell, "namespaces", "--engine", "namespaces")


def test_diagnosis(shell):
    check_diagnosis(shell)


def test_help_is_quick(shell):
    def seconds():
        started = time.perf_counter()
        shell.run("shmharness", "--help")
        return time.perf_counter() - started

    best = min(seconds() for _ in range(20))
    print(f"shmharness --help: {best:.3f} s")
    assert best < HELP_SECONDS


def test_after_an_install_from_a_clone_programs_run_in_that_clone(scratch):
    clone = copy_checkout(scratch / "clone")
    shell = dataclasses.replace(install(sys.executable, clone, scratch / "cloner"), home=clone)
    shell.run("python", "-c", "import shmtransport")
    assert shell.report("bench", "pipe", "--rounds=1", "--seconds=0.01")["cases"]
