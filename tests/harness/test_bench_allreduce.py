import json
import os
import subprocess
import sys

import pytest

from shmharness.bench import allreduce
from shmharness.bench.allreduce.cases import DEEPSPEED, DEEPSPEED_FP32, MPI
from shmharness.bench.cases import OURS


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="its cases need 2 CPUs")
def test_every_peer_is_measured_or_reported_missing():
    arguments = ["--only", "direct fp32, 32 KB", "--rounds", "1", "--seconds", "0", "--json"]
    command = [sys.executable, "-m", "shmharness", "bench", "allreduce", *arguments]
    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    (case,) = results["cases"]
    peers = {peer["peer"]: peer for peer in case["peers"]}
    assert sorted([*peers, *results["missing_peers"]]) == [DEEPSPEED, MPI]
    assert case["ours"] > 0
    for peer in peers.values():
        assert peer["ratio"] == pytest.approx(peer["figure"] / case["ours"])


@pytest.mark.parametrize(
    ("missing", "peers"),
    [
        ([], [DEEPSPEED]),
        ([f"{DEEPSPEED} in bfloat16"], [DEEPSPEED_FP32]),
        ([DEEPSPEED, f"{DEEPSPEED} in bfloat16"], []),
    ],
)
def test_fp32_stands_in_only_where_deepspeed_has_no_bf16(missing, peers):
    case = next(case for case in allreduce.CASES if case.dtype == "bfloat16")
    assert allreduce._contenders(case, dict.fromkeys(missing, "")) == [OURS, *peers]
    assert DEEPSPEED_FP32 not in case.targets
