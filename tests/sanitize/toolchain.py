"""Building programs over the C core with sanitizers, and running them and their fuzzers."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CORE = HERE.parent.parent / "shmtransport" / "_core"
_CHANNEL_SOURCES = sorted([*CORE.glob("*.c"), *CORE.glob("shm/*.c"), *CORE.glob("socket/*.c")])

SECONDS = int(os.environ.get("SANITIZE_SECONDS", "20"))
if SECONDS < 1:  # libFuzzer takes 0 to mean for ever
    raise pytest.UsageError("SANITIZE_SECONDS must be 1 or more")
SEED = 1
# Leaves time for the stress program's watchdog, whose report says more.
MAX_RUN_SECONDS = SECONDS + 120
TIME_LIMIT = pytest.mark.timeout(MAX_RUN_SECONDS + 120)

# Before version 18, ASan can deadlock in a child that was forked while another thread allocated.
LLVM = 19
CLANG = f"clang-{LLVM}"
ASAN_UBSAN = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
TSAN = ["-fsanitize=thread"]
_FLAGS = ["-std=c11", "-D_GNU_SOURCE", "-O2", "-g", "-fno-omit-frame-pointer", "-pthread"]
_WARNINGS = ["-Wall", "-Wextra", "-Werror"]
# Set in full, so that the caller's environment cannot turn a check off.
_SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=1:detect_stack_use_after_return=1",
    "LSAN_OPTIONS": "",
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": "halt_on_error=1",
}


def require_clang():
    if not shutil.which(CLANG):
        pytest.fail(f"{CLANG} is missing: install that Debian package", pytrace=False)


def build(program, sources, flags, wrapped=()):
    """Link the sources with the core. Calls of a `wrapped` function go to `__wrap_` + its name."""
    require_clang()
    wraps = [f"-Wl,--wrap={name}" for name in wrapped]
    sources = [*sources, *_CHANNEL_SOURCES]
    command = [CLANG, *_FLAGS, *_WARNINGS, *flags, *wraps, f"-I{CORE}", *sources, "-o", program]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        no_runtime = "libclang_rt" in done.stderr or "sanitizer/" in done.stderr
        advice = f"install libclang-rt-{LLVM}-dev" if no_runtime else "the build failed"
        pytest.fail(f"{advice}:\n{done.stderr}", pytrace=False)
    return program


def run(*command):
    words = [str(word) for word in command]
    done = subprocess.run(
        words,
        env=os.environ | _SANITIZER_OPTIONS,
        capture_output=True,
        errors="replace",
        timeout=MAX_RUN_SECONDS,
        check=False,
    )
    if done.returncode:
        report = re.sub(r"(?m)^#\d+\t.*\n", "", done.stdout + done.stderr)  # libFuzzer's progress
        pytest.fail(f"{' '.join(words)} exited with {done.returncode}:\n{report}", pytrace=False)
    return done


def fuzz(command, directory, *, max_input_bytes, seeds=()):
    """Return how many inputs ran, and the outcomes that the target says they reached.

    An input that fails is left in `directory`. Give it to the same command to run it again.
    """
    corpus = directory / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    log = run(
        *command,
        f"-seed={SEED}",
        f"-max_total_time={SECONDS}",
        f"-max_len={max_input_bytes}",
        "-timeout=20",
        f"-artifact_prefix={directory}/",
        corpus,
    ).stderr
    inputs = int(re.search(r"(?m)^Done (\d+) runs", log)[1])
    print(f"{inputs} inputs in {SECONDS} s")
    return inputs, set(re.findall(r"(?m)^reached: (.+)$", log))
