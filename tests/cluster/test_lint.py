"""Lint's Kubernetes rules, against what the API server and the kubelet do."""

import json

import pytest
from cluster.lint_cases import CASES, ENDS

from support import shmharness
from support.cluster import eventually
from support.cluster.pods import container, in_memory, limited, outcome, pod


@pytest.fixture
def namespace(cluster):
    """It allows hostIPC, and has the claim `disk`."""
    with cluster.namespace("privileged") as name:
        both = {"accessModes": ["ReadWriteOnce"], "storageClassName": name}
        place = {"path": str(cluster.home / "disk"), "type": "DirectoryOrCreate"}
        volume = both | {"capacity": {"storage": "1Gi"}, "hostPath": place}
        claim = both | {"resources": {"requests": {"storage": "1Gi"}}}
        cluster.apply(
            name,
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": name},
                "spec": volume,
            },
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": "disk"},
                "spec": claim,
            },
        )
        yield name
        cluster.kubectl("delete", "persistentvolume", name, "--wait=false")


@pytest.mark.parametrize("name", CASES)
def test_the_cluster_does_what_lint_says(cluster, namespace, name):
    finding, manifest, expected = CASES[name]
    found = json.loads(shmharness("lint", "--json", "-", input=json.dumps(manifest)).stdout)
    causes = [f"{each['cause']} {each['confidence']}" for each in found["findings"]]
    assert causes == ([finding] if finding else [])

    kind, _, words = expected.partition(": ")
    # As with Helm and the client libraries, a field that the server does not know is dropped.
    create = ["kubectl", "create", "--validate=false", "--filename=-", "--namespace", namespace]
    created = cluster.run(*create, input=json.dumps(manifest), status=int(kind == "refused"))
    if kind == "refused":
        assert words in created.stderr
    elif kind == "event":
        eventually(lambda: words in cluster.kubectl("get", "events", "--namespace", namespace))
    else:
        assert outcome(cluster, namespace, manifest, create=False) == expected


def side(memory, **more):
    return container("", memory, "side", (), **more)


SIZES = {
    "the container's limit": (128, "128Mi", [], {}),
    "the total of the limits": (192, "128Mi", [side("64Mi")], {}),
    "a container with no limit": (1024, "128Mi", [side(None)], {}),
    "the pod's own limit": (200, "128Mi", [], {"resources": limited("200Mi")}),
    "a larger init container": (300, "128Mi", [], {"initContainers": [side("300Mi", **ENDS)]}),
    "an init container after a sidecar": (
        364,
        "128Mi",
        [],
        {
            "initContainers": [
                side("64Mi", restartPolicy="Always"),
                side("300Mi", **ENDS) | {"name": "init"},
            ]
        },
    ),
}


@pytest.mark.parametrize("name", SIZES)
def test_the_pods_limit_is_the_kubelets(cluster, namespace, name):
    """A volume in memory takes that limit as its size. Lint and `doctor --pod` calculate it."""
    mebibytes, memory, others, spec = SIZES[name]
    job = "import shutil; print(shutil.disk_usage('/dev/shm').total); exit(4)"
    manifest = pod(container(job, memory), *others, volume=in_memory("1Gi"), **spec)
    assert outcome(cluster, namespace, manifest) == "4"
    assert (
        int(cluster.kubectl("logs", "job", "-cmain", "--namespace", namespace)) == mebibytes << 20
    )
    doctor = ["doctor", "--json", "--pod", f"{namespace}/job", "--container=main"]
    assert json.loads(cluster.shmharness(*doctor).stdout)["facts"]["shm"]["size"] == mebibytes << 20
