"""`run --engine kubernetes`."""

import pytest

from support.cluster import BASE_IMAGE, NO_PYTHON_IMAGE, NO_SHELL_IMAGE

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
    assert runs.file("main.log").read_text().startswith("hello\n\n[output may be missing")


@pytest.mark.parametrize(
    ("image", "words"),
    [
        (None, "cannot start no-such-program: No such file"),
        (BASE_IMAGE, 'cannot start the command: exec: "no-such-program"'),
    ],
)
def test_a_missing_program_is_not_run(runs, image, words):
    watched(runs, "no-such-program", image=image, status=2)
    assert words in runs.cell.headline


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        ([], "entry\n"),
        (["echo", "a"], "entry echo a\n"),
        (["--docker=entrypoint=", "echo", "a"], "a\n"),
    ],
)
def test_a_command_follows_the_entrypoint_unless_that_is_removed(runs, words, printed):
    watched(runs, *words, image=NO_SHELL_IMAGE)
    assert (runs.file("main.log").read_text(), runs.cell.warnings) == (printed, [])


@pytest.mark.parametrize("image", [None, NO_PYTHON_IMAGE])
def test_the_manifest_in_the_report_runs_a_command_that_ends_at_once(runs, image):
    watched(runs, "expr", "700000", "+", "11", image=image)
    assert "700011\n" in runs.cluster.run("sh", "-ec", "\n".join(runs.cell.worst.commands)).stdout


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
