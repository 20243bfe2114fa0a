"""What `tox -e kubernetes` and `tox -e kubernetes-up` run."""

import os
import signal
import subprocess
import sys

from support import SHMHARNESS
from support.cluster import started


def matrix(cluster, arguments):
    with cluster.namespace("privileged") as namespace:  # some cells need hostIPC
        ours = ["--engine", "kubernetes", "--image", cluster.image, "--namespace", namespace]
        command = cluster.command(*SHMHARNESS, "matrix", *ours, *arguments or ["kubernetes"])
        with subprocess.Popen(command, env=cluster.environment) as harness:
            # Ctrl-C reaches the harness too, and the cluster has to last until that has ended.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, lambda *_: harness.terminate())
        return harness.returncode


def stay_up(cluster, _):
    kubectl = cluster.command(
        cluster.home / "programs/bin/kubectl",
        "--kubeconfig",
        cluster.kubeconfig,
        "--cache-dir",
        cluster.home / "cache",
    )
    print(f"export TEST_CLUSTER={cluster.home}\nalias kubectl='{' '.join(kubectl)}'", flush=True)
    signal.pause()


os.environ["PATH"] += ":/usr/sbin"
signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    with started() as running:
        sys.exit({"matrix": matrix, "up": stay_up}[sys.argv[1]](running, sys.argv[2:]))
except KeyboardInterrupt:
    sys.exit("Interrupted.")
