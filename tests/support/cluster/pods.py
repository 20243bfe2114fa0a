"""Pods that meet the `restricted` level, and that fill their /dev/shm."""

import textwrap

from support.cluster import BASE_IMAGE, eventually

MOUNT = {"name": "shm", "mountPath": "/dev/shm"}
_STAY = "\nprint('done', flush=True)\nimport signal; signal.pause()"


def fill(mebibytes):
    """Return a job that touches this much of /dev/shm, and leaves nothing there."""
    return textwrap.dedent(f"""
        import mmap, tempfile
        with tempfile.TemporaryFile(dir='/dev/shm') as file:
            file.truncate({mebibytes} << 20)
            with mmap.mmap(file.fileno(), 0) as memory:
                for at in range(0, len(memory), 4096): memory[at] = 1
    """)


def in_memory(size=None):
    return {"emptyDir": {"medium": "Memory", **({"sizeLimit": size} if size else {})}}


def limited(memory):
    return {"limits": {"memory": memory}, "requests": {"memory": "16Mi"}} if memory else {}


def container(job="", memory=None, name="main", mounts=(MOUNT,), **more):
    """Return a container that stays up once its job has succeeded."""
    return {
        "name": name,
        "image": BASE_IMAGE,
        "command": ["python3", "-c", job + _STAY],
        "resources": limited(memory),
        "volumeMounts": [dict(mount) for mount in mounts],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        **more,
    }


def pod(*containers, volume=None, name="job", **more):
    """Return a pod. `volume` is the source of the volume `shm`."""
    security = {
        "runAsUser": 1000,
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    spec = {
        "containers": list(containers),
        "volumes": [] if volume is None else [{"name": "shm", **volume}],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "securityContext": security,
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec | more}


def status_of(cluster, namespace, name):
    return cluster.get("pod", name, "--namespace", namespace)["status"]


def outcome(cluster, namespace, manifest, *, create=True):
    """Start a pod, and return how the job in its first container went.

    That is "done", "SIGBUS", "OOMKilled", "Evicted", or another exit code.
    """
    if create:
        cluster.apply(namespace, manifest)
    name, first = manifest["metadata"]["name"], manifest["spec"]["containers"][0]["name"]

    def look():
        status = status_of(cluster, namespace, name)
        states = {each["name"]: each["state"] for each in status.get("containerStatuses", ())}
        if status.get("reason"):
            return status["reason"]
        if end := states.get(first, {}).get("terminated"):
            code = {135: "SIGBUS"}.get(end["exitCode"], str(end["exitCode"]))
            return "OOMKilled" if end["reason"] == "OOMKilled" else code
        return "running" in states.get(first, {}) and _is_done(cluster, namespace, name, first)

    return eventually(look)


def wait_until_done(cluster, namespace, name, container="main", restarts=0):
    """Wait until this run of the container has done its job, and the API says that it runs."""

    def look():
        statuses = status_of(cluster, namespace, name).get("containerStatuses", ())
        runs = [
            (each["name"], each["restartCount"]) for each in statuses if "running" in each["state"]
        ]
        return (container, restarts) in runs and _is_done(cluster, namespace, name, container)

    eventually(look)


def _is_done(cluster, namespace, name, container):
    log = cluster.kubectl("logs", name, "-c", container, "--namespace", namespace, status=None)
    return "done\n" in log and "done"
