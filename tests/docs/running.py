"""Carrying a plan out in a scratch directory."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import shmharness
from support import ROOT

_FILES = Path(__file__).with_name("files")


def carry_out(plan, directory, programs, request, variables=os.environ, before=()):
    """`programs` is the bin directory of the Python environment that the reader has activated.

    Each command runs with these `variables`, under the command `before`.
    """
    shutil.copytree(_FILES, directory, dirs_exist_ok=True)
    for name, text in plan.files.items():
        (directory / name).write_text(text)
    environment = variables | {
        "PATH": f"{programs}:{variables['PATH']}",
        "COLUMNS": "200",
        "GITHUB_STEP_SUMMARY": "/dev/stdout",
        "GLOO_SOCKET_IFNAME": "lo",
        "TP_SOCKET_IFNAME": "lo",
        "EXAMPLES": str(ROOT / "examples"),
        "HARNESS": shmharness.__path__[0],
    }
    if any(step.docker for step in plan.steps):
        environment |= request.getfixturevalue("containers")

    def run(command, status=0):
        shell = [*before, "bash", "-e", "-o", "pipefail", "-c", command]
        done = subprocess.run(
            shell,
            cwd=directory,
            env=environment,
            input="",
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == status, f"$ {command}\n{done.stdout}{done.stderr}"
        return done

    for command in dict.fromkeys(step.set_up for step in plan.steps if step.set_up):
        run(command)
    output = ""
    for step in plan.steps:
        if step.run_by:
            assert is_run_by(step.run_by, step.command), f"{step.run_by} lacks {step.command}"
            continue
        done = run(step.command, step.status)
        assert "Traceback" not in done.stderr, done.stderr
        assert shows(step.prints, done.stdout), f"$ {step.command}\n{done.stdout}"
        output += done.stdout
    assert shows(plan.shown, output), f"the page shows\n{plan.shown}\nbut it prints\n{output}"
    assert plan.whole_output in (None, output), f"it prints\n{output}"


def shows(shown, output):
    """However its lines are wrapped. `...` stands for anything."""
    parts = [re.escape(" ".join(part.split())) for part in shown.split("...")]
    return bool(re.search(".*".join(parts), " ".join(output.split())))


def is_run_by(pattern, command):
    """Whether one of these files has that command: whole, and not in a comment."""
    lines = [line for file in ROOT.glob(pattern) for line in file.read_text().splitlines()]
    whole = rf"^[^#]*(?<![\w/]){re.escape(command)}( -- .*| ;;| job .*)?$"
    return any(re.search(whole, line) for line in lines)
