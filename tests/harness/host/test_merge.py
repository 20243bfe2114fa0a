"""`shmharness merge`, and the sharding of the nightly tiers."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from shmharness.host import report
from shmharness.host.results import results_json
from shmharness.host.results.results_json import CellResult, Results, Run
from shmharness.model.cell import Cell, Conditions
from shmharness.model.outcome import Outcome
from support import ROOT, shmharness


def store(directory, shard, verdict="pass", name=None, logs=None):
    name = name or f"cell{shard[0]}"
    (directory / "cells" / name / "1").mkdir(parents=True)
    (directory / "cells" / name / "1/main.log").write_text(f"the log of {directory.name}")
    run = Run(1, Outcome.because(verdict, "c", "d"), folder=logs or f"cells/{name}/1")
    found = Results(
        engine="docker",
        engine_note="",
        matrix="m",
        started="now",
        seconds=1,
        shard=shard,
        cells=[CellResult.of(Cell(name, Conditions(), "uds"), [run])],
    )
    report.write_all(found, directory)
    return directory


def merge(tmp_path, *directories):
    done = shmharness("merge", *directories, "--out", tmp_path / "out", "--json")
    assert json.loads(done.stdout) == json.loads((tmp_path / "out/results.json").read_text())
    return done.returncode, results_json.read(tmp_path / "out")


def test_shards_and_pytest_tiers_become_one_report(tmp_path):
    (tmp_path / "tier").mkdir()
    (tmp_path / "tier/junit.xml").write_text('<s><testcase name="a"/></s>')
    directories = [store(tmp_path / str(index), (index, 2)) for index in (1, 2)]
    status, merged = merge(tmp_path, *directories, directories[0], tmp_path / "tier")
    assert (status, [cell.id for cell in merged.cells]) == (0, ["cell1", "cell2"])
    page = (tmp_path / "out/report.html").read_text()
    assert all(words in page for words in ("the log of 1", "the log of 2", "1 tests passed"))


def test_missing_shard_fails_every_report(tmp_path):
    status, merged = merge(tmp_path, *(store(tmp_path / str(i), (i, 3)) for i in (1, 3)))
    assert status == 1
    assert [part.name for part in merged.parts if part.verdict != "pass"] == ["m 2/3"]
    assert ElementTree.parse(tmp_path / "out/junit.xml").find("testsuite").get("errors") == "1"
    for name in ("report.html", "summary.md"):
        assert "1 of 3 parts failed or are missing" in (tmp_path / "out" / name).read_text()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("other", ""),
        ("results.json", '{"format": 1, "eng'),
        ("junit.xml", "<s"),
        ("junit.xml", "<s/>"),
        ("junit.xml", '<?xml version="1.0" encoding="none"?><s/>'),
        ("junit.xml", "<s>" * 9999 + "</s>" * 9999),
        ("junit.xml", '<s><testcase name="a"/><testcase time="0.000"/></s>'),
        ("junit.xml", '<s><testcase name="a"><skipped/></testcase></s>'),
    ],
    ids=lambda value: value[:40],
)
def test_part_that_left_nothing_usable_fails_and_loses_nothing(tmp_path, name, text):
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / name).write_text(text)
    status, merged = merge(tmp_path, store(tmp_path / "good", (1, 1)), tmp_path / "bad")
    assert (status, len(merged.cells)) == (1, 1)


@pytest.mark.parametrize("verdict", ["fail", "unknown", "not-run"])
def test_only_passes_pass(tmp_path, verdict):
    assert merge(tmp_path, store(tmp_path / "a", (1, 1), verdict))[0] == 1


def test_run_with_no_cell_does_not_pass(tmp_path):
    empty = results_json.read(store(tmp_path / "a", (1, 1))).model_copy(update={"cells": []})
    report.write_all(empty, tmp_path / "a")
    assert merge(tmp_path, tmp_path / "a")[0] == 1


def test_same_cell_twice_keeps_both_and_no_log_comes_from_outside(tmp_path):
    first, second = store(tmp_path / "a", (1, 1)), store(tmp_path / "b", (1, 1))
    outside = store(tmp_path / "c", (1, 1), name="cell1.2", logs="../a/cells/cell1/1")
    _, merged = merge(tmp_path, first, second, outside)
    assert [(cell.id, cell.runs[0].folder) for cell in merged.cells] == [
        ("cell1", "cells/cell1/1"),
        ("cell1.3", "cells/cell1.3/1"),
        ("cell1.2", ""),
    ]
    assert (tmp_path / "out/cells/cell1.3/1/main.log").read_text() == "the log of b"


def test_nightly_plan_has_every_shard_of_every_tier():
    line = subprocess.check_output([ROOT / "ci/nightly", "plan"], text=True)
    jobs = json.loads(line.removeprefix("matrix="))["include"]
    assert {job["python"] for job in jobs} == {"3.11", "3.12", "3.13"}
    shards = [job["job"].replace("-of", "").split("-") for job in jobs]
    counts = {tier: int(count) for tier, _, count in shards}
    tiers = {"grid", "faults", "slow", "torch", "mutants", "sanitize"}
    tiers |= {"image", "installs", "platforms", "examples"}
    tiers |= {"wakeups", "sizes", "mutation", "cure", "programs", "vllm", "kubernetes", "cluster"}
    assert counts.keys() == tiers
    assert shards == [
        [tier, str(i + 1), str(count)] for tier, count in counts.items() for i in range(count)
    ]


def test_shards_of_a_pytest_tier_cover_it_once():
    def collect(*arguments):
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "tests/mutants"]
        lines = subprocess.check_output([*command, *arguments], cwd=ROOT, text=True).splitlines()
        return sorted(line for line in lines if "::" in line)

    first, second = collect("--shard", "1/2"), collect("--shard", "2/2")
    assert first
    assert second
    assert sorted(first + second) == collect()
