"""Logs come back whole from the engine `kubernetes`, or else the result says that they may not."""

import signal
import time

from shmharness.util.log_file import HEAD_BYTES, TAIL_BYTES
from support.cluster import NO_PYTHON_IMAGE, NO_SHELL_IMAGE, eventually
from support.cluster.runs import HELD

COUNT = 30_000
BURST = f"seq -f %999.0f {COUNT}"  # three times what kubelet keeps
MISSING = "output may be missing from the log"


def theirs(runs, *words):
    return ["run", "--watcher-image", runs.cluster.image, *words]


def numbers(text):
    return [int(word) for word in text.split() if word.isdigit()]


def volume_of(runs, pod):
    """The cell's volume, in its node's directory."""
    uid = runs.cluster.get("pod", pod, "--namespace", runs.namespace)["metadata"]["uid"]
    (volume,) = runs.cluster.home.glob(f"*/kubelet/pods/{uid}/volumes/*/shmharness-cell")
    return volume


def test_a_burst_comes_back_whole_from_an_image_without_a_shell(runs):
    runs.run(*theirs(runs, "--docker=entrypoint=seq", "3000000"), image=NO_SHELL_IMAGE)
    assert numbers(runs.file("main.log").read_text()) == list(range(1, 3_000_001))
    assert runs.cell.warnings == []


def test_what_is_printed_while_the_api_server_is_down_comes_back_whole(runs):
    with runs.started("run", "--live", "sh", "-c", f"{HELD}; {BURST}; printf end") as process:
        assert any("| started" in line for line in process.stdout)
        volume = volume_of(runs, runs.running_cell())
        with runs.cluster.api_server_down():
            (volume / "out/end").touch()
            eventually((volume / "logs/main.done").exists)
        shown = process.stdout.read()
        assert process.wait() == 0, shown[-2000:]
    lines = "".join(f"{number:999}\n" for number in range(1, COUNT + 1))
    assert runs.file("main.log").read_text() == f"started\n{lines}end"
    assert (runs.cell.warnings, "| end" in shown) == ([], True)


def test_an_endless_command_has_a_bounded_log(runs):
    line = f"yes | head -c {2 * HEAD_BYTES}; exec yes"
    runs.run("run", "--timeout=20", "sh", "-c", line, status=1)
    assert (runs.cell.outcome, runs.cell.warnings) == ("hang", [])
    assert 0 < runs.file("main.log").stat().st_size - HEAD_BYTES - TAIL_BYTES < 100


def test_a_verbose_adapter_has_whole_logs_in_both_containers(runs):
    code = "from shmharness.container.adapters.unix_socket import *\n"
    adapter = runs.write("mine.py", f"{code}import os; os.system('{BURST}')")
    runs.run("conform", adapter, "--only=fault-container-kill")
    burst = list(range(1, COUNT + 1))
    assert numbers(runs.file("main.log").read_text()) == burst
    peers = numbers(runs.file("peer.log").read_text())
    assert peers[: 2 * COUNT] == 2 * burst  # once for each start


def test_kubelets_log_is_known_to_be_whole_if_it_was_not_rotated(runs):
    line = f"{HELD}; head -c 20M /dev/zero >/tmp/file; seq 50000"
    line += f"; rm /cell/out/end; {HELD}"  # until containerd has caught up
    with runs.started(*theirs(runs, "sh", "-c", line), image=NO_PYTHON_IMAGE) as process:
        runs.release(pod := runs.running_cell())
        eventually(lambda: runs.kubectl("logs", pod, "-cmain").endswith("50000\nstarted\n"))
        runs.release(pod)
        assert process.wait() == 0
    assert numbers(runs.file("main.log").read_text()) == list(range(1, 50_001))
    assert runs.cell.warnings == []


def wait_for_rotation(runs, pod):
    """Wait until kubelet no longer serves the line `first`."""
    eventually(lambda: "printed" in runs.kubectl("exec", pod, "-cmain", "--", "ls", "/tmp"))
    eventually(lambda: runs.kubectl("logs", pod, "--limit-bytes=5", "-cmain") != "first")


def assert_gap_is_admitted(runs):
    (warning,) = runs.cell.warnings
    assert warning.startswith(MISSING)
    assert runs.file("main.log").read_text().endswith(f"\n[{warning}]\n")
    assert MISSING not in runs.cell.worst.outcome.last_line


def test_a_rotation_of_kubelets_log_is_admitted(runs):
    line = f"echo first; {HELD}; rm /cell/out/end; {BURST}; touch /tmp/printed; {HELD}"
    with runs.started(*theirs(runs, "sh", "-c", line), image=NO_PYTHON_IMAGE) as process:
        runs.release(pod := runs.running_cell())
        wait_for_rotation(runs, pod)
        runs.release(pod)
        assert process.wait() == 0
    assert_gap_is_admitted(runs)


def test_a_runtime_that_was_behind_at_the_exit_is_admitted(runs):
    line = f"{HELD}; echo last; touch /cell/out/ended"
    with runs.started(*theirs(runs, "sh", "-c", line), image=NO_PYTHON_IMAGE) as process:
        volume = volume_of(runs, pod := runs.running_cell())
        eventually(lambda: runs.kubectl("logs", pod, "-cmain"))
        with runs.cluster.runtime_stopped(volume.relative_to(runs.cluster.home).parts[0]):
            (volume / "out/end").touch()
            eventually((volume / "out/ended").exists)
            time.sleep(6)  # the delay that is under test
        assert process.wait() == 0
    assert_gap_is_admitted(runs)


def test_a_lost_start_is_admitted_and_fires_no_fault(runs):
    # The gate keeps the pod from starting until the harness has been stopped.
    template = runs.write("pod.json", {"spec": {"schedulingGates": [{"name": "test"}]}})
    line = f"echo first; {BURST}; touch /tmp/printed; {HELD}; echo last"
    flags = ["--pod-template", template, "--fault=shm-fill", "--fault-after=first"]

    def open_gate(name):
        patch = '--patch={"spec":{"schedulingGates":[]}}'
        runs.kubectl("patch", "pod", name, "--type=merge", patch)

    def gated():
        pods = runs.objects("pods")
        return [each["metadata"]["name"] for each in pods if each["spec"].get("schedulingGates")]

    with runs.started(*theirs(runs, *flags, "sh", "-c", line), image=NO_PYTHON_IMAGE) as process:
        open_gate(eventually(gated)[0])  # the check of the image
        (pod,) = eventually(gated)
        process.send_signal(signal.SIGSTOP)
        open_gate(pod)
        wait_for_rotation(runs, runs.running_cell())
        runs.release(pod)
        process.send_signal(signal.SIGCONT)
        assert process.wait() == 1
    assert (runs.cell.verdict, runs.cell.worst.outcome.last_line) == ("unknown", "last")
    assert_gap_is_admitted(runs)
