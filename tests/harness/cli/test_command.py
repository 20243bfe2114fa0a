"""The command without Docker."""

import json
import os
import subprocess

import pytest

from shmharness.host.matrix import loader
from support import SHMHARNESS, in_namespaces, shmharness

NO_DOCKER = {name: value for name, value in os.environ.items() if not name.startswith("DOCKER_")}
NO_DOCKER |= {"DOCKER_CONFIG": "/nonexistent", "HOME": "/nonexistent"}


def without_docker(*arguments, cwd, setup="true", **variables):
    """As an ordinary user, on a machine that has no engine's socket."""
    machine = in_namespaces(f"mount -t tmpfs tmpfs /var/run && {setup}")
    command = [*machine, "unshare", "--map-user=1000", "--map-group=1000", *SHMHARNESS, *arguments]
    environment = NO_DOCKER | variables
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )


def test_without_docker_the_default_matrix_passes_and_counts_the_cells_that_need_it(tmp_path):
    ids = [cell.id for cell in loader.load("default")]
    first, second = ids.index("posix-ipc-none"), ids.index("pair-ipc+tcp-store")
    done = without_docker("matrix", "--shard", f"{first + 1}/{second - first}", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = done.stdout.splitlines()
    assert lines[0].startswith("Engine: namespaces")
    assert "To get Docker" in lines[0]
    found = json.loads((tmp_path / "shmharness-results/results.json").read_text())
    assert [cell["verdict"] for cell in found["cells"]] == ["pass", "not-run"]
    assert lines[-1] == "1 of 2 cells need Docker, and were not run."


@pytest.mark.parametrize(
    "arguments",
    [
        ["matrix", "--only", "fault-posix-shm-fill", "--only", "hardened"],
        ["matrix", "mine.toml"],
        ["run", "--ipc", "private,container", "true"],
    ],
)
def test_chosen_cell_that_cannot_run_is_status_2(arguments, tmp_path):
    group = 'name = "g"\ncommand = ["true"]\naxes.read_only = [false, true]'
    (tmp_path / "mine.toml").write_text(f"format = 1\n[[group]]\n{group}")
    done = without_docker(*arguments, cwd=tmp_path)
    assert done.returncode == 2
    assert "1 passed, 0 failed, 1 not-run" in done.stdout
    assert "needs Docker, for " in done.stdout


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"DOCKER_HOST": "unix:///nonexistent/docker.sock"}, "does not answer"),
        ({"DOCKER_CONTEXT": "mistyped"}, "no Docker context 'mistyped'"),
        ({"DOCKER_CONFIG": "."}, "no Docker context 'removed'"),
        ({"setup": "touch /var/run/docker.sock"}, "/var/run/docker.sock does not answer"),
    ],
)
def test_configured_or_present_engine_never_falls_back_to_namespaces(machine, words, tmp_path):
    (tmp_path / "config.json").write_text('{"currentContext": "removed"}')
    done = without_docker("matrix", cwd=tmp_path, **machine)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


def test_doctor_never_takes_another_engine_for_a_mistyped_context(tmp_path):
    done = without_docker("doctor", "--container", "app", cwd=tmp_path, DOCKER_CONTEXT="mistyped")
    assert done.returncode == 2
    assert "no Docker context 'mistyped'" in done.stderr


def test_doctor_starts_no_daemon_and_suggests_no_other_engine(tmp_path):
    done = without_docker("doctor", "--container", "app", cwd=tmp_path)
    assert done.returncode == 2
    assert "/var/run/docker.sock does not answer" in done.stderr
    assert "--engine" not in done.stderr


def test_namespaces_can_deny_memfd_and_not_run_is_status_2_with_an_explicit_engine(tmp_path):
    cells = ["--only", "no-memfd-shm-read-only", "--only", "hardened"]
    environment = os.environ | {"PYTEST_ADDOPTS": "--not-meant-for-cells"}
    done = shmharness(
        "matrix", *cells, "--engine", "namespaces", "--json", "--out", tmp_path, env=environment
    )
    found = [(cell["verdict"], cell["selected"]) for cell in json.loads(done.stdout)["cells"]]
    assert found == [("pass", "uds"), ("not-run", None)]
    assert done.returncode == 2


def test_engine_docker_never_falls_back(tmp_path):
    done = without_docker("matrix", "--engine", "docker", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "To get Docker" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ["matrix", "defualt"],
            "bundled matrix (cure, default, faults, grid, kubernetes, peers, slow",
        ),
        (["matrix", "--shard", "0/2"], "from 1 to N"),
        (["matrix", "--repeat", "0"], "--repeat"),
        (["matrix", "--out", "/proc/none"], "/proc/none"),
        (["replay", ".", "cell"], "results.json does not exist"),
        (["bench", "pipe", "--only", "none such"], "64 B round trip"),
    ],
)
def test_bad_usage_is_a_message_and_status_2(arguments, words, tmp_path):
    done = shmharness(*arguments, cwd=tmp_path)
    assert done.returncode == 2
    assert words in done.stderr
    assert "Traceback" not in done.stderr


def test_bench_broadcast_runs_beside_gloo():
    arguments = ("--only", "1 reader, streaming", "--rounds", 1, "--seconds", 0, "--json")
    (case,) = json.loads(shmharness("bench", "broadcast", *arguments).stdout)["cases"]
    assert case["peers"][-1]["peer"] == "Gloo"
    assert case["peers"][-1]["ratio"] == pytest.approx(case["peers"][-1]["figure"] / case["ours"])


def test_bench_reports_a_ratio_to_each_peer():
    done = shmharness("bench", "pipe", "--only", "one CPU", "--rounds", 1, "--seconds", 0, "--json")
    (case,) = json.loads(done.stdout)["cases"]
    (peer,) = case["peers"]
    assert peer["peer"] == "unix socket"
    assert peer["ratio"] == pytest.approx(peer["figure"] / case["ours"])
