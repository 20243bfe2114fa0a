"""How the results of PyTorch's suites become a verdict, and a sample of each suite in Docker."""

import json
from types import SimpleNamespace

import pytest

from shmharness.container.suites.pytorch import common, distributed, rpc, traffic
from shmharness.container.suites.pytorch.known_flaky import CRASHED
from shmharness.container.suites.pytorch.traffic import Traffic
from shmharness.host.matrix import loader
from shmharness.host.results.results_json import CellResult, Run
from shmharness.model.cell import Cell, Conditions
from shmharness.model.outcome import CaseResult, Outcome
from shmharness.util.errors import CannotRunError
from support import shmharness

SAMPLE = """
format = 1

[[group]]
name = "sample"
suite = "rpc"
shm_size = "64k"
memfd = "denied"
expect = "shm-posix"
tests = '''
test_nested_rref_stress or test_backward_simple_script_call or test_rpc_return_rref
or test_dist_optim_exception_on_constructor or test_torchscript_functions_not_supported
or test_set_and_get_num_worker_threads or test_send_to_rank_sparse
or test_dynamic_rpc_existing_rank_can_communicate_with_new_rank
'''
"""


def test_a_sample_of_pytorchs_suite_passes_in_docker(engine, tmp_path):
    (tmp_path / "m.toml").write_text(SAMPLE)
    done = shmharness(
        "matrix", tmp_path / "m.toml", "--out", tmp_path, "--json", env=engine.environment
    )
    assert done.returncode == 0, done.stderr
    outcome = json.loads(done.stdout)["cells"][0]["runs"][0]["outcome"]
    assert outcome["tests_passed"] == outcome["tests_with_traffic"] == 10
    assert len(outcome["tests_skipped"]) == 1
    assert outcome["bytes_by_transport"].keys() == {"shm-posix", "uds"}
    assert "1 skipped by PyTorch" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([("a", True, {"shm-memfd": 5}), ("b", False, {})], []),
        ([("a", True, {"shm-memfd": 5}), ("a", True, {})], []),
        ([("a", True, {"shm-memfd": 5, "uds": 3})], ["3 bytes went over uds"]),
        ([("a", True, {"shm-memfd": 5}), ("b", True, {})], ["no bytes were counted in b"]),
        ([], ["shm-memfd carried nothing"]),
    ],
)
def test_traffic_has_to_be_on_the_named_transport(records, expected):
    outcome = Outcome("fail")
    traffic.check(
        Cell("c", Conditions(), "shm-memfd"), [Traffic(*each) for each in records], outcome
    )
    assert [problem.detail for problem in outcome.problems] == expected


@pytest.mark.parametrize(
    ("name", "statuses", "verdict", "retries"),
    [
        ("test_ddp_comparison_uneven_inputs", ["failure", "passed"], "pass", 1),
        ("test_ddp_comparison_uneven_inputs", ["failure"] * 3, "fail", 2),
        ("test_ddp_comparison_uneven_inputs", ["crash"], "fail", 0),
        ("test_add", ["failure"], "fail", 0),
        ("test_add", ["skipped"], "fail", 0),
    ],
)
def test_only_known_flaky_tests_are_retried_and_retries_are_reported(
    monkeypatch, tmp_path, name, statuses, verdict, retries
):
    ways = {"crash": ("failure", f"AssertionError: {CRASHED}")}
    reports = [
        [CaseResult("Group", name, *ways.get(status, (status, "why")))] for status in statuses
    ]
    monkeypatch.setattr(common, "run_pytest", lambda *_, **__: (reports.pop(0), []))
    monkeypatch.setattr(common, "prepare", lambda _: tmp_path / "scratch")
    monkeypatch.setattr(common.os, "environ", {})
    traffic.record(tmp_path, Traffic(name, True, {"uds": 1}))
    cell = Cell("c", Conditions(), "uds", suite="rpc", tests=name)
    outcome = Outcome("fail", containers=[SimpleNamespace(usable_cpus=1, shm_size=0)])
    rpc.run_rpc_suite(SimpleNamespace(cell=cell, directory=tmp_path, leaks=list), outcome)
    assert (outcome.verdict, reports) == (verdict, [])
    warnings = CellResult.of(cell, [Run(1, outcome)]).warnings
    assert [each.partition(":")[0] for each in warnings] == [f"retried Group.{name}"] * retries


DISTRIBUTED_SAMPLE = """
format = 1

[[group]]
name = "sample"
suite = "distributed"
transport = "shm-posix"
tests = "test_all_reduce_group_max or test_all_to_all_group or test_all_gather_object_subgroup"
"""


def test_a_sample_of_the_backend_suite_passes_in_docker(engine, tmp_path):
    (tmp_path / "m.toml").write_text(DISTRIBUTED_SAMPLE)
    done = shmharness(
        "matrix", tmp_path / "m.toml", "--out", tmp_path, "--json", env=engine.environment
    )
    assert done.returncode == 0, done.stderr
    outcome = json.loads(done.stdout)["cells"][0]["runs"][0]["outcome"]
    assert (outcome["tests_passed"], len(outcome["tests_skipped"])) == (3, 1)
    assert outcome["bytes_by_transport"].keys() == {"shm-posix"}


@pytest.mark.parametrize(
    ("status", "message", "sent", "tests", "checks"),
    [
        ("passed", "", {"uds": 0}, "test", []),
        ("skipped", "Need at least 2 CUDA devices", {}, "test", []),
        ("skipped", f"{distributed.SKIP_PREFIX}NCCL only", {}, "test", []),
        ("skipped", "Test skipped at subprocess level", {}, "test", ["second"]),
        ("failure", "wrong sum", {"uds": 1}, "test", ["second"]),
        ("passed", "", {}, "test", ["traffic"]),
        ("passed", "", {"uds": 1, "gloo": 1}, "test", ["traffic"]),
        ("passed", "", {"uds": 1}, "", ["suite"]),
    ],
)
def test_the_backend_suite_fails_on_unexpected_skips_and_transports(
    monkeypatch, tmp_path, status, message, sent, tests, checks
):
    cases = [
        CaseResult("Group", "first", "passed", ""),
        CaseResult("Group", "second", status, message),
    ]
    monkeypatch.setattr(common, "run_pytest", lambda *_, **__: (cases, []))
    monkeypatch.setattr(common, "prepare", lambda _: tmp_path / "scratch")
    monkeypatch.setattr(common.os, "environ", {})
    traffic.record(tmp_path, Traffic("first", False, {"uds": 1}))
    traffic.record(tmp_path, Traffic("second", False, sent))
    cell = Cell("c", Conditions(), "uds", suite="distributed", tests=tests)
    outcome = Outcome("fail", containers=[SimpleNamespace(usable_cpus=1)])
    distributed.run_distributed_suite(
        SimpleNamespace(cell=cell, directory=tmp_path, leaks=list), outcome
    )
    assert [problem.check for problem in outcome.problems] == checks
    assert outcome.verdict == ("fail" if checks else "pass")
    assert outcome.tests_passed == 1 + (status == "passed")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ('transport = "tensorpipe-uv"', 'needs suite = "rpc"'),
        ('transport = "tensorpipe-uv"\nsuite = "distributed"', 'needs suite = "rpc"'),
        ('transport = "uds"\nsuite = "distributed"\nshare = "tcp"', "in one container"),
        ('transport = "uds"\nsuite = "rpc"\nfault = "stop"', "with no fault"),
        ('transport = "uds"\nsuite = "rpc"\nchannel = "cma"', "goes only with tensorpipe"),
        ('expect = "tensorpipe-shm"\nsuite = "rpc"', "only ever forced"),
    ],
)
def test_keys_that_do_not_go_together(lines, expected):
    with pytest.raises(CannotRunError, match=expected):
        loader.parse(f'format = 1\n[[group]]\nname = "g"\n{lines}', "m")
