"""`doctor --pod`, on pods that really fail. Following its first fix has to cure each job."""

import copy
import json
import re
import textwrap

import pytest
import yaml

from support import ROOT
from support.cluster import NO_PYTHON_IMAGE, eventually
from support.cluster.pods import (
    container,
    fill,
    in_memory,
    limited,
    outcome,
    pod,
    status_of,
    wait_until_done,
)

MIB = 1 << 20
ON_DISK = {"emptyDir": {"sizeLimit": "32Mi"}}
KEEP = "kept = open('/dev/shm/kept', 'wb'); kept.write(bytes({} << 20)); kept.flush()"
WRITE = "for _ in range({}): file.write(bytes(1 << 20))"


@pytest.fixture
def doctor(cluster, namespace):
    def run(*words, name="job", status=None, **variables):
        command = ["doctor", "--pod", f"{namespace}/{name}", *words]
        text = cluster.shmharness(*command, status=status, **variables)
        found = json.loads(
            cluster.shmharness(*command, "--json", status=text.returncode, **variables).stdout
        )
        causes = [f"{each['cause']} {each['confidence']}" for each in found["findings"]]
        return found | {"causes": causes, "text": " ".join(text.stdout.split())}

    return run


def follow(fix, manifest):
    """Return the pod, changed as a reader of the fix would change it."""
    manifest = copy.deepcopy(manifest)
    manifest["metadata"]["name"], spec = "fixed", manifest["spec"]
    first = spec["containers"][0]
    for pasted in re.findall(r"Kubernetes: +(.*(?:\n {18}.*)*)", fix):
        for key, value in yaml.safe_load(textwrap.dedent(" " * 18 + pasted)).items():
            (spec if key == "volumes" or "# of the pod" in pasted else first)[key] = value
    return manifest


FAILURES = {
    "no volume": (pod(container(fill(96), mounts=())), "SIGBUS", "shm-too-small likely"),
    "past its size": (
        pod(container(fill(96), "256Mi"), volume=in_memory("32Mi")),
        "SIGBUS",
        "shm-too-small likely",
    ),
    "a size that leaves no room to double": (
        pod(container(fill(120), "100Mi"), volume=in_memory("64Mi")),
        "SIGBUS",
        "shm-too-small likely",
    ),
    "a size above the limit": (
        pod(container(fill(150), "128Mi"), volume=in_memory("1Gi")),
        "OOMKilled",
        "shm-memory-limit likely",
    ),
    "the pod's own limit": (
        pod(container(fill(150)), volume=in_memory(), resources=limited("128Mi")),
        "OOMKilled",
        "shm-memory-limit likely",
    ),
    "too little memory": (
        pod(container("b'x' * (200 << 20)", "160Mi"), volume=in_memory("72Mi")),
        "OOMKilled",
        "oom-kill certain",
    ),
    "a size in millibytes": (
        pod(container(fill(1)), volume=in_memory("512m")),
        "SIGBUS",
        "shm-too-small certain",
    ),
    "read-only": (
        pod(
            container(fill(1), mounts=[{"name": "shm", "mountPath": "/dev/shm", "readOnly": True}]),
            volume=in_memory("1Gi"),
        ),
        "1",
        "shm-unavailable certain",
    ),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_the_first_fix_cures_a_crashed_pod(cluster, namespace, doctor, failure, tmp_path):
    manifest, end, cause = FAILURES[failure]
    assert outcome(cluster, namespace, manifest) == end
    found = doctor(status=1)
    assert cause in found["causes"]
    assert len(found["facts"]["exits"]) == 1
    assert "docker" not in found["text"].lower()

    fixed = follow(found["findings"][0]["fix"], manifest)
    assert outcome(cluster, namespace, fixed) == "done"
    doctor(name="fixed", status=0)
    cluster.shmharness("lint", "-", input=json.dumps(fixed))


def test_an_eviction_is_blamed_on_the_disk_volume(cluster, namespace, doctor):
    manifest = pod(container(KEEP.format(48), "256Mi"), volume=ON_DISK)
    cluster.apply(namespace, manifest)
    message = eventually(lambda: status_of(cluster, namespace, "job").get("message"))
    eventually(lambda: "Evicted" in cluster.kubectl("get", "events", "-n", namespace))
    found = doctor(status=1)
    assert found["causes"] == ["shm-setting-ignored certain"]
    assert "Evicted" in [event["reason"] for event in found["events"]]
    explained = json.loads(cluster.shmharness("explain", "--json", input=message, status=1).stdout)
    assert "medium: Memory" in explained["findings"][0]["fix"]
    assert [each["cause"] for each in explained["findings"]] == ["shm-too-small"]

    assert outcome(cluster, namespace, follow(found["findings"][0]["fix"], manifest)) == "done"
    doctor(name="fixed", status=0)


def test_the_fix_for_a_full_volume_fits_the_limit(cluster, namespace, doctor):
    manifest = pod(container(KEEP.format(32), "256Mi"), volume=in_memory("32Mi"))
    assert outcome(cluster, namespace, manifest) == "done"
    found = doctor(status=1)
    assert found["causes"][0] == "shm-too-small certain"
    assert found["facts"]["files"][0]["name"] == "kept"
    fixed = follow(found["findings"][0]["fix"], manifest)
    cluster.shmharness("lint", "-", input=json.dumps(fixed))
    assert outcome(cluster, namespace, fixed) == "done"
    assert "shm-" not in str(doctor(name="fixed", status=0)["causes"])


def test_files_that_outlive_a_restart_count_against_the_limit(cluster, namespace, doctor):
    job = (
        "import os\nif not os.path.exists('/dev/shm/left'):\n"
        f"    file = open('/dev/shm/left', 'wb')\n    {WRITE.format(200)}\n    exit(1)"
    )
    manifest = pod(container(job, "256Mi"), volume=in_memory("224Mi"), restartPolicy="Always")
    cluster.apply(namespace, manifest)
    wait_until_done(cluster, namespace, "job", restarts=1)
    found = doctor(status=1)
    assert found["causes"][0] == "shm-leaked likely"
    assert (found["facts"]["restarts"], found["facts"]["exits"][0]["code"]) == (1, 1)
    assert found["facts"]["memory"]["used"] > 200 * MIB
    assert "restarting its container does not" in found["text"]
    assert "shm-memory-limit certain" in doctor("--need", "100m", status=1)["causes"]

    remove = found["findings"][0]["fix"].partition("In the container: ")[2]
    cluster.kubectl("exec", "job", "-n", namespace, "--", *remove.split())
    doctor("--need", "100m", status=0)


def test_a_crash_loop_is_explained_by_the_last_run(cluster, namespace, doctor):
    job = f"import os; file = open(f'/dev/shm/{{os.urandom(4).hex()}}', 'wb')\n{WRITE.format(200)}"
    cluster.apply(
        namespace, pod(container(job, "128Mi"), volume=in_memory(), restartPolicy="Always")
    )
    eventually(lambda: "CrashLoopBackOff" in str(status_of(cluster, namespace, "job")))
    found = doctor(status=1)
    assert {"shm-memory-limit likely", "shm-leaked possible"} <= {*found["causes"]}
    assert found["facts"]["restarts"] > 0


def test_a_kill_after_a_failed_probe_is_not_taken_for_an_oom_kill(cluster, namespace, doctor):
    probe = {"exec": {"command": ["false"]}, "failureThreshold": 1, "periodSeconds": 1}
    manifest = pod(container(memory="1Gi", livenessProbe=probe), volume=in_memory("256Mi"))
    cluster.apply(namespace, manifest)
    eventually(lambda: status_of(cluster, namespace, "job")["phase"] == "Failed")
    eventually(lambda: "Killing" in cluster.kubectl("get", "events", "-n", namespace))
    found = doctor(status=0)
    assert (found["causes"], found["facts"]["exits"][0]["was_stopped"]) == ([], True)
    assert "Liveness probe failed" in found["text"]


def test_the_fix_for_a_cpu_limit_ends_the_finding(cluster, namespace, doctor):
    manifest = pod(container(resources={"limits": {"cpu": "900m"}}), volume=in_memory("1Gi"))
    assert outcome(cluster, namespace, manifest) == "done"
    [fix] = [each["fix"] for each in doctor()["findings"] if each["cause"] == "cpu-limit"]
    fixed = follow(fix, manifest)
    fixed["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "0"}  # to fit a small node
    assert outcome(cluster, namespace, fixed) == "done"
    assert "cpu-limit possible" not in doctor(name="fixed")["causes"]


def test_what_another_container_uses_counts_against_the_pods_limit(cluster, namespace, doctor):
    hold = f"import os; file = open(os.memfd_create('held'), 'wb')\n{WRITE.format(200)}"
    containers = container(hold, name="side", mounts=()), container()
    manifest = pod(*containers, volume=in_memory("64Mi"), resources=limited("256Mi"))
    assert outcome(cluster, namespace, manifest) == "done"
    wait_until_done(cluster, namespace, "job")
    found = doctor("--container", "main", "--need", "60m", status=1)
    memory = found["facts"]["memory"]
    assert (memory["owner"], memory["limit"], found["pod_memory_limit"]) == (
        "pod",
        256 * MIB,
        256 * MIB,
    )
    assert found["causes"][0] == "shm-memory-limit certain"

    assert outcome(cluster, namespace, follow(found["findings"][0]["fix"], manifest)) == "done"
    wait_until_done(cluster, namespace, "fixed")
    doctor("--container", "main", "--need", "60m", name="fixed", status=0)


def test_the_container_that_failed_is_chosen(cluster, namespace, doctor):
    crash = f"exit({(ROOT / 'tests/docs/files/job.log').read_text()!r})"
    manifest = pod(container(name="proxy", mounts=()), container(crash, mounts=()))
    assert outcome(cluster, namespace, manifest) == "done"
    eventually(lambda: "terminated" in str(status_of(cluster, namespace, "job")))
    found = doctor(status=1)
    assert (found["container"], found["status"]) == ("main", "terminated (Error)")
    assert found["findings"][0]["evidence"].startswith("in its log: ERROR")
    assert doctor("--container", "proxy", status=0)["status"] == "running"
    refused = cluster.shmharness("doctor", "--pod", f"{namespace}/job", "--container=x", status=2)
    assert "has no container x, only proxy, main" in refused.stderr


def test_a_container_without_python_is_judged_by_its_spec(cluster, namespace, doctor):
    shell = {"image": NO_PYTHON_IMAGE, "command": ["sh", "-c", "echo done; sleep infinity"]}
    manifest = pod(container(memory="1Gi", **shell), volume=in_memory("256Mi"))
    assert outcome(cluster, namespace, manifest) == "done"
    found = doctor(status=2)
    assert found["facts"]["shm"]["size"] == 256 * MIB
    assert "python3" in found["facts"]["unchecked"][0]
    assert doctor("--need", "300m", status=1)["causes"] == ["shm-too-small certain"]


def test_a_pod_that_never_started_is_no_pass(cluster, namespace, doctor):
    cluster.apply(namespace, pod(container(), volume=in_memory("1Gi"), nodeSelector={"no": "node"}))
    eventually(lambda: "FailedScheduling" in cluster.kubectl("get", "events", "-n", namespace))
    assert "FailedScheduling: 0/2 nodes are available" in doctor(status=2)["text"]


def test_each_missing_right_is_named(cluster, namespace, doctor, tmp_path):
    assert outcome(cluster, namespace, pod(container(), volume=in_memory("1Gi"))) == "done"
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    config["users"][0]["user"]["token"] = cluster.kubectl(
        "create", "token", "default", "-n", namespace
    )
    (tmp_path / "config").write_text(yaml.safe_dump(config))
    user = {"KUBECONFIG": str(tmp_path / "config")}

    def allow(role, resources):
        cluster.kubectl(
            "create",
            "role",
            role,
            "--verb=get,list,create",
            f"--resource={resources}",
            "-n",
            namespace,
        )
        account = f"--serviceaccount={namespace}:default"
        cluster.kubectl("create", "rolebinding", role, f"--role={role}", account, "-n", namespace)
        may = ["auth", "can-i", "list", resources.split(",")[0], "-n", namespace]
        eventually(lambda: cluster.kubectl(*may, status=None, **user) == "yes\n")

    refused = cluster.shmharness("doctor", "--pod", f"{namespace}/job", status=2, **user)
    assert 'cannot get resource "pods"' in refused.stderr
    allow("first", "pods")
    text = doctor(status=2, **user)["text"]
    assert all(f'resource "{name}"' in text for name in ("pods/exec", "pods/log", "events"))
    allow("second", "events,pods/exec,pods/log")
    doctor(status=0, **user)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--pod", "absent"], 'pods "absent" not found'),
        (["--pod", "a", "--context", "other"], "other"),
    ],
)
def test_what_is_not_there_is_named(cluster, words, message):
    [line] = cluster.shmharness("doctor", *words, status=2).stderr.splitlines()
    assert message in line
