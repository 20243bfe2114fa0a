"""`shmharness bench store` and `shmharness bench rpc`."""

import json

from support import shmharness


def test_the_store_benchmark_measures_every_contender():
    done = shmharness("bench", "store", "--rounds", 1, "--seconds", 0, "--json")
    assert done.returncode == 0, done.stderr
    cases = json.loads(done.stdout)["cases"]
    assert [case["case"] for case in cases][:3] == ["sets", "gets", "set then get"]
    assert cases[-1]["case"] == "adds, 8 clients"
    for case in cases:
        figures = {baseline["peer"]: baseline["figure"] for baseline in case["peers"]}
        floor = ["bare pipes, no store"] if case is cases[-1] else []
        assert list(figures) == ["TCPStore", "ours on tcp", *floor]
        assert min(case["ours"], *figures.values()) > 0


def test_the_rpc_benchmark_measures_stock_tensorpipe():
    done = shmharness("bench", "rpc", "--only", "empty", "--rounds", 1, "--seconds", 0, "--json")
    assert done.returncode == 0, done.stderr
    (case,) = json.loads(done.stdout)["cases"]
    figures = {baseline["peer"]: baseline["figure"] for baseline in case["peers"]}
    assert min(case["ours"], figures["uv + basic"]) > 0  # that one needs no privileges
