"""vLLM's own executor and engine, with the plugin. Run install.py first."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from support import in_namespaces

HERE = Path(__file__).parent
SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": "120",
}
pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def run(tmp_path_factory):
    """Run a program on a small model, with only loopback and a /dev/shm of its own."""
    files = ["*.json", "*.txt", "model.safetensors"]
    model = snapshot_download("distilbert/distilgpt2", allow_patterns=files)

    def run(build, program, *arguments, plugin="1", shm_size="64m"):
        home = Path(sys.prefix, "vllm-builds", build)
        assert home.is_dir(), f"run {HERE / 'install.py'} first"
        own = {
            "PYTHONPATH": str(home),
            "SHMTRANSPORT_VLLM_QUEUE": plugin,
            "VLLM_CACHE_ROOT": str(tmp_path_factory.getbasetemp() / build),
        }
        alone = in_namespaces(f"mount -t tmpfs -o size={shm_size} shm /dev/shm")
        reaper = ["unshare", "--pid", "--kill-child", "--mount-proc"]  # so no worker outlives it
        command = [*alone, *reaper, sys.executable, HERE / program, model, *arguments]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, env=os.environ | SETTINGS | own, check=False, **streams)
        print(done.stdout)
        return done

    return run


def report_of(done):
    assert done.returncode == 0
    return json.loads(re.search("report: (.*)", done.stdout)[1])


@pytest.mark.parametrize(
    ("method", "end", "result"),
    [
        ("fork", "shutdown", [0, 0]),
        ("fork", "kill", {"engine was told": True}),
        ("spawn", "kill", {"engine was told": True}),
    ],
)
def test_the_executor_runs_on_our_queues_in_a_default_dev_shm(run, method, end, result):
    done = run("official", "executor.py", method, end)
    assert report_of(done) == {
        "started_by": f"{method.title()}Process",
        "transports": ["shm-memfd"] * 4,
        "large": [True, True],
        "futures": [[each, each + 1] for each in range(5)],
        "broadcast": [["from rank 0", "shm-memfd"]] * 2,
        "end": result,
        "left": [],
    }
    assert end == "kill" or "Traceback" not in done.stdout


def test_without_the_variable_vllm_keeps_its_own_queue_which_does_not_fit(run):
    done = run("official", "executor.py", "fork", "shutdown", plugin="")
    assert done.returncode == 1
    assert "Insufficient space in /dev/shm" in done.stdout


def test_the_engine_generates_the_same_text_as_on_its_own_queue(run):
    ours = report_of(run("cpu", "generate.py"))
    stock = report_of(run("cpu", "generate.py", plugin="", shm_size="2g"))
    assert (ours["queues"], stock["queues"]) == (["shmtransport"] * 2, ["vllm"] * 2)
    assert ours["texts"] == stock["texts"]
    assert len(set(ours["texts"])) == 3
