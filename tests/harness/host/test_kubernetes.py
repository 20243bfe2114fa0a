"""The parts of the engine `kubernetes` that need no cluster. tests/cluster has the rest."""

import io
import json
import os
import socket
import sys
import tarfile

import pytest
import yaml

from shmharness.diagnose.cluster import Cluster, ClusterError
from shmharness.host.engines import in_image
from shmharness.host.engines.kubernetes import template
from shmharness.host.engines.kubernetes.manifest import Manifests
from shmharness.host.matrix import loader
from shmharness.model.job import ANY_NODE, Job
from shmharness.util.errors import CannotRunError
from support import ROOT, shmharness

STORED = ROOT / "tests/harness/stored/format-1-kubernetes"


def manifest(pod_template=None, **keys):
    (cell,) = loader.expand_groups([{"name": "c", "transport": "uds", **keys}], "test", {})
    manifests = Manifests("run", "ours", 600, pod_template or {}, is_ours=True)
    return manifests.job("job", Job(cell, 1, ANY_NODE, None))


def pod(pod_template=None, **keys):
    spec = manifest(pod_template, **keys)["spec"]["template"]["spec"]
    containers = [*spec["containers"], *spec.get("initContainers", ())]
    return spec, {each["name"]: each for each in containers}


def read(tmp_path, content):
    (tmp_path / "pod.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return template.read(tmp_path / "pod.yaml")


def test_a_job_runs_once_and_ends_by_itself():
    job = manifest(timeout=20)
    assert job["metadata"]["labels"] == {"shmharness.run": "run"}
    assert job["spec"].pop("template")["metadata"]["labels"] == {"shmharness.run": "run"}
    assert job["spec"] == {
        "backoffLimit": 0,
        "activeDeadlineSeconds": 600 + 20 + 180,
        "ttlSecondsAfterFinished": 300,
    }


@pytest.mark.parametrize(
    ("keys", "limit"),
    [
        ({}, None),
        ({"memory": "128m"}, None),
        ({"shm_size": "64k"}, "64Ki"),
        ({"shm_size": 1000}, "1000"),
        ({"shm_size": "1g", "memory": "128m"}, "128Mi"),
        ({"shm_size": "1g", "memory": "128m", "share": "pod"}, "256Mi"),
        ({"shm_size": "1g", "pod_memory": "128m"}, "1Gi"),
    ],
)
def test_the_helpers_limit_does_not_enlarge_the_volume(keys, limit):
    volumes = [each["emptyDir"] for each in pod(**keys)[0]["volumes"] if each["emptyDir"]]
    assert volumes == [{"medium": "Memory", "sizeLimit": limit}] * bool(limit)


def test_only_a_peer_that_the_fault_kills_is_restarted():
    def restarted(**keys):
        spec, containers = pod(share="pod", **keys)
        assert spec["restartPolicy"] == "Never"
        return [name for name, each in containers.items() if "restartPolicy" in each]

    assert restarted(fault="kill-sender") == []
    assert restarted(fault="container-restart") == ["peer"]


def test_a_command_is_not_expanded_and_its_secret_is_not_in_the_job():
    keys = {"image": "theirs", "docker": {"environment": {"TOKEN": "hunter2"}}}
    assert pod(command=["echo", "$(HOME) $$"], **keys)[1]["main"]["args"][1] == "$$(HOME) $$$$"
    assert "hunter2" not in json.dumps(manifest(**keys))


@pytest.mark.parametrize(
    ("keys", "wrapped", "args"),
    [
        ({"image": "theirs"}, None, None),
        ({"image": "theirs", "command": ["a"]}, None, ["a"]),
        ({"image": "theirs", "command": ["a"], "docker": {"entrypoint": "e"}}, ["e", "a"], None),
        ({"image": "theirs", "command": ["a"], "docker": {"entrypoint": ""}}, ["a"], None),
        ({"image": "theirs", "docker": {"entrypoint": ""}}, [""], None),
        ({"image": "ours", "command": ["a"]}, ["a"], None),
        ({"image": "ours"}, None, None),
    ],
)
def test_only_a_known_program_is_wrapped_so_no_entrypoint_is_skipped(keys, wrapped, args):
    main = pod(**keys)[1]["main"]
    command = wrapped and ["/cell/logs/redirect-output", "/cell/logs/main", *wrapped]
    assert (main.get("command"), main.get("args")) == (command, args)


def test_a_template_overrides_defaults_but_not_conditions(tmp_path):
    given = read(
        tmp_path,
        """
        spec:
          runtimeClassName: kata
          restartPolicy: Always
          securityContext: {runAsUser: null}
          containers:
          - name: main
            image: other
            restartPolicy: Always
            securityContext: {runAsUser: 1000}
            resources: {limits: {memory: 1Gi, cpu: 2}}
        """,
    )
    spec, containers = pod(given, memory="128m", share="pod")
    assert (spec["runtimeClassName"], spec["restartPolicy"]) == ("kata", "Never")
    assert "runAsUser" not in spec["securityContext"]
    for role in ("main", "peer"):
        assert (containers[role]["image"], containers[role].get("restartPolicy")) == ("ours", None)
        assert containers[role]["resources"]["limits"] == {"memory": "128Mi", "cpu": 2}
    assert containers["helper"]["resources"]["limits"]["memory"] == "64Mi"
    assert containers["helper"]["securityContext"]["runAsUser"] == 1000  # so that it can signal


SPEC = "spec:\n  nodeSelector: {pool: é}\n"


@pytest.mark.parametrize(
    "content",
    [
        f"---\nkind: Pod\nmetadata: {{name: x}}\n{SPEC}---\n",
        json.dumps({"kind": "PodTemplate", "template": yaml.safe_load(SPEC)}),
        json.dumps(yaml.safe_load(SPEC), indent="\t"),
        SPEC.replace("\n", "\r\n").encode("utf-8-sig"),
        SPEC.encode("utf-16"),
        "metadata: {x: &same {pool: é}}\nspec: {nodeSelector: *same}",
    ],
)
def test_a_template_may_be_saved_in_any_usual_way(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, SPEC)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        (f"{SPEC}tolerations: []", "indent it under"),
        (f"{SPEC}  nodeSelector: {{}}", "pod.yaml:3: .*nodeSelector"),
        ("spec: {a: 2024-13-45}", "not valid YAML"),
        (f"{SPEC}---\n{SPEC}", "one Pod or PodTemplate"),
        ("nodeSelector: {}", "spec: Field required"),
        ("kind: Job\nspec: {template: {}}", "not a Job"),
        ("spec: [", "not valid YAML"),
        (SPEC.encode("latin-1"), "save it as UTF-8"),
        ("a: &a [*a]\nspec: {}", "recursive"),
        ("spec: {hostIPC: true}", "hostIPC is the harness's"),
        ("spec: {containers: [{name: trainer}]}", "'main' or 'helper'"),
        ("spec: {containers: [{name: main, volumeMounts: [{mountPath: /dev/shm/}]}]}", "undo"),
        ("spec: {containers: [{name: main, env: 3}]}", "env: Input should be a valid list"),
        ("spec: " + "[" * 5000, "nested"),
    ],
)
def test_a_bad_template_is_refused(tmp_path, content, words):
    with pytest.raises(CannotRunError, match=words):
        read(tmp_path, content)


def test_an_archive_from_a_cell_stays_in_its_directory(tmp_path):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as tar:
        for name in ("../up", str(tmp_path / "absolute"), "out/kept"):
            tar.addfile(tarfile.TarInfo(name))
    in_image.unpack([content.getvalue()], (tmp_path / "cell").joinpath)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [tmp_path / "cell/out/kept"]


def test_the_bundled_matrix_has_each_kind_of_pod():
    cells = loader.load("kubernetes")
    assert len(cells) >= 24
    assert "container-restart" in {cell.fault for cell in cells}
    for key in ("shm_size", "memory", "pod_memory", "cpus", "share", "ipc"):
        assert len({getattr(cell.conditions, key) for cell in cells}) > 1


@pytest.fixture
def kubeconfig(tmp_path, monkeypatch):
    """Writes a kubeconfig for a port of this test's, on which nothing listens."""
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.delenv(name, raising=False)  # a proxy would answer in its place
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server = {"server": f"http://127.0.0.1:{closed.getsockname()[1]}"}

        def write(name, user=None):
            context = {"cluster": name, "user": name, "namespace": f"in-{name}"}
            parts = {"context": context, "cluster": server, "user": user or {}}
            config = {f"{key}s": [{"name": name, key: part}] for key, part in parts.items()}
            (tmp_path / name).write_text(json.dumps(config | {"current-context": name}))
            return str(tmp_path / name)

        yield write


def test_the_first_kubeconfig_has_the_current_context_as_for_kubectl(kubeconfig, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", f"{kubeconfig('test')}:{kubeconfig('production')}")
    assert str(Cluster()) == "context test, namespace in-test"
    assert str(Cluster("production", "other")) == "context production, namespace other"
    with pytest.raises(ClusterError, match="nowhere"):
        Cluster("nowhere")
    with pytest.raises(ClusterError, match="not the name of a namespace"):
        Cluster(namespace="a/../b")


def test_a_kubeconfig_that_cannot_be_followed_is_refused(kubeconfig, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path))
    with pytest.raises(ClusterError, match="Is a directory"):
        Cluster()
    monkeypatch.setenv("KUBECONFIG", kubeconfig("test", {"token": "an admin's", "as": "a guest"}))
    with pytest.raises(ClusterError, match="impersonate"):
        Cluster()


def test_a_tokens_line_end_is_not_sent(kubeconfig, monkeypatch, tmp_path):
    (tmp_path / "token").write_text("hunter2\n")
    monkeypatch.setenv("KUBECONFIG", kubeconfig("test", {"tokenFile": "token"}))
    with pytest.raises(ClusterError, match="does not answer"):  # a ValueError would quote it
        Cluster().request("GET", "pods")


def test_a_missing_client_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    with pytest.raises(ClusterError, match=r"\.\[kubernetes\]"):
        Cluster()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["matrix", "--engine=kubernetes", "--image=i"], "does not answer (context test"),
        (["matrix", "--engine=kubernetes"], "needs an --image"),
        (["matrix", "--namespace=n"], "--namespace needs --engine kubernetes"),
        (["run", "--engine=kubernetes", "true"], "needs the --image"),
        (["size", "--engine=kubernetes", "true"], "use `run`"),
        (["replay", STORED, "restart-shm-posix"], "as in: --engine=kubernetes --context="),
    ],
)
def test_no_cluster_is_used_by_accident(kubeconfig, tmp_path, words, message):
    done = shmharness(*words, cwd=tmp_path, env=os.environ | {"KUBECONFIG": kubeconfig("test")})
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_stored_results_of_a_cluster_are_merged_and_compared(tmp_path):
    assert shmharness("merge", STORED, "--out", tmp_path).returncode == 0
    assert shmharness("compare", STORED, tmp_path).returncode == 0
    page = (tmp_path / "report.html").read_text()
    assert "kind: Job" in page
    assert "--engine=kubernetes" in page
