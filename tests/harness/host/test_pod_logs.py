"""The way of a container's output through its pod's volume, on a directory of this machine."""

import signal
import subprocess
import sys
import threading

import pytest

from shmharness.model import pod_logs
from shmharness.util import log_file
from support import ROOT, wait_until


@pytest.fixture(scope="module")
def wrapper(tmp_path_factory):
    program = tmp_path_factory.mktemp("wrapper") / "redirect-output"
    subprocess.run(["cc", "-o", program, ROOT / "docker/redirect_output.c"], check=True)
    return program


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.setattr(pod_logs, "LOGS", tmp_path)
    before = set(threading.enumerate())
    yield tmp_path
    (tmp_path / "main.done").touch()
    for thread in set(threading.enumerate()) - before:
        thread.join()


def sent(logs, role, *words, seconds=0):
    code = "import sys; from shmharness.model import pod_logs as p; p.LOGS = p.Path(sys.argv[1]); "
    code += f"p._SEND_SECONDS = {seconds}; sys.exit(p.send(*sys.argv[2:]))"
    command = [sys.executable, "-c", code, logs, role, *words]
    return subprocess.run(command, stdout=subprocess.PIPE, check=False)


def test_both_streams_are_kept_in_order_and_sent_from_an_offset(wrapper, logs):
    pod_logs.keep("main")
    line = "echo out; echo error >/dev/stderr; printf '\\377'; exit 3"
    assert subprocess.call([wrapper, logs / "main", "sh", "-c", line]) == 3
    assert sent(logs, "main").stdout == b"out\nerror\n\xff"
    rest, nothing = sent(logs, "main", "4"), sent(logs, "main", "11")
    assert (rest.stdout, rest.returncode) == (b"error\n\xff", 1)  # the host has to ask again
    assert (nothing.stdout, nothing.returncode) == (b"", 0)


def test_the_wrapper_changes_no_variable(wrapper, logs):
    pod_logs.keep("main")
    subprocess.run([wrapper, logs / "main", "env"], env={"a.b": "1"}, check=True)
    assert sent(logs, "main").stdout == b"a.b=1\n"


@pytest.mark.parametrize(("program", "status"), [("no-such-program", 127), ("/", 126)])
def test_a_program_that_cannot_start_has_a_shells_status(wrapper, logs, program, status):
    pod_logs.keep("main")
    assert subprocess.call([wrapper, logs / "main", program]) == status
    assert sent(logs, "main").stdout.startswith(f"cannot start {program}: ".encode())


def test_a_peer_may_start_before_the_helper_and_be_restarted(wrapper, logs):
    with subprocess.Popen([wrapper, logs / "peer", "echo", "first"]):
        wait_until((logs / "peer").exists)
        pod_logs.keep("main", "peer")
    for role, word in [("peer", "second"), ("main", "end")]:
        subprocess.run([wrapper, logs / role, "echo", word], check=True)
    assert sent(logs, "peer").stdout == b"first\nsecond\n"


def test_the_file_is_bounded(wrapper, logs, monkeypatch):
    monkeypatch.setattr(log_file, "HEAD_BYTES", 4)
    monkeypatch.setattr(log_file, "TAIL_BYTES", 7)
    pod_logs.keep("main")
    subprocess.run([wrapper, logs / "main", "seq", "100000"], check=True)
    wanted = b"1\n2\n\n[588884 bytes of output are left out here]\n100000\n"
    assert sent(logs, "main").stdout == wanted


def test_a_reader_that_the_host_has_left_does_not_stay(logs):
    assert sent(logs, "main", "0", seconds=1).returncode == -signal.SIGALRM
