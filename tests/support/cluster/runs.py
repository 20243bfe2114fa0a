"""Runs the harness on a namespace of the cluster, and reads its results."""

import contextlib
import json
import subprocess

from shmharness.host.results import results_json
from support import SHMHARNESS
from support.cluster import eventually

# A shell line that runs until `Runs.release` is called.
HELD = 'echo started; until [ -e "$SHMHARNESS_OUT/end" ]; do sleep 0.1; done'


class Runs:
    def __init__(self, cluster, namespace, directory):
        self.cluster, self.namespace, self.directory = cluster, namespace, directory
        self.out = directory / "out"

    def words(self, command, *words, image=None):
        place = ["--engine=kubernetes", "--namespace", self.namespace, "--out", self.out]
        return [command, *place, "--image", image or self.cluster.image, *words]

    def run(self, command, *words, image=None, **options):
        return self.cluster.shmharness(*self.words(command, *words, image=image), **options)

    @contextlib.contextmanager
    def started(self, command, *words, image=None):
        """Yield the harness's process. Its output goes to a pipe."""
        with subprocess.Popen(
            self.cluster.command(*SHMHARNESS, *self.words(command, *words, image=image)),
            env=self.cluster.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    @property
    def cells(self):
        return {cell.id: cell for cell in results_json.read(self.out).cells}

    @property
    def cell(self):
        (only,) = self.cells.values()
        return only

    def file(self, name):
        return self.out / self.cell.worst.folder / name

    def write(self, name, content):
        (self.directory / name).write_text(
            content if isinstance(content, str) else json.dumps(content)
        )
        return self.directory / name

    def objects(self, kinds="jobs,pods,secrets"):
        return self.cluster.get(kinds, "--namespace", self.namespace)["items"]

    def kubectl(self, *words, **options):
        return self.cluster.kubectl("--namespace", self.namespace, *words, **options)

    def apply(self, kind, name, **fields):
        head = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}
        self.cluster.apply(self.namespace, head | fields)

    def running_cell(self):
        """Wait until a cell's main container runs, and return its pod's name."""

        def names():
            return [
                pod["metadata"]["name"]
                for pod in self.objects("pods")
                for each in pod["status"].get("containerStatuses", ())
                if pod["spec"]["containers"][0]["name"] == "helper"
                and (each["name"], "running" in each["state"]) == ("main", True)
            ]

        return eventually(names)[0]

    def release(self, pod):
        self.kubectl("exec", pod, "--container=main", "--", "touch", "/cell/out/end", status=None)
