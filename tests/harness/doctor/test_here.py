"""Doctor on real mounts, in namespaces."""

import ast
import json
import re
import subprocess
import sys

import pytest

from shmharness.diagnose.doctor.bundle import single_file
from support import SHMHARNESS, shmharness


def doctor(set_up, *arguments, options="size=100m", then="true", before="", **more):
    """In namespaces that show doctor no process but its own, and no cgroup."""
    script = (
        f"mount -t tmpfs -o {options} shm /dev/shm && mount -t tmpfs none /sys/fs/cgroup && "
        f'cd /dev/shm && {set_up} && cd / && {before} "$@" 5<&-; '
        f"status=$?; {then} >&2; exit $status"
    )
    unshare = ["unshare", "--map-root-user", "--mount", "--net", "--pid", "--fork", "--mount-proc"]
    command = [
        *unshare,
        "sh",
        "-c",
        script,
        "sh",
        *(arguments or [*SHMHARNESS, "doctor", "--json"]),
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **more)
    found = json.loads(done.stdout)
    assert done.returncode == bool(found["findings"]), done.stderr
    # Whether this is refused depends on where the tests run.
    found["causes"] = [each["cause"] for each in found["findings"] if "ptrace" not in each["cause"]]
    return found | {"after": done.stderr}


def test_a_healthy_place_gets_no_finding_and_is_left_as_it_was():
    found = doctor("echo 1 > small", then="(ls -A /dev/shm; df --output=used /dev/shm)")
    assert (found["causes"], found["transport"]) == ([], "shm-memfd")
    assert found["after"].split() == ["small", "Used", "4"]
    assert found["facts"]["shm"]["size"] == 100 << 20
    trials = ("shm_trial", "memfd_trial", "semaphore_trial")
    assert [found["facts"][trial] for trial in trials] == ["works"] * 3


@pytest.mark.parametrize(
    ("set_up", "options", "causes"),
    [
        ("true", "size=1m", ["shm-too-small"]),
        ("true", "size=100m,ro", ["shm-unavailable"]),
        ("mount -t tmpfs none /dev", "size=100m", ["shm-unavailable"]),
        ("touch a", "size=100m,nr_inodes=2", ["shm-too-small"]),
        ("fallocate -l 100m a", "size=100m", ["shm-leaked", "shm-too-small"]),
        ("fallocate -l 100m a && exec 5<a", "size=100m", ["shm-too-small"]),
        ("ulimit -n 64", "size=100m", ["fd-or-map-limit"]),
        ("echo 8 > /proc/sys/net/core/somaxconn", "size=100m", ["listen-backlog"]),
    ],
)
def test_real_conditions_are_named(set_up, options, causes):
    assert doctor(set_up, options=options)["causes"] == causes


def test_space_is_traced_to_its_holders():
    mapper = (
        "import ctypes, os, time; file = os.open('mapped', os.O_RDWR); "
        "ctypes.CDLL(None).mmap(0, ctypes.c_size_t(3 << 20), 1, 1, file, ctypes.c_long(0)); "
        "os.close(file); os.unlink('mapped'); time.sleep(100)"
    )
    found = doctor(
        "mkdir in && fallocate -l 6m in/left && fallocate -l 4m open && fallocate -l 3m mapped && "
        f'exec 5<open && {{ {sys.executable} -c "{mapper}" 5<&- >&- 2>&- & }} && '
        "while [ -e mapped ]; do sleep 0.01; done"
    )
    files = [
        (file["name"], file["size"] >> 20, file["unlinked"], file["held"], len(file["holders"]))
        for file in found["facts"]["files"]
    ]
    assert files == [
        ("in/left", 6, False, "no", 0),
        ("open", 4, False, "here", 1),
        ("mapped", 3, True, "here", 1),
    ]
    assert "rm /dev/shm/in/left" in found["findings"][0]["fix"]


def test_file_held_by_a_process_out_of_sight_is_no_leak():
    found = doctor("fallocate -l 50m a && exec 5<a", before="unshare --pid --fork --mount-proc")
    assert (found["causes"], found["facts"]["files"][0]["held"]) == ([], "elsewhere")


def test_single_file_needs_no_package_and_says_the_same():
    script = shmharness("doctor", "--script").stdout
    alone = doctor("true", sys.executable, "-I", "-S", "-", "--need", "1g", "--json", input=script)
    installed = doctor("true", *SHMHARNESS, "doctor", "--need", "1G", "--json")
    assert alone["findings"] == installed["findings"]
    assert alone["causes"] == ["shm-too-small"]


def test_single_file_is_written_in_python_3_8():
    sources = re.findall(r"r'''(.*?)'''\)", single_file(), re.DOTALL)
    assert len(sources) == single_file().count("\nload('")
    for source in (single_file(), *sources):
        ast.parse(source, feature_version=(3, 8))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--need", "1Gi"], "is not a size"),
        (["web"], "--container web"),
        (["--container", "a", "--container", "b", "c"], "or of two"),
        (["--script", "--json"], "after `python3 -`"),
        (["--container", "a"], "no Docker engine answers (No such file or directory). Start"),
    ],
)
def test_bad_usage(arguments, words, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    done = shmharness("doctor", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
