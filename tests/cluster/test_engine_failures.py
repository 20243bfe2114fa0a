"""What the engine `kubernetes` does when the cluster, or the harness itself, fails."""

import json
import signal

import pytest

from support.cluster import eventually
from support.cluster.runs import HELD


def read_until(process, words):
    assert any(words in line for line in process.stdout)


def test_a_pod_that_no_node_fits_is_not_run(runs):
    done = runs.run("run", "--memory=9000g", "--start-timeout=30", "true", status=2)
    assert "run-9000g is waiting: FailedScheduling" in done.stderr
    assert "Insufficient memory" in runs.cell.headline
    assert runs.objects() == []


def test_a_failed_pull_names_the_image(runs):
    # Nothing listens on this port of the cluster's own node.
    done = runs.run("run", "true", image="localhost:1/absent:1", status=2)
    assert "cannot run a pod of the image 'localhost:1/absent:1'" in done.stderr
    assert "connection refused" in done.stderr
    assert runs.objects() == []


def test_a_misspelt_template_is_refused_by_the_api(runs):
    pod = runs.write("pod.json", {"spec": {"nodeSelecter": {}}})
    assert "nodeSelecter" in runs.run("run", "--pod-template", pod, "true", status=2).stderr


@pytest.mark.parametrize("resource", ["pods", "count/jobs.batch"])
def test_a_full_quota_is_waited_for(runs, resource):
    runs.apply("ResourceQuota", "full", spec={"hard": {resource: "0"}})
    with runs.started("run", "true") as process:
        read_until(process, "quota")
        runs.kubectl("delete", "resourcequota/full")
        assert process.wait() == 0


def test_a_quota_that_demands_limits_is_met_by_the_template(runs):
    hard = {
        f"{kind}.{what}": "64G" for kind in ("requests", "limits") for what in ("cpu", "memory")
    }
    runs.apply("ResourceQuota", "strict", spec={"hard": hard})
    assert "must specify limits.cpu for: main" in runs.run("run", "true", status=2).stderr
    main = {"name": "main", "resources": {"limits": {"cpu": 1, "memory": "256Mi"}}}
    pod = runs.write("pod.json", {"spec": {"containers": [main]}})
    runs.run("run", "--pod-template", pod, "true")


def test_a_cell_survives_a_restart_of_the_api_server(runs):
    with runs.started("run", "--live", "sh", "-c", f"{HELD}; echo ended") as process:
        read_until(process, "| started")
        pod = runs.running_cell()
        with runs.cluster.api_server_down():
            pass
        eventually(lambda: runs.release(pod) or process.poll() is not None)
        assert process.returncode == 0, process.stdout.read()
    assert runs.file("main.log").read_text() == "started\nended\n"
    assert runs.objects() == []


@pytest.mark.parametrize("how", ["deleted", "Eviction"])
def test_a_lost_pod_is_unknown_and_its_cell_does_not_run_again(runs, how):
    with runs.started("run", "sh", "-c", f"trap 'exit 0' TERM; {HELD}") as process:
        pod = runs.running_cell()
        if how == "deleted":
            runs.kubectl("delete", "pod", pod)
        else:
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
            path = f"/api/v1/namespaces/{runs.namespace}/pods/{pod}/eviction"
            runs.kubectl("create", "--raw", path, "--filename=-", input=json.dumps(eviction))
        assert process.wait() == 1
    assert (runs.cell.verdict, how in runs.cell.headline) == ("unknown", True), runs.cell.headline
    created = [each for each in runs.objects("events") if each["reason"] == "SuccessfulCreate"]
    assert len(created) == 2  # the other pod checked the image


def test_ctrl_c_ends_a_wait_and_deletes_only_this_runs_objects(runs):
    runs.kubectl("create", "job", "other", "--image=none")
    runs.kubectl("label", "job/other", "shmharness.run=another")
    with runs.started("run", "--memory=9000g", "-e", "A=1", "true") as process:
        read_until(process, "FailedScheduling")
        process.send_signal(signal.SIGINT)
        assert process.wait() == 2
    assert runs.cell.headline.startswith("interrupted")
    eventually(lambda: [each["metadata"]["name"] for each in runs.objects()] == ["other"])


def test_nothing_outlives_a_killed_harness(runs):
    with runs.started("run", "-e", "A=1", "sh", "-c", HELD) as process:
        runs.running_cell()
        process.kill()
    left = {each["kind"]: each for each in runs.objects()}
    assert left.keys() == {"Job", "Pod", "Secret"}
    assert len({each["metadata"]["labels"]["shmharness.run"] for each in left.values()}) == 1
    # Shorten the two times that the harness has set, which would take minutes.
    times = ("activeDeadlineSeconds", "ttlSecondsAfterFinished")
    assert [left["Job"]["spec"][key] for key in times] == [1080, 300]
    patch = json.dumps({"spec": dict.fromkeys(times, 1)})
    runs.kubectl("patch", "job", left["Job"]["metadata"]["name"], "--patch", patch)
    eventually(lambda: not runs.objects())
