"""Runs the suite under pytest, and turns its report into a verdict."""

import os
from pathlib import Path
from xml.etree import ElementTree

from shmharness.inside.stage import Stage
from shmharness.outcome import Facts, Outcome, Problem

JOB_VARIABLE, FOLDER_VARIABLE = "SHMHARNESS_JOB", "SHMHARNESS_FOLDER"
_HERE = Path(__file__).parent
_TEST_SECONDS = 180


def _has_room_for_workers(stage: Stage, facts: Facts) -> bool:
    """Two workers' rings must not squeeze each other, or what is selected would be a race."""
    return (
        min(facts.cpu_count, facts.cpu_quota or facts.cpu_count) >= 2
        and (facts.memory_limit or 1 << 30) >= 1 << 30
        and (facts.shm_free or 0) >= 64 << 20
        and stage.cell.expect != "none"
    )


def run_suite(stage: Stage, found: Outcome) -> None:
    scratch = stage.folder / "scratch"
    scratch.mkdir()
    os.environ.update(
        {
            JOB_VARIABLE: stage.job.to_json(),
            FOLDER_VARIABLE: str(stage.folder),
            "TMPDIR": str(scratch),
            "HYPOTHESIS_STORAGE_DIRECTORY": str(scratch),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
    )
    os.chdir(_HERE)
    import pytest

    report = stage.folder / "pytest.xml"
    refusal = _HERE / "test_refusal.py"
    arguments = (
        [str(refusal)] if stage.cell.expect == "none" else [str(_HERE), f"--ignore={refusal}"]
    )
    arguments += [
        "-c",
        os.devnull,
        f"--rootdir={_HERE}",
        f"--confcutdir={_HERE}",
        "-v",
        "--tb=short",
    ]
    arguments += [f"--junitxml={report}"]
    arguments += ["-p", "no:cacheprovider", "-p", "pytest_timeout", f"--timeout={_TEST_SECONDS}"]
    # It would make a folder of mode 700, which a harness that is another user could not remove.
    arguments += ["-p", "no:tmpdir"]
    if _has_room_for_workers(stage, found.containers[0]):
        arguments += ["-p", "xdist.plugin", "-n", "2", "--dist=worksteal"]
    status = pytest.main(arguments)

    found.tests_passed, found.problems = read_report(report.read_text())
    if not found.problems and (status or not found.tests_passed):
        found.problems.append(Problem("suite", f"pytest ended with status {int(status)}"))
    if leaked := stage.leaked_files():
        found.problems.append(Problem("leaked-file", f"left in /dev/shm: {sorted(leaked)}"))
    found.verdict = "fail" if found.problems else "pass"


def read_report(xml: str) -> tuple[int, list[Problem]]:
    """Count the passes. Anything else is a problem, a skip included."""
    passed, problems = 0, []
    for case in ElementTree.fromstring(xml).iter("testcase"):
        bad = [part for part in case if part.tag in ("failure", "error", "skipped")]
        passed += not bad
        problems += [
            Problem(case.attrib["name"].partition("[")[0], f"{part.tag}: {part.get('message')}")
            for part in bad
        ]
    return passed, problems
