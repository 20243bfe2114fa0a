"""`run --engine kubernetes`."""

import signal

import pytest

from support.cluster import BASE_IMAGE, NO_PYTHON_IMAGE, eventually
from support.cluster.runs import HELD

WRITE = """
import mmap, os, sys
open(os.environ["SHMHARNESS_OUT"] + "/kept", "w").write("from before the end")
with open("/dev/shm/data", "w+b") as file:
    os.unlink(file.name)
    file.truncate(size := int(sys.argv[1]) << 20)
    memory = mmap.mmap(file.fileno(), size)
    for at in range(0, size, mmap.PAGESIZE):
        memory[at] = 1
    __import__("time").sleep(1)
"""


def watched(runs, *words, **options):
    return runs.run("run", "--watcher-image", runs.cluster.image, *words, **options)


def test_a_small_volume_is_a_bus_error_with_a_fix_for_kubernetes(runs):
    runs.run("run", "--shm-size=8m,32m", "python3", "-c", WRITE, "20", status=1)
    small, large = runs.cells.values()
    assert (small.outcome, small.peak_bytes) == ("SIGBUS", 8 << 20)
    assert "emptyDir" in small.worst.outcome.findings[0].fix
    assert (large.verdict, large.peak_bytes) == ("pass", 20 << 20)


def test_files_come_back_after_an_oom_kill(runs):
    limits = ["--shm-size=1g", "--memory=64m"]
    watched(runs, *limits, "python3", "-c", WRITE, "64", image=BASE_IMAGE, status=1)
    assert (runs.cell.outcome, runs.cell.observed["shm_size"]) == ("OOM-killed", 64 << 20)
    assert runs.file("out/kept").read_text() == "from before the end"


def test_words_and_variables_arrive_unchanged_in_an_image_without_python(runs):
    text, line = "$(HOME) $$ 'a\"\nEND\n: é", 'printf %s "$1$WORDS" >"$SHMHARNESS_OUT/got"'
    watched(runs, "-e", "WORDS=$(A)", "sh", "-c", line, "-", text, image=NO_PYTHON_IMAGE)
    assert runs.file("out/got").read_text() == f"{text}$(A)"


@pytest.mark.parametrize("image", [BASE_IMAGE, NO_PYTHON_IMAGE])
def test_a_command_that_is_not_watched_never_passes(runs, image):
    runs.run("run", "echo", "hello", image=image, status=1)
    assert (runs.cell.verdict, runs.cell.outcome) == ("unknown", None)
    assert "was not watched" in runs.cell.headline
    assert runs.file("main.log").read_text() == "hello\n"


def test_a_missing_program_is_not_run(runs):
    runs.run("run", "no-such-program", status=2)
    assert 'cannot start the command: exec: "no-such-program"' in runs.cell.headline


def test_a_log_comes_back_whole_though_kubelet_rotates_it(runs):
    code = "import time\nfor n in range(30_000): print(f'{n:999}'); time.sleep(0.001)"
    runs.run("run", "python3", "-uc", f"{code}\nprint(end='no newline')")
    lines = runs.file("main.log").read_text().split("\n")
    assert lines.pop() == "no newline"
    assert list(map(int, lines)) == list(range(30_000))


def test_a_verbose_command_is_held_until_its_log_is_followed(runs):
    code = "import time\nfor n in range(15_000): print(f'{n:999}'); time.sleep(0.0002)"
    # The gate keeps the pod from starting until the harness has been stopped.
    pod = runs.write("pod.json", {"spec": {"schedulingGates": [{"name": "test"}]}})

    def open_gate(name):
        runs.kubectl(
            "patch", "pod", name, "--type=merge", '--patch={"spec":{"schedulingGates":[]}}'
        )

    def gated():
        pods = runs.objects("pods")
        return [each["metadata"]["name"] for each in pods if each["spec"].get("schedulingGates")]

    with runs.started("run", "--pod-template", pod, "python3", "-uc", code) as process:
        open_gate(eventually(gated)[0])  # the check of the image
        (name,) = eventually(gated)
        process.send_signal(signal.SIGSTOP)
        open_gate(name)
        runs.running_cell()
        states = ["exec", name, "--container=helper", "--", "sh", "-c", "cat /proc/*/status; true"]
        eventually(lambda: "T (stopped)" in runs.kubectl(*states))
        process.send_signal(signal.SIGCONT)
        assert process.wait() == 0
    assert list(map(int, runs.file("main.log").read_text().split())) == list(range(15_000))


def test_a_log_says_where_kubelet_skipped_files_for_a_stalled_harness(runs):
    # It prints for as long as three rotations take, and then waits.
    code = "import time\nfor n in range(80_000): print(f'{n:999}'); time.sleep(0.0005)"
    line = f'python3 -uc "$0"; touch /tmp/printed; {HELD}'
    with runs.started("run", "sh", "-c", line, code) as process:
        pod = runs.running_cell()

        def has(path):
            words = ["exec", pod, "--container=main", "--", "ls", path]
            return path in runs.kubectl(*words, status=None)

        eventually(
            lambda: "following" in runs.kubectl("exec", pod, "-chelper", "--", "ls", "/cell")
        )
        process.send_signal(signal.SIGSTOP)
        eventually(lambda: has("/tmp/printed"))
        process.send_signal(signal.SIGCONT)
        runs.release(pod)
        assert process.wait() == 0
    parts = runs.file("main.log").read_text().split("[output may be missing here")
    assert (parts[0].split()[0], parts[-1].split()[-1]) == ("0", "started")
    for part in parts:
        numbers = [int(word) for word in part.split() if word.isdigit()]
        assert numbers == list(range(numbers[0], numbers[-1] + 1))


def test_a_templates_user_is_also_the_helpers(runs):
    main = {"name": "main", "securityContext": {"runAsUser": 1000}}
    pod = runs.write("pod.json", {"spec": {"containers": [main]}})
    flags = ["--pod-template", pod, "--fault=kill-worker", "--fault-after=go"]
    runs.run("run", *flags, "sh", "-c", "sleep 1000 & echo go; wait $!; true")
    assert runs.cell.worst.outcome.faults[0].fired


def test_a_leak_and_a_hang_are_failures(runs):
    runs.run("run", "--timeout=5", "sh", "-c", "echo >/dev/shm/left; sleep 1000", status=1)
    assert [each.check for each in runs.cell.worst.outcome.problems] == ["hang", "leak"]


@pytest.mark.parametrize(
    ("fault", "line", "more"),
    [
        ("kill-worker", "sleep 1000 & echo go; wait $! || ! echo lost", ["--expect-error=lost"]),
        ("shm-fill", "echo go; until [ $(stat -f -c %a /dev/shm) = 0 ]; do sleep 0.1; done", []),
    ],
)
def test_a_fault_reaches_the_command(runs, fault, line, more):
    flags = ["--shm-size=128m", f"--fault={fault}", "--fault-after=go", *more]
    watched(runs, *flags, "sh", "-c", line, image=NO_PYTHON_IMAGE)
    assert runs.cell.worst.outcome.faults[0].fired


def test_a_server_is_driven_and_stopped(runs):
    server = "trap 'echo stopped; exit' TERM; touch /tmp/up; while :; do sleep 0.1; done"
    runs.run("run", "--ready=test -e /tmp/up", "--drive=echo load >&2", "sh", "-c", server)
    assert runs.file("drive.log").read_text() == "load\n"
    assert runs.file("main.log").read_text() == "stopped\n"
