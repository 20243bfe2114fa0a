"""Translates a cell into a Job. Nothing here talks to a cluster."""

import base64
import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from shmharness.container.faults.registry import FAULTS
from shmharness.host.engines import adapter_files
from shmharness.host.engines.in_image import DETECT_CAPABILITIES, PYTHON
from shmharness.host.engines.kubernetes import template
from shmharness.host.engines.kubernetes.template import merge
from shmharness.model import adapters, monitor_files
from shmharness.model.cell import DEFAULT_SHM_SIZE, HELPER, MAIN, PEER, PROBE, Cell, Conditions
from shmharness.model.conditions import probe_cell
from shmharness.model.job import DIRECTORY, OUT, Job
from shmharness.model.pod_logs import LOGS, WRAPPER
from shmharness.util.sizes import format_quantity

LABEL = "shmharness.run"
_NOBODY = 65534
_HELPER_MEMORY = 64 << 20
_COLLECT_SECONDS, _TIME_TO_LIVE = 180, 300
_CELL_MOUNT = {"name": "shmharness-cell", "mountPath": DIRECTORY}
_NOT_THE_TEMPLATES = ("command", "args", "restartPolicy", "restartPolicyRules")
_KEEP_LOGS = (
    "import signal, sys; from shmharness.model import pod_logs; pod_logs.keep(*sys.argv[1:]); "
    "signal.signal(signal.SIGTERM, lambda *_: None); signal.pause()"
)
_AWAIT_HELPER = (
    "import os, time\n"
    f"while not os.path.exists('{DIRECTORY}/{HELPER}-{monitor_files.READY}'): time.sleep(0.05)"
)
# With these, a pod meets the `restricted` Pod Security level. Quotas often demand requests.
_POD_DEFAULTS = {
    "automountServiceAccountToken": False,
    "enableServiceLinks": False,
    "terminationGracePeriodSeconds": 1,
    "securityContext": {
        "runAsNonRoot": True,
        "runAsUser": _NOBODY,
        "seccompProfile": {"type": "RuntimeDefault"},
    },
}
_CONTAINER_DEFAULTS = {
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}},
}


@dataclass(frozen=True)
class Manifests:
    """Builds the objects of one run.

    `image` has shmharness; without one, nothing is watched. `is_ours` says that it is the image of
    docker/Dockerfile.
    """

    run: str
    image: str | None
    start_seconds: float
    template: dict[str, Any]
    is_ours: bool = False

    def detection(self, name: str) -> Any:
        """Return the Job that prints the capabilities of the image."""
        main = self._container(MAIN, {"command": [PYTHON, "-c", DETECT_CAPABILITIES]})
        return self._job(name, 0, {"containers": [main]})

    def job(self, name: str, job: Job) -> Any:
        """Return the cell's Job. The variables of its `pass_env` come from `secret`."""
        cell, conditions = job.cell, job.cell.conditions
        own = merge(_condition_settings(conditions), _secret_settings(name, cell))
        containers, initial = [self._container(MAIN, own, self._program(job, MAIN))], list[Any]()
        peer = self._container(PEER, own, self._program(job, PEER))
        if conditions.share and cell.fault and FAULTS[cell.fault].uses_engine:
            # Only a sidecar is restarted. Restarting `main` would silently run the cell again.
            initial += [peer | {"restartPolicy": "Always"}]
        elif conditions.share:
            containers += [peer]
        is_watched = bool(cell.runs_command and self.image)
        if is_watched:
            probed = _condition_settings(probe_cell(cell).conditions)
            initial += [self._container(PROBE, probed, _python(job, PROBE))]
        pod_memory = conditions.pod_memory
        spec: dict[str, Any] = {
            "initContainers": initial or None,
            "containers": [self._helper(job), *containers] if self.image else containers,
            "volumes": _volumes(name, cell),
            "hostIPC": conditions.ipc == "host" or None,
            "shareProcessNamespace": is_watched or None,
            "resources": pod_memory and {"limits": {"memory": format_quantity(pod_memory)}},
        }
        if conditions.user:
            user, _, group = conditions.user.partition(":")
            ids = {"runAsUser": int(user), "runAsGroup": int(group) if group else None}
            spec["securityContext"] = ids | {"runAsNonRoot": bool(int(user))}
        described = {"metadata": {"annotations": {"shmharness.cell": cell.id}}}
        return merge(self._job(name, cell.timeout, spec), described)

    def redirects(self, cell: Cell) -> bool:
        """Return whether the helper gets the cell's output. Only a known program can be wrapped."""
        return self.is_ours and (not cell.runs_command or "command" in self._command_settings(cell))

    def secret(self, name: str, cell: Cell) -> Any:
        """Return the Secret with the cell's variables and its adapter's files, or None."""
        data = {f"env-{n}": os.fsencode(each) for n, each in enumerate(cell.variables().values())}
        data |= {f"file-{n}": each.read_bytes() for n, each in enumerate(adapter_files.find(cell))}
        encoded = {key: base64.b64encode(value).decode() for key, value in data.items()}
        return {"metadata": self._metadata(name), "data": encoded} if data else None

    def _metadata(self, name: str | None = None) -> Any:
        return {"name": name, "labels": {LABEL: self.run}}

    def _job(self, name: str, seconds: float, spec: dict[str, Any]) -> Any:
        spread = {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": {LABEL: self.run}},
        }
        has_own = "topologySpreadConstraints" in self.template.get("spec", {})
        pod = merge(
            {"spec": _POD_DEFAULTS | ({} if has_own else {"topologySpreadConstraints": [spread]})},
            self.template,
            {"spec": {"containers": None}},
            {"metadata": self._metadata(), "spec": spec | {"restartPolicy": "Never"}},
        )
        limits = {
            "backoffLimit": 0,
            "activeDeadlineSeconds": round(self.start_seconds + seconds) + _COLLECT_SECONDS,
            "ttlSecondsAfterFinished": _TIME_TO_LIVE,
        }
        head = {"apiVersion": "batch/v1", "kind": "Job", "metadata": self._metadata(name)}
        return head | {"spec": limits | {"template": pod}}

    def _container(self, role: str, *settings: Any, defaults: Any = _CONTAINER_DEFAULTS) -> Any:
        own = {"name": role, "image": self.image} | dict.fromkeys(_NOT_THE_TEMPLATES)
        container = merge({}, defaults, template.container(self.template, role), own, *settings)
        for key in container.keys() & {"command", "args"}:  # kubelet would expand $(NAME)
            container[key] = [word.replace("$", "$$") for word in container[key]]
        return {"name": role} | container

    def _helper(self, job: Job) -> Any:
        cell, memory = job.cell, _HELPER_MEMORY
        command = [PYTHON, "-c", _KEEP_LOGS, *cell.conditions.containers]
        settings = {"command": command, "volumeMounts": [_CELL_MOUNT]}
        if cell.runs_command:
            seconds = cell.timeout + self.start_seconds + _COLLECT_SECONDS
            longer = dataclasses.replace(job, cell=dataclasses.replace(cell, timeout=seconds))
            settings = merge(
                _python(longer, HELPER),
                {"volumeMounts": _shm_mounts(cell.conditions)},
                # kubelet starts the next container, the command's, only after this hook.
                {"lifecycle": {"postStart": {"exec": {"command": [PYTHON, "-c", _AWAIT_HELPER]}}}},
            )
            if cell.conditions.shm == "full" or cell.fault == "shm-fill":  # it is charged for that
                memory += cell.conditions.pod_shm_size or 0
        limit = format_quantity(min(memory, cell.conditions.pod_memory or memory))
        own = {"resources": {"limits": {"cpu": "500m", "memory": limit}}}
        # Only the command's own user may inspect it and send it signals.
        own["securityContext"] = template.container(self.template, MAIN).get("securityContext", {})
        return self._container(HELPER, settings, defaults=merge(_CONTAINER_DEFAULTS, own))

    def _program(self, job: Job, role: str) -> Any:
        program = self._command_settings(job.cell) if job.cell.runs_command else _python(job, role)
        wrapper = LOGS / WRAPPER.name if job.cell.runs_command else WRAPPER
        mount = _CELL_MOUNT | {"mountPath": str(LOGS), "subPath": LOGS.name}
        wrapping = {"command": [str(wrapper), str(LOGS / role)], "volumeMounts": [mount]}
        return merge(wrapping, program) if self.redirects(job.cell) else program

    def _command_settings(self, cell: Cell) -> Any:
        image, docker = cell.image or self.image, cell.conditions.docker
        variables = {"SHMHARNESS_CELL": cell.id, "SHMHARNESS_OUT": f"{DIRECTORY}/{OUT}"}
        # The entry point of the harness's own image is `shmharness`, and not a way to run commands.
        key = "command" if image == self.image and self.is_ours and cell.command else "args"
        words = {key: cell.command or None}
        if "entrypoint" in docker:  # an empty one removes the image's
            words = {"command": [*filter(None, [docker["entrypoint"]]), *cell.command] or [""]}
        return words | {
            "image": image,
            "workingDir": docker.get("working_dir"),
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "volumeMounts": [_CELL_MOUNT | {"mountPath": f"{DIRECTORY}/{OUT}", "subPath": OUT}],
        }


def _python(job: Job, role: str) -> Any:
    return {"command": [PYTHON, *job.arguments(role, DIRECTORY)], "volumeMounts": [_CELL_MOUNT]}


def _condition_settings(conditions: Conditions) -> Any:
    limits = {"memory": format_quantity(conditions.memory)} if conditions.memory else {}
    limits |= {"cpu": f"{round(conditions.cpus * 1000)}m"} if conditions.cpus else {}
    return {
        "resources": {"limits": limits, "requests": limits} if limits else {},
        "securityContext": {"readOnlyRootFilesystem": True} if conditions.read_only else {},
        "volumeMounts": _shm_mounts(conditions),
    }


def _shm_mounts(conditions: Conditions) -> list[Any]:
    mount = {"name": "shmharness-shm", "mountPath": "/dev/shm"}
    if conditions.shm == "read-only":
        return [mount | {"readOnly": True}]
    return [mount] if conditions.shm_size else []


def _secret_settings(name: str, cell: Cell) -> Any:
    variables = [
        {"name": variable, "valueFrom": {"secretKeyRef": {"name": name, "key": f"env-{number}"}}}
        for number, variable in enumerate(cell.pass_env)
    ]
    mount = {"name": "shmharness-adapter", "mountPath": f"{DIRECTORY}/{adapters.COPY_DIRECTORY}"}
    return {"env": variables, "volumeMounts": [mount] * adapters.is_file(cell.adapter)}


def _volumes(name: str, cell: Cell) -> list[Any]:
    conditions = cell.conditions
    volumes: list[Any] = [{"name": _CELL_MOUNT["name"], "emptyDir": {}}]
    if _shm_mounts(conditions):
        # kubelet caps the volume at the pod's limit, which the helper's must not raise.
        size = conditions.shm_size if conditions.pod_memory else conditions.pod_shm_size
        memory = {"medium": "Memory", "sizeLimit": format_quantity(size or DEFAULT_SHM_SIZE)}
        volumes.append({"name": "shmharness-shm", "emptyDir": memory})
    if items := [
        {"key": f"file-{number}", "path": str(adapter_files.relative_path(cell, path))}
        for number, path in enumerate(adapter_files.find(cell))
    ]:
        secret = {"secretName": name, "items": items}
        volumes.append({"name": "shmharness-adapter", "secret": secret})
    return volumes
