"""The command without Docker."""

import json
import os
import subprocess

import pytest

from support import SHMHARNESS, shmharness

NO_DOCKER = os.environ | {"DOCKER_HOST": "unix:///nonexistent/docker.sock"}
QUICK = ["--only", "posix-ipc-none", "--only", "fault-posix-shm-fill", "--only", "pair-tcp"]


def test_without_docker_it_runs_in_namespaces_and_says_so(tmp_path):
    done = shmharness("matrix", *QUICK, "--out", tmp_path, env=NO_DOCKER)
    assert done.returncode == 0, done.stdout
    first, *_, last = done.stdout.splitlines()
    assert first == last
    assert first.startswith("Engine: namespaces")
    assert "To get Docker" in first
    assert "pair-tcp: engine: needs Docker" in done.stdout
    found = json.loads((tmp_path / "results.json").read_text())
    assert found["engine"] == "namespaces"
    assert [(cell["verdict"], cell["observed"]["shm_size"]) for cell in found["cells"]] == [
        ("pass", None),
        ("not-run", None),
        ("pass", 8 << 20),
    ]


def test_namespaces_can_deny_memfd_and_a_named_engine_forgives_no_not_run(tmp_path):
    cells = ["--only", "no-memfd-shm-read-only", "--only", "hardened"]
    environment = os.environ | {"PYTEST_ADDOPTS": "--not-meant-for-cells"}
    done = shmharness(
        "matrix", *cells, "--engine", "namespaces", "--json", "--out", tmp_path, env=environment
    )
    found = [(cell["verdict"], cell["selected"]) for cell in json.loads(done.stdout)["cells"]]
    assert found == [("pass", "uds"), ("not-run", None)]
    assert done.returncode == 2


def test_namespaces_need_no_capabilities(tmp_path):
    powerless = ["unshare", "--map-user=1000", "--map-group=1000"]
    command = [
        *powerless,
        *SHMHARNESS,
        "matrix",
        "--only",
        "fault-posix-shm-fill",
        "--out",
        tmp_path,
    ]
    done = subprocess.run(command, env=NO_DOCKER, capture_output=True, text=True, check=False)
    assert "1 passed, 0 failed" in done.stdout, done.stderr
    assert "--map-root-user" in (tmp_path / "results.json").read_text()


def test_engine_docker_never_falls_back(tmp_path):
    done = shmharness("matrix", *QUICK, "--engine", "docker", "--out", tmp_path, env=NO_DOCKER)
    assert (done.returncode, done.stdout) == (2, "")
    assert "To get Docker" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["matrix", "defualt"], "bundled matrix (default, faults, peers, slow"),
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
