"""`shmharness bench sparse` and `shmharness bench group`."""

import json

from support import shmharness


def measure(*arguments):
    done = shmharness("bench", *arguments, "--rounds", 1, "--seconds", 0, "--json")
    assert done.returncode == 0, done.stderr
    cases = json.loads(done.stdout)["cases"]
    assert min(peer["figure"] * case["ours"] for case in cases for peer in case["peers"]) > 0
    return {case["case"]: (case["unit"], case["peers"][0]["peer"]) for case in cases}


def test_the_sparse_benchmark_shows_latency_and_cpu_use():
    cases = measure("sparse")
    assert cases["pipe, 10 ms apart: latency"] == ("µs", "multiprocessing")
    assert cases["queue, 3 to 8 ms apart: reader's CPU"] == ("% CPU", "ours, busy_poll=0")


def test_the_group_benchmark_measures_gloo():
    assert measure("group", "--only", " 8 ranks") == {"CPU for 8 ranks": ("µs", "Gloo")}
