"""The image by itself, beside a container, and in Compose: `tox -e image`."""

import json
import re
import shutil

import pytest

from support import ROOT, shmharness, wait_until

pytestmark = pytest.mark.timeout(900)

ALONE = ["docker", "run", "--rm", "--network", "none"]
HOARD = """
import os, signal
file = os.open("/dev/shm/hoard", os.O_CREAT | os.O_RDWR, 0o600)
os.posix_fallocate(file, 0, 128 << 20)
print("full", flush=True)
signal.pause()
"""


def test_image_has_no_compiler_source_or_wheels(remote):
    look = "which cc c++ gcc; find / -xdev -name 'click*.whl' -o -path /source"
    assert remote.run(*ALONE, "--entrypoint", "sh", "shmharness", "-c", look).stdout == ""
    assert "/c++" in remote.run(*ALONE, "build-base", "sh", "-c", look).stdout


def test_plain_build_needs_only_the_default_base(remote):
    default = re.search("ARG BASE=(.*)", (ROOT / "docker/Dockerfile").read_text())[1]
    remote.docker("tag", "build-base", default)
    (line,) = remote.documented("-t shmharness .")
    remote.run("sh", "-c", line.replace("-t shmharness", "-t plain"), cwd=remote.checkout)
    assert remote.run(*ALONE, "plain").stdout.startswith("Usage: shmharness")


def test_doctor_alone_judges_its_own_container(remote):
    done = remote.run(*ALONE, "--shm-size", "1m", "shmharness", "doctor", "--json", status=1)
    found = json.loads(done.stdout)
    assert (found["facts"]["shm"]["size"], found["transport"]) == (1 << 20, "shm-memfd")
    assert found["findings"][0]["cause"] == "shm-too-small"


@pytest.fixture(params=["0", "1000"], ids=["root", "another user"])
def app(remote, request):
    """A container with a full /dev/shm. Yields its user."""
    options = ["--name", "app", "--ipc", "shareable", "--shm-size", "128m", "--user", request.param]
    remote.docker("run", "--detach", "--network", "none", *options, "base", "python3", "-c", HOARD)
    try:
        wait_until(lambda: remote.docker("logs", "app") == "full")
        yield request.param
    finally:
        remote.docker("rm", "--force", "app")


def test_sidecar_finds_a_full_dev_shm_and_who_holds_it(remote, app):
    (line,) = remote.documented("--ipc container:app")
    if app != "0":
        line = line.replace("--rm", f"--rm --user {app}")
    found = json.loads(remote.run("sh", "-c", f"{line} --json", status=1).stdout)
    first, (file,) = found["findings"][0], found["facts"]["files"]
    assert (first["cause"], first["confidence"]) == ("shm-too-small", "certain")
    assert (file["name"], file["size"], file["held"]) == ("hoard", 128 << 20, "here")
    (holder,) = file["holders"]
    assert "python3" in holder


def test_doctor_reads_a_remote_containers_settings(remote, app):
    done = remote.shmharness("doctor", "--container", "app", "--need", "1g", "--json", status=1)
    found = json.loads(done.stdout)
    assert found["facts"]["shm"]["size"] == 128 << 20
    assert found["findings"][0]["cause"] == "shm-too-small"


def test_compose_services_talk_over_shared_memory(remote):
    program = "docker-compose" if shutil.which("docker-compose") else "docker compose"
    run, down = [line.replace("docker compose", program) for line in remote.documented("compose")]
    before = remote.inventory()
    try:
        assert remote.run("sh", "-c", run, cwd=ROOT).stdout == "b'HELLO' over shm-memfd\n"
    finally:
        remote.run("sh", "-c", down, cwd=ROOT)
    assert remote.inventory() == before


def test_lint_finds_nothing_in_the_compose_example():
    done = shmharness("lint", "--json", ROOT / "docker/compose.yaml")
    assert (done.returncode, json.loads(done.stdout)["findings"]) == (0, [])
