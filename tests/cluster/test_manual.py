"""The manual's examples that need kubectl, helm or a cluster."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from docs.conftest import containers  # noqa: F401
from docs.plans import examples_to_run, plan_for
from docs.running import carry_out
from support import ROOT
from support.cluster import eventually
from support.cluster.pods import container, in_memory, pod, wait_until_done

# Its first run fails, and its second keeps its /dev/shm full.
TRAINER = f"""
import os
if not os.path.exists('/dev/shm/batches'):
    open('/dev/shm/batches', 'w')
    exit({(ROOT / "tests/docs/files/job.log").read_text()!r})
kept = open('/dev/shm/batches', 'w')
os.posix_fallocate(kept.fileno(), 0, 32 << 20)
"""


@pytest.fixture
def reader(cluster, tmp_path):
    """The variables of a reader whose current namespace has the pod `trainer`."""
    with cluster.namespace("privileged") as namespace:
        config = yaml.safe_load(cluster.kubeconfig.read_text())
        config["contexts"][0]["context"]["namespace"] = namespace
        (tmp_path / "kubeconfig").write_text(yaml.safe_dump(config))
        train = container(TRAINER, "256Mi", "train")
        cluster.apply(
            namespace, pod(train, name="trainer", volume=in_memory("32Mi"), restartPolicy="Always")
        )
        wait_until_done(cluster, namespace, "trainer", "train", restarts=1)
        yield {
            "KUBECONFIG": str(tmp_path / "kubeconfig"),
            "IMAGE": cluster.image,
            "NAMESPACE": namespace,
        }


@pytest.mark.parametrize("example", examples_to_run("cluster"), ids=str)
def test_example(example, cluster, reader, tmp_path, request):
    programs, variables = Path(sys.executable).parent, cluster.environment | reader
    carry_out(plan_for(example), tmp_path, programs, request, variables, cluster.command())


def test_a_debug_container_without_the_volume_says_that_it_sees_another_dev_shm(cluster, reader):
    debug = ["kubectl", "debug", "trainer", "--image", cluster.image, "--target=train"]
    cluster.run(
        *debug, "--profile=baseline", "-cdoctor", "--", "shmharness", "doctor", "--json", **reader
    )
    eventually(
        lambda: "transport" in cluster.kubectl("logs", "trainer", "-cdoctor", status=None, **reader)
    )
    facts = json.loads(cluster.kubectl("logs", "trainer", "-cdoctor", "--follow", **reader))[
        "facts"
    ]
    assert (facts["shm"]["size"], facts["is_complete"]) == (64 << 20, False)
