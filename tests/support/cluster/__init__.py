"""A real Kubernetes cluster of two nodes, in namespaces of its own and with no outside network.

It needs root, micromamba, Docker, mmdebstrap and the machine's package sources.
"""

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support import ROOT, SHMHARNESS, conda_install, remote_engine

NODES = ["node-1", "node-2"]
IMAGE = "localhost/shmharness:test"
BASE_IMAGE = "localhost/base:test"  # Python, but no shmharness
NO_PYTHON_IMAGE = "localhost/no-python:test"
NO_SHELL_IMAGE = "localhost/no-shell:test"  # and no Python, but an entry point
CONDA_PACKAGES = [
    *(f"kubernetes-{part}=1.34" for part in ("server", "node", "client")),
    *("kubernetes-helm", "etcd"),
]
DEBIAN_PACKAGES = ["containernetworking-plugins", "iproute2", "mmdebstrap", "openssl"]
_FROM_BASE = {
    BASE_IMAGE: 'CMD ["python3"]',
    NO_PYTHON_IMAGE: "RUN rm /usr/bin/python3*",
    NO_SHELL_IMAGE: 'RUN rm /usr/bin/python3* /bin/*ash /bin/sh\nENTRYPOINT ["echo", "entry"]',
    # A pod's first process only has to wait, and to reap orphans.
    "localhost/pause:test": 'USER 65535\nCMD ["env", "--ignore-signal=CHLD", "sleep", "infinity"]',
}
PATIENCE = 300


def eventually(look):
    """Return the first true value of `look()`. Each look is a request, so they are spaced out."""
    deadline = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < deadline, "the cluster never got there"
        time.sleep(0.5)
    return found


class Cluster:
    """Runs a client's commands, as the administrator. They share only the cluster's network."""

    def __init__(self, home, image=IMAGE):
        self.home, self.image = Path(home), image
        self.kubeconfig = self.home / "kubeconfig"
        self.environment = {
            name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
        } | {
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.home / "cache"),
            "PATH": f"{Path(sys.executable).parent}:{self.home}/programs/bin:{os.environ['PATH']}",
        }

    def command(self, *words):
        pid = int((self.home / "pid").read_text())
        return ["nsenter", f"--net=/proc/{pid}/ns/net", *map(str, words)]

    def run(self, *words, status=0, cwd=None, input="", **variables):  # noqa: A002
        done = subprocess.run(
            self.command(*words),
            env=self.environment | variables,
            cwd=cwd,
            input=input,
            capture_output=True,
            text=True,
            check=False,
        )
        assert status in (None, done.returncode), done.stdout + done.stderr
        return done

    def kubectl(self, *words, **options):
        return self.run("kubectl", *words, **options).stdout

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json"))

    def apply(self, namespace, *objects):
        listed = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("apply", "--namespace", namespace, "--filename=-", input=json.dumps(listed))

    def shmharness(self, *words, **options):
        return self.run(*SHMHARNESS, *words, **options)

    @contextlib.contextmanager
    def namespace(self, level="restricted"):
        """Yield the name of a new namespace that enforces this Pod Security level."""
        name = f"test-{os.urandom(4).hex()}"
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": level}}
        self.apply(name, {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        try:
            # Pods are refused until a controller has made this.
            eventually(lambda: self.get("serviceaccounts", "--namespace", name)["items"])
            yield name
        finally:
            self.kubectl("delete", "namespace", name, "--wait=false")

    @contextlib.contextmanager
    def api_server_down(self):
        """Kill the API server. After the block, wait until it is back."""
        pid = int((self.home / "pid").read_text())
        inside = ["nsenter", f"--pid=/proc/{pid}/ns/pid_for_children"]
        try:
            with (self.home / "kube-apiserver.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                server = int((self.home / "kube-apiserver.pid").read_text())
                subprocess.run([*inside, "sh", "-c", f"kill -KILL {server}"], check=True)
                yield
        finally:
            eventually(lambda: self.kubectl("get", "--raw=/readyz", status=None) == "ok")

    @contextlib.contextmanager
    def runtime_stopped(self, node):
        """Keep a node's containerd stopped during the block. Its containers run on."""
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(self.home / node / "containerd.sock"))
            pid = int.from_bytes(
                client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)[:4], sys.byteorder
            )
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def import_images(self, archive):
        for node in NODES:
            path = self.home / node / "containerd.sock"
            self.run("ctr", "--address", path, "--namespace=k8s.io", "images", "import", archive)


def save_images(archive):
    """Build docker/Dockerfile and the lesser images, on an engine that is then thrown away."""
    with remote_engine.started() as remote:
        remote_engine.build_image(remote)
        remote.docker("tag", "shmharness", IMAGE)
        context = remote.home / "context"
        context.mkdir()
        for name, steps in _FROM_BASE.items():
            (context / "Dockerfile").write_text(f"FROM base\n{steps}\n")
            remote.docker("build", "--network", "none", "--tag", name, context)
        remote.docker("save", "--output", archive, IMAGE, *_FROM_BASE)


@contextlib.contextmanager
def started():
    """Yield a new cluster whose nodes have `IMAGE`, or the running one that TEST_CLUSTER names."""
    if home := os.environ.get("TEST_CLUSTER"):
        yield Cluster(home, os.environ.get("TEST_CLUSTER_IMAGE", IMAGE))
        return
    assert os.geteuid() == 0, "a kubelet needs root"
    subprocess.run([ROOT / "ci/install-docker"], check=True)
    subprocess.run([ROOT / "ci/apt-install", *DEBIAN_PACKAGES], check=True)
    with tempfile.TemporaryDirectory(prefix="shmk", dir="/var/tmp") as home:
        cluster = Cluster(home)
        conda_install(cluster.home / "programs", *CONDA_PACKAGES)
        save_images(cluster.home / "images.tar")
        # In a session of its own, it outlasts Ctrl-C, so the harness can still delete its objects.
        with subprocess.Popen(
            [Path(__file__).with_name("supervise.sh"), home],
            env=cluster.environment,
            stdin=subprocess.PIPE,
            start_new_session=True,
        ) as supervisor:
            try:
                _wait_until_ready(cluster.home)
                cluster.import_images(cluster.home / "images.tar")
                yield cluster
            finally:
                supervisor.communicate()


def _wait_until_ready(home):
    with contextlib.suppress(AssertionError):
        eventually(lambda: (home / "ready").exists() or (home / "failed").exists())
    if not (home / "ready").exists():
        logs = [*home.glob("*.log"), *home.glob("node-*/*.log")]
        ends = subprocess.check_output(["tail", *logs], text=True)
        raise AssertionError(f"the cluster did not start:\n{ends}")
