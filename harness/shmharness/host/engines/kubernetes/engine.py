"""Opens the cluster, checks the image, and starts the Job of each cell."""

import contextlib
import dataclasses
import itertools
import secrets
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

from shmharness.container.faults.registry import FAULTS
from shmharness.diagnose.cluster import Cluster, ClusterError
from shmharness.host.engines import adapter_files, in_image
from shmharness.host.engines.base import EngineOptions, LaunchError, UnmetConditionsError
from shmharness.host.engines.kubernetes import template
from shmharness.host.engines.kubernetes.launch import PodLaunch
from shmharness.host.engines.kubernetes.manifest import LABEL, Manifests
from shmharness.host.engines.kubernetes.pod import Pod
from shmharness.model import pod_logs
from shmharness.model.capabilities import Capabilities
from shmharness.model.cell import HELPER, MAIN, Cell
from shmharness.model.job import ANY_NODE, Job
from shmharness.model.outcome import NEEDS_DOCKER
from shmharness.util.errors import CannotRunError
from shmharness.util.text import as_text, shell_line

_START_SECONDS = 600
_MAX_RESTARTS = 3  # kubelet then waits 40 s or more before the next one
_OUR_PREFIX = "/opt/shmtransport"  # in docker/Dockerfile


class KubernetesEngine:
    """Implements `base.Engine`. Raises CannotRunError if the cluster or the image is unusable."""

    name = platform = "kubernetes"

    def __init__(self, options: EngineOptions) -> None:
        if not (image := options.image or options.command_image):
            raise CannotRunError("--engine kubernetes needs an --image that the nodes can pull")
        pod_template = template.read(options.pod_template) if options.pod_template else {}
        self._cluster = cluster = Cluster(options.context, options.namespace)
        cluster.cancelled = options.cancelled
        run, self._numbers = secrets.token_hex(5), itertools.count()
        self._manifests = Manifests(
            run, image, options.start_timeout or _START_SECONDS, pod_template
        )
        announcement = f"Creating Jobs in {cluster}, at {cluster.server}, labelled {LABEL}={run}"
        print(as_text(announcement), file=sys.stderr, flush=True)
        version = cluster.request("GET", "/version")["gitVersion"]
        self.note = f"Kubernetes {version}, {cluster}, image {image}"
        self.image: str | None = image
        try:
            found = self._detect_capabilities(image)
        except in_image.WrongImageError:
            if options.image:
                raise
            found, self.image = Capabilities("", "", None, [0], [], False, False, ""), None
            self.note += ", which lacks this shmharness, so commands are not watched"
        self.capabilities = dataclasses.replace(found, ipc_namespace=ANY_NODE, shm_device=None)
        self._manifests = dataclasses.replace(
            self._manifests, image=self.image, is_ours=found.prefix == _OUR_PREFIX
        )
        self._place = [f"--context={cluster.context}"] * bool(cluster.context)
        self._place += [f"--namespace={cluster.namespace}"]
        self.replay_options = ["--engine=kubernetes", *self._place]
        if options.pod_template:
            self.replay_options += [f"--pod-template={options.pod_template.absolute()}"]

    def _new_name(self) -> str:
        return f"shmharness-{self._manifests.run}-{next(self._numbers)}"

    def _detect_capabilities(self, image: str) -> Capabilities:
        pod = Pod(self._cluster, "The check of the image", self._manifests.start_seconds)
        try:
            with pod.run(self._manifests.detection(self._new_name())):
                lines = b"".join(pod.follow_log(MAIN)).decode(errors="replace").splitlines()
        except (LaunchError, UnmetConditionsError) as error:
            raise CannotRunError(f"cannot run a pod of the image {image!r}: {error}") from None
        printed = list(itertools.takewhile(lambda line: not line.startswith("Traceback"), lines))
        failure = pod.failure()
        return in_image.read_capabilities(image, printed, failure and [failure, *lines][-1])

    def why_unsupported(self, cell: Cell) -> str | None:
        """Return which of the cell's settings a pod cannot have, or None if it can have all."""
        conditions = cell.conditions
        passed = {"environment", *("working_dir", "entrypoint") * cell.runs_command}
        options = ", ".join(sorted(conditions.docker.keys() - passed))
        is_killed = conditions.share and cell.fault and FAULTS[cell.fault].uses_engine
        lacks = {
            f'ipc = "{conditions.ipc}"': conditions.ipc in ("none", "container"),
            "the host's ipc with a shm_size": conditions.ipc == "host" and conditions.shm_size,
            f'share = "{conditions.share}"': conditions.share not in (None, "pod"),
            "a seccomp profile that denies memfd": conditions.memfd == "denied",
            "one chosen CPU": conditions.one_cpu,
            "a pause": cell.fault == "container-pause",
            f"more than {_MAX_RESTARTS} prompt restarts": is_killed and cell.rounds > _MAX_RESTARTS,
            "a user's name": not (conditions.user or "0").replace(":", "").isdecimal(),
            "a Docker network": conditions.network,
            f"the docker options {options}": options,
            "this machine's files": cell.directory or cell.python_prefix or cell.peer,
        }
        if lacking := [what for what, is_needed in lacks.items() if is_needed]:
            return f"{NEEDS_DOCKER}: Kubernetes has no setting for {' or '.join(lacking)}"
        needs_helper = cell.fault or cell.runs_server or conditions.shm == "full" or not cell.image
        if needs_helper and not self.image:
            return "this needs shmharness in the pod; name an image that has it in --watcher-image"
        return None

    @contextlib.contextmanager
    def launch(self, job: Job, directory: Path) -> Iterator[PodLaunch]:
        """Create the cell's Job. On exit, fetch its files and delete it."""
        if job.shell or job.keep_cores:
            raise UnmetConditionsError("--shell and --core need --engine docker")
        name, manifests, conditions = self._new_name(), self._manifests, job.cell.conditions
        named = dataclasses.replace(job.cell, pass_env=list(job.cell.variables()))
        manifest = manifests.job(name, dataclasses.replace(job, cell=named))
        pod = Pod(self._cluster, job.cell.id, manifests.start_seconds)
        try:
            with pod.run(manifest, manifests.secret(name, job.cell)):
                if conditions.pod_memory and not pod.object["spec"].get("resources"):
                    raise UnmetConditionsError("this cluster ignores a pod's own limits")
                launch = PodLaunch(self._cluster, pod, job.cell, directory, manifests)
                if conditions.shm_size and conditions.pod_shm_size != conditions.shm_size:
                    launch.warnings.append("Kubernetes caps /dev/shm at the pod's memory limit")
                yield launch
                launch.finish()
        except ClusterError as error:
            raise LaunchError(str(error)) from None

    def shell_commands(self, job: Job) -> list[str]:
        """Return the `kubectl` commands that create the cell's Job, with its manifest."""
        name, kubectl = "shmharness-again", shell_line(["kubectl", *self._place])
        data = [
            f'--from-literal=env-{number}="$(printenv {shlex.quote(variable)})"'
            for number, variable in enumerate(job.cell.pass_env)
        ]
        files = enumerate(adapter_files.find(job.cell))
        data += [shell_line([f"--from-file=file-{number}={path}"]) for number, path in files]
        manifest = yaml.safe_dump(
            self._manifests.job(name, job), sort_keys=False, width=sys.maxsize
        )
        follow = f"logs job/{name} --container {MAIN} --follow"
        if self._manifests.redirects(job.cell):
            follow = f"exec job/{name} -c {HELPER} -- python3 -m {pod_logs.__name__} {MAIN}"
        return [
            *[" ".join([kubectl, "create secret generic", name, *data])] * bool(data),
            f"{kubectl} create -f - <<'END'\n{manifest}END",
            f"{kubectl} wait job/{name} --for=jsonpath={{.status.active}}=1",
            f"{kubectl} wait pod -l job-name={name} --for=jsonpath={{.status.phase}}=Running",
            f"{kubectl} {follow}",
            f"{kubectl} delete job/{name}" + f" secret/{name}" * bool(data),
        ]


def open_engine(options: EngineOptions) -> contextlib.AbstractContextManager[KubernetesEngine]:
    """Return the engine. Each Job is deleted by its own launch, so nothing is left to close."""
    return contextlib.nullcontext(KubernetesEngine(options))
