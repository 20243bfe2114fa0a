"""`matrix`, `conform` and `replay` with `--engine kubernetes`."""

import json
import os

import pytest

from shmharness.model import history
from support import ROOT
from support.cluster import NODES, eventually

QUICK = 'format = 1\n[[group]]\nname = "c"\ntransport = "shm-posix"\nfault = "stop"\nrounds = 1\n'


def test_cells_spread_over_the_nodes_and_their_files_come_back(runs):
    matrix = runs.write("m.toml", QUICK + 'axes.shm_size = ["1m", "2m", "3m", "4m"]')
    done = runs.run("matrix", matrix, "--jobs=2")
    assert done.stderr.startswith(f"Creating Jobs in context private, namespace {runs.namespace}")
    cells = runs.cells.values()
    assert [cell.observed["shm_size"] >> 20 for cell in cells] == [1, 2, 3, 4]
    assert {cell.worst.node for cell in cells} == set(NODES)
    for cell in cells:
        folder = runs.out / cell.worst.folder
        assert (folder / "main.log").read_text() == f"{cell.id}: pass\n"
        events = list(map(json.loads, (folder / history.FILE_NAME).read_text().splitlines()))
        assert (events[0]["kind"], events[-1]["kind"]) == ("history", "exit")
    assert runs.objects() == []


def test_jobs_bounds_the_pods(runs):
    runs.apply("ResourceQuota", "one", spec={"hard": {"pods": "1"}})
    runs.run("matrix", runs.write("m.toml", QUICK), "--jobs=1", "--repeat=3")
    assert [each for each in runs.objects("events") if each["reason"] == "FailedCreate"] == []


def test_a_restarted_container_finds_its_file_and_the_cell_is_replayed(runs):
    runs.run("matrix", "kubernetes", "--only=restart-container-limit")
    assert [fault.fired for fault in runs.cell.worst.outcome.faults] == [True] * 3
    assert "found its 64 MiB file" in runs.cell.worst.outcome.faults[1].detail
    runs.cluster.shmharness("replay", runs.out, runs.cell.id, *runs.cell.worst.replay_options)
    runs.cluster.shmharness("compare", runs.out, runs.out / "replays" / runs.cell.id)


def test_the_manifest_in_the_report_runs_the_cell(runs):
    matrix = runs.write("m.toml", QUICK + 'docker.environment = {"A_TOKEN" = "not stored"}')
    runs.run("matrix", matrix)
    script = "\n".join(runs.cell.worst.commands)
    assert "not stored" not in script
    assert "c: pass" in runs.cluster.run("sh", "-ec", script, A_TOKEN="x").stdout


def test_what_a_pod_cannot_have_or_may_not_have_is_not_run(runs):
    only = ["auto-ipc-none", "auto-ipc-host", "one-cpu", "pair-tcp", "no-memfd"]
    runs.run("matrix", *(f"--only={name}" for name in only), status=2)
    reasons = {name: cell.headline for name, cell in runs.cells.items()}
    assert {cell.verdict for cell in runs.cells.values()} == {"not-run"}
    assert 'violates PodSecurity "restricted' in reasons.pop("auto-ipc-host")
    assert ["Kubernetes has no setting for" in each for each in reasons.values()] == [True] * 4


def test_a_limit_range_that_shrinks_the_volume_is_noticed(runs):
    limits = [{"type": "Container", "default": {"memory": "256Mi"}}]
    runs.apply("LimitRange", "small", spec={"limits": limits})
    runs.run("matrix", runs.write("m.toml", QUICK + 'axes.shm_size = ["64m", "1g"]'), status=2)
    assert runs.cells["c-64m"].verdict == "pass"
    assert f"should be {1 << 30}, and is {(256 + 64) << 20}" in runs.cells["c-1g"].headline


def test_an_adapters_files_reach_both_containers(runs):
    runs.write("beside.py", "from shmharness.container.adapters.unix_socket import *")
    adapter = runs.write("mine.py", "from beside import *")
    runs.run(
        "conform", adapter, "--only=fault-container-kill", "--only=fault-container-pause", status=2
    )
    assert [cell.verdict for cell in runs.cells.values()] == ["pass", "not-run"]
    eventually(lambda: not runs.objects())


def test_a_template_reaches_the_pod(runs):
    name = f"test-{os.urandom(4).hex()}"
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "runc"}
    runtime["scheduling"] = {"nodeSelector": {"kubernetes.io/hostname": NODES[1]}}
    runs.cluster.apply(runs.namespace, runtime | {"metadata": {"name": name}})
    pod = runs.write("pod.json", {"spec": {"runtimeClassName": name}})
    try:
        runs.run("matrix", runs.write("m.toml", QUICK), "--pod-template", pod, "--repeat=2")
    finally:
        runs.kubectl("delete", "runtimeclass", name)
    assert [run.node for run in runs.cell.runs] == [NODES[1]] * 2


@pytest.fixture
def account(runs):
    runs.kubectl("apply", "--filename", ROOT / "docker/kubernetes-role.yaml")


def test_the_harness_runs_in_a_pod_with_the_shipped_role(runs, account):
    image = runs.cluster.image
    command = ["run", "--engine=kubernetes", "--image", image, "--out=/tmp/out", "--json"]
    security = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    security |= {"runAsUser": 1, "runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    container = {"name": "main", "image": image, "securityContext": security}
    container["args"] = [*command, "-e", "WORD=inside", "printenv", "WORD"]
    spec = {"serviceAccountName": "shmharness", "restartPolicy": "Never"}
    runs.apply("Pod", "harness", spec=spec | {"containers": [container]})
    phase = ["get", "pod/harness", "--output=jsonpath={.status.phase}"]
    eventually(lambda: runs.kubectl(*phase) in ("Succeeded", "Failed"))
    log = runs.kubectl("logs", "harness")
    assert runs.kubectl(*phase) == "Succeeded", log
    assert f"this pod's cluster, namespace {runs.namespace}" in log
    assert '"last_line": "inside"' in log


@pytest.mark.parametrize("resource", ["jobs", "pods", "pods/log", "pods/exec", "secrets"])
def test_without_a_rule_of_the_role_the_denial_is_named(runs, account, resource):
    role = runs.cluster.get("role/shmharness", "--namespace", runs.namespace)
    role["rules"] = [rule for rule in role["rules"] if rule["resources"] != [resource]]
    runs.cluster.apply(runs.namespace, role)
    config = json.loads(runs.kubectl("config", "view", "--flatten", "--output=json"))
    config["users"][0]["user"] = {"token": runs.kubectl("create", "token", "shmharness").strip()}
    kubeconfig = str(runs.write("kubeconfig", config))
    done = runs.run("run", "-e", "A=1", "true", status=None, KUBECONFIG=kubeconfig)
    assert done.returncode
    assert f'resource "{resource}"' in " ".join((done.stdout + done.stderr).split())
    assert "Traceback" not in done.stdout + done.stderr
    eventually(lambda: not runs.objects())
