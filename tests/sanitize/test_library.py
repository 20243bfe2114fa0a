"""Runs the library's own tests with the extension and the RPC plugin under ASan and UBSan."""

import platform
import re
import shlex
import subprocess

import pytest
from sanitize.toolchain import ASAN_UBSAN, CLANG, LLVM, require_clang

from support import ROOT
from support.builds import Builder, run_tests

LIBRARY_TESTS = ROOT / "tests" / "library"
PARTS = sorted({path.parent for path in LIBRARY_TESTS.glob("*/test_*.py")})
PARTS += sorted(LIBRARY_TESTS.glob("test_*.py"))
FLAGS = [*ASAN_UBSAN, "-shared-libasan", "-g", "-fno-omit-frame-pointer"]

# Tests that a sanitizer makes impossible, and why.
LEFT_OUT = {
    "test_message_too_large_to_hold_still_gives_its_size": "ASan cannot run under `ulimit -v`",
    "test_thousand_clients_at_once": "it measures memory, which ASan multiplies",
}

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    require_clang()
    return Builder(tmp_path_factory.mktemp("objects"), [CLANG, "-O1", *FLAGS])


def library_path(name):
    return subprocess.check_output([CLANG, f"-print-file-name={name}"], text=True).strip()


def with_plugin_frames(report, cache):
    """The plugin is loaded through /proc/self/fd, where ASan's symbolizer cannot find it."""

    def describe(frame):
        command = [f"llvm-symbolizer-{LLVM}", "--pretty-print", f"--obj={next(cache.glob('*.so'))}"]
        return subprocess.check_output([*command, frame[1]], text=True).strip()

    return re.sub(r"\(/proc/self/fd/\d+\+(0x\w+)\)", describe, report)


def run_sanitized(directory, *arguments):
    """Return pytest's result, and the reports of all its processes.

    Reports go to files, because many tests expect a child to die, or never look at how it ended.
    """
    reports = directory / "reports"
    reports.mkdir()
    log = f"log_path={reports}/process"
    # Python is not built with ASan, so its runtime has to be loaded first. That looks up the C++
    # library's functions as it starts, and so needs that library too.
    preloaded = [f"libclang_rt.asan-{platform.machine()}.so", "libstdc++.so"]
    environment = {
        "LD_PRELOAD": " ".join(map(library_path, preloaded)),
        # Python and torch do not free everything at exit.
        "ASAN_OPTIONS": f"{log}:detect_leaks=0:allocator_may_return_null=1",
        "UBSAN_OPTIONS": f"{log}:print_stacktrace=1",
        "PYTHONMALLOC": "malloc",  # or else ASan would not see the bounds of small objects
        "TEST_SLOWDOWN": "5",
        "CXX": shlex.join([f"clang++-{LLVM}", *FLAGS]),
        "SHMTRANSPORT_CACHE": str(directory / "plugin"),
    }
    chosen = f"not ({' or '.join(LEFT_OUT)})"
    done = run_tests(directory, "--timeout=600", "-k", chosen, *arguments, environment=environment)
    text = "\n".join(path.read_text(errors="replace") for path in reports.iterdir())
    return done, with_plugin_frames(text, directory / "plugin")


@pytest.mark.parametrize("part", PARTS, ids=lambda path: path.name)
def test_tests_pass_and_no_process_reports(part, builder, tmp_path):
    done, reports = run_sanitized(builder.build(tmp_path), part)
    if reports or done.returncode:
        pytest.fail(f"{reports}\n{done.stdout}\nIt exited with {done.returncode}.", pytrace=False)
    print(done.stdout.splitlines()[-1])


IGNORES_ITS_CHILD = """
import subprocess

from support import script

def test_that_passes_however_its_child_ends():
    source = '''
        with shmtransport.listen(f"unix://@test-{os.urandom(8).hex()}") as listener:
            with shmtransport.connect(listener.address) as near, listener.accept() as far:
                near.send_object(1)
                far.recv_object()
    '''
    subprocess.run(script(source), stderr=subprocess.DEVNULL, check=False)
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "error"),
    [
        ("send.c", "wanted, sizeof *parts)", "wanted, sizeof *parts - 1)", "heap-buffer-overflow"),
        ("blocking.c", "< 0 ? NO_DEADLINE :", "< 0 ? now + NO_DEADLINE :", "integer overflow"),
    ],
    ids=["asan", "ubsan"],
)
def test_overflow_in_the_binding_is_reported_from_a_child(file, old, new, error, builder, tmp_path):
    builder.build(tmp_path, [{"file": f"_core/binding/{file}", "old": old, "new": new}])
    (tmp_path / "test_child.py").write_text(IGNORES_ITS_CHILD)
    done, reports = run_sanitized(tmp_path, "test_child.py")
    assert done.returncode == 0, done.stdout
    assert error in reports
    assert f"binding/{file}" in reports


def test_overflow_in_the_plugin_is_reported(builder, tmp_path):
    edit = {
        "file": "pytorch/_rpc/tensorpipe/frames.cpp",
        "old": "data = storage.data();",
        "new": "data = storage.data(); if (length > 100) data[storage.capacity() + 1] = 0;",
    }
    test = "pytorch/test_rpc.py::test_a_fallback_is_logged_once_with_its_reason[shm-memfd]"
    _, reports = run_sanitized(builder.build(tmp_path, [edit]), LIBRARY_TESTS / test)
    assert "heap-buffer-overflow" in reports
    assert "frames.cpp" in reports
