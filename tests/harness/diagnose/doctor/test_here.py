"""Doctor on real mounts, in namespaces."""

import ast
import json
import re
import subprocess
import sys

import pytest

from shmharness.diagnose.doctor.standalone import build_script
from support import SHMHARNESS, shmharness


def doctor(setup, *arguments, options="size=100m", then="true", before="", **more):
    """In namespaces that show doctor no process but its own, and no cgroup."""
    script = (
        f"mount -t tmpfs -o {options} shm /dev/shm && mount -t tmpfs none /sys/fs/cgroup && "
        f'cd /dev/shm && {setup} && cd / && {before} "$@" 5<&-; '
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
    found["status"] = done.returncode
    # Whether this is refused depends on where the tests run.
    found["causes"] = [each["cause"] for each in found["findings"] if "ptrace" not in each["cause"]]
    return found | {"after": done.stderr}


def test_a_healthy_environment_gets_no_finding_and_is_left_unchanged():
    found = doctor("echo 1 > small", then="(ls -A /dev/shm; df --output=used /dev/shm)")
    assert (found["causes"], found["transport"]) == ([], "shm-memfd")
    assert found["status"] == 0
    assert found["after"].split() == ["small", "Used", "4"]
    assert found["facts"]["shm"]["size"] == 100 << 20
    trials = ("shm_trial", "memfd_trial", "semaphore_trial")
    assert [found["facts"][trial] for trial in trials] == ["works"] * 3


@pytest.mark.parametrize(
    ("setup", "options", "causes"),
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
def test_real_conditions_are_named(setup, options, causes):
    found = doctor(setup, options=options)
    assert (found["causes"], found["status"]) == (causes, 1)


@pytest.mark.parametrize("as_script", [False, True])
@pytest.mark.parametrize(
    ("size", "flags", "status"),
    [
        ("64m", [], 0),
        ("64m", ["--fail-on", "possible"], 1),
        ("1m", [], 1),
        ("1m", ["--fail-on", "certain"], 0),
    ],
)
def test_fail_on_decides_the_status_and_hides_nothing(as_script, size, flags, status):
    command = [sys.executable, "-I", "-S", "-"] if as_script else [*SHMHARNESS, "doctor"]
    found = doctor("true", *command, *flags, "--json", options=f"size={size}", input=build_script())
    assert (found["causes"], found["status"]) == (["shm-too-small"], status)


def test_a_leak_is_found_among_very_many_files():
    program = (
        "import os; [os.mknod(f'a{n}') for n in range(100_000)]; "
        "os.posix_fallocate(os.open('leak', os.O_CREAT | os.O_RDWR), 0, 9 << 20); "
        "[os.mknod(f'b{n}') for n in range(100_000)]"
    )
    found = doctor(f'{sys.executable} -c "{program}"', options="size=100m,nr_inodes=1m")
    assert (found["causes"], found["facts"]["files"][0]["name"]) == (["shm-leaked"], "leak")


def test_a_leak_is_found_where_dev_shm_has_no_size_and_counted_once():
    found = doctor("fallocate -l 256m a && ln a b", options="size=0")
    assert (found["causes"], found["facts"]["unheld_bytes"]) == (["shm-leaked"], 256 << 20)


def test_a_directory_that_cannot_be_listed_does_not_pass():
    unprivileged = "setpriv --bounding-set=-all --inh-caps=-all"
    found = doctor("mkdir in && fallocate -l 50m in/left && chmod 0 in", before=unprivileged)
    assert (found["causes"], found["status"]) == ([], 2)
    assert "'/dev/shm/in': Permission denied" in " ".join(found["facts"]["unchecked"])


def test_without_proc_it_does_not_pass():
    assert doctor("mount -t tmpfs none /proc")["status"] == 2


def test_a_need_does_not_pass_where_the_memory_limit_cannot_be_seen():
    found = doctor("true", *SHMHARNESS, "doctor", "--need", "1m", "--json")
    assert (found["causes"], found["status"]) == ([], 2)
    assert "the need: the memory limit is not known" in found["facts"]["unchecked"]


def test_odd_file_names_stay_off_the_console():
    name = r'"$(printf "\377\033]0;title\007\r")"'
    text = f"{' '.join(SHMHARNESS)} doctor"
    output = doctor(f"fallocate -l 50m {name}", then=text)["after"]
    assert "shm-leaked (likely)" in output
    assert output.replace("\n", "").isprintable()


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


def test_file_held_by_an_invisible_process_is_not_a_leak():
    found = doctor("fallocate -l 50m a && exec 5<a", before="unshare --pid --fork --mount-proc")
    assert (found["causes"], found["facts"]["files"][0]["held"]) == ([], "elsewhere")


def test_script_needs_no_package_and_gives_the_same_output():
    script = shmharness("doctor", "--script").stdout
    alone = doctor("true", sys.executable, "-I", "-S", "-", "--need", "1g", "--json", input=script)
    installed = doctor("true", *SHMHARNESS, "doctor", "--need", "1G", "--json")
    assert alone["findings"] == installed["findings"]
    assert alone["causes"] == ["shm-too-small"]


def test_a_python_built_without_memfd_create_still_passes():
    script = f"import os; vars(os).pop('memfd_create', None)\n{build_script()}"
    found = doctor("true", sys.executable, "-", "--json", input=script)
    assert (found["facts"]["memfd_trial"], found["status"]) == ("works", 0)


def test_script_is_valid_python_3_8():
    sources = re.findall(r"r'''(.*?)'''\)", build_script(), re.DOTALL)
    assert len(sources) == build_script().count("\nload('")
    for source in (build_script(), *sources):
        ast.parse(source, feature_version=(3, 8))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--need", "1Gi"], "is not a size"),
        (["web"], "--container web"),
        (["--container", "a", "--container", "b", "c"], "or of two"),
        (["--pod", ""], "NAMESPACE/NAME"),
        (["--pod", "a/b/c"], "NAMESPACE/NAME"),
        (["--pod", "a?watch=1"], "NAMESPACE/NAME"),
        (["--pod", "a", "--container", "b", "c"], "at most one --container"),
        (["--context", "a"], "--context needs --pod"),
        (["--script", "--json"], "after `python3 -`"),
        (["--script", "--fail-on", "likely"], "after `python3 -`"),
        (["--container", "a"], "none.sock does not answer (No such file or directory). Start"),
    ],
)
def test_bad_usage(arguments, words, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    done = shmharness("doctor", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


@pytest.mark.parametrize(
    ("variables", "flags", "platform"),
    [
        ({"AWS_EXECUTION_ENV": "AWS_ECS_FARGATE"}, [], "fargate"),
        ({"GITLAB_CI": "true", "KUBERNETES_SERVICE_HOST": "a"}, [], "gitlab-kubernetes"),
        ({"KUBERNETES_SERVICE_HOST": "a"}, ["--platform", "ecs"], "ecs"),
    ],
)
def test_the_platform_comes_from_the_environment_or_the_option(variables, flags, platform):
    script = shmharness("doctor", "--script").stdout
    command = [sys.executable, "-", "--json", *flags]
    done = subprocess.run(
        command, input=script, env=variables, capture_output=True, text=True, check=False
    )
    assert json.loads(done.stdout)["facts"]["platform"] == platform
