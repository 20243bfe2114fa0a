"""Without Docker, a command gets what Docker would give it, and no more."""

import json
import os
import subprocess

import pytest

from shmharness.util import log_file
from support import SHMHARNESS, in_namespaces, shmharness

RUN = ["run", "--engine", "namespaces"]
AS_A_USER = ["unshare", "--map-user=1000", "--map-group=1000"]


def log_in(directory):
    (log,) = directory.glob("shmharness-results/cells/*/1/main.log")
    return log


def test_it_gets_only_the_variables_that_are_passed(tmp_path):
    environment = os.environ | {"KEPT_BACK": "no", "PASSED": "yes"}
    options = ["-e", "PASSED", "-e", "GIVEN=a b", "-e", "PYTHONHOME=/absent"]
    script = "env; cat /proc/*/environ"
    done = shmharness(*RUN, *options, "sh", "-c", script, cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stdout
    printed = log_in(tmp_path).read_text()
    assert {"PASSED=yes", "GIVEN=a b", "PYTHONHOME=/absent"} <= set(printed.splitlines())
    assert "KEPT_BACK" not in printed


@pytest.mark.parametrize("user", [[], AS_A_USER], ids=["the caller", "an ordinary user"])
def test_it_writes_only_its_own_directory_and_sees_only_what_it_names(tmp_path, user):
    project, library, private = (tmp_path / name for name in ("project", "my lib", "private"))
    for directory in (project, library, library / "mounted", private):
        directory.mkdir()
        (directory / "file").touch()
    script = """
        mount -o remount,rw,bind "$1"
        for directory in . /tmp "$1" "$1/mounted" "$2"; do
            [ -d "$directory" ] || { echo hidden; continue; }
            touch "$directory/made" && echo writable || echo read-only
        done 2> /dev/null
        [ -w /proc/sys/kernel/hostname ] || echo read-only
    """
    host = in_namespaces(f"mount -t tmpfs -o nosuid tmpfs '{library}/mounted'")
    command = [*host, *user, *SHMHARNESS, *RUN, "sh", "-c", script, "sh", library, private]
    environment = os.environ | {"PYTHONPATH": str(library)}
    subprocess.run(command, cwd=project, env=environment, check=True)
    found = log_in(project).read_text().split()[-6:]
    assert found == ["writable", "writable", "read-only", "read-only", "hidden", "read-only"]
    assert list(tmp_path.rglob("made")) == [project / "made"]


def test_no_ipc_takes_away_only_dev_shm(tmp_path):
    script = """set -e
        echo one; echo two > /dev/stdout; cat <(echo three); test ! -e /dev/shm
        python -c 'import os, socket; os.openpty(); socket.gethostbyname("localhost")'
    """
    done = shmharness(*RUN, "--ipc", "none", "bash", "-c", script, cwd=tmp_path)
    assert (done.returncode, log_in(tmp_path).read_text()) == (0, "one\ntwo\nthree\n")


def test_its_log_is_capped(tmp_path):
    kept = log_file.HEAD_BYTES + log_file.TAIL_BYTES
    script = f"head -c {kept + 100} /dev/zero; echo; echo the end"
    done = shmharness(*RUN, "--json", "sh", "-c", script, cwd=tmp_path)
    content = log_in(tmp_path).read_bytes()
    log_in(tmp_path).unlink()
    assert content.strip(b"\0").startswith(b"\n[109 bytes of output are left out here]")
    assert json.loads(done.stdout)["cells"][0]["runs"][0]["outcome"]["last_line"] == "the end"


def test_reported_line_runs_the_command_with_the_shells_variables(tmp_path):
    done = shmharness(*RUN, "--json", "-e", "WORD=first", "printenv", "WORD", cwd=tmp_path)
    (line,) = json.loads(done.stdout)["cells"][0]["runs"][0]["commands"]
    environment = os.environ | {"WORD": "second", "TMPDIR": str(tmp_path)}
    assert subprocess.check_output(["sh", "-c", line], env=environment) == b"second\n"


def test_it_uses_the_machines_devices_and_cannot_change_them(tmp_path):
    script = "echo gone > /dev/null && head -c 3 /dev/zero && ! touch -c /dev/null 2> /dev/null"
    done = shmharness(*RUN, "sh", "-c", script, cwd=tmp_path)
    assert (done.returncode, log_in(tmp_path).read_text()) == (0, "\0\0\0")


def test_read_only_directory_that_it_leaves_in_tmp_is_removed(tmp_path):
    script = "mkdir -p /tmp/cache/module && chmod 555 /tmp/cache"
    command = [*AS_A_USER, *SHMHARNESS, *RUN, "sh", "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("script", "causes"),
    [
        ("echo 'ValueError: a mistake of its own'; exit 1", []),
        ("echo 'no shared memory here'; exit 1", ["shm-unavailable"]),
        ("exit 1", ["shm-unavailable"]),
    ],
)
def test_a_setting_is_not_blamed_for_an_unrelated_error(tmp_path, script, causes):
    done = shmharness(*RUN, "--ipc", "none", "--json", "sh", "-c", script, cwd=tmp_path)
    (cell,) = json.loads(done.stdout)["cells"]
    assert [each["cause"] for each in cell["runs"][0]["outcome"]["findings"]] == causes
