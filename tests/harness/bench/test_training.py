"""`shmharness bench training`."""

import json

import pytest

from shmharness.bench.results import GLOO, OURS, BenchmarkResult, Case, CaseResult
from shmharness.bench.summary import summarise
from support import shmharness


def test_every_case_is_measured_and_checked():
    done = shmharness("bench", "training", "--rounds", 1, "--seconds", 0, "--json")
    assert done.returncode == 0, done.stderr
    cases = json.loads(done.stdout)["cases"]
    assert len(cases) == 6
    for case in cases:
        assert case["peers"][0]["peer"] == "Gloo"
        assert min(case["ours"], *(baseline["figure"] for baseline in case["peers"])) > 0


def test_the_share_removed_is_of_the_time_above_the_floor():
    seconds = {OURS: [3.0], GLOO: [12.0], "none": [2.0]}
    case = Case("step", "latency", 0, 1, tuple(seconds), floor="none")
    (summary,) = summarise("training", BenchmarkResult([CaseResult(case, seconds)], {}, {}))[
        "cases"
    ]
    assert [each.get("removed") for each in summary["peers"]] == [pytest.approx(0.9), None]
