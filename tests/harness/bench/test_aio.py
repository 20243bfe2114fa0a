"""`shmharness bench aio`."""

import json

from support import shmharness


def test_the_asyncio_benchmark_measures_unix_streams():
    done = shmharness("bench", "aio", "--only", "CPU", "--rounds", 1, "--seconds", 0, "--json")
    assert done.returncode == 0, done.stderr
    (case,) = json.loads(done.stdout)["cases"]
    figures = {baseline["peer"]: baseline["figure"] for baseline in case["peers"]}
    assert list(figures) == ["unix streams", "our blocking pipe"]
    assert min(case["ours"], *figures.values()) > 0
