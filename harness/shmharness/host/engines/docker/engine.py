"""Creates and removes the containers of each cell.

Every container, network and volume is labelled with its run, so that a later run can remove those
of a run that was killed.
"""

import contextlib
import logging
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import docker
from docker.models.containers import Container

from shmharness.host.engines import adapter_files, scratch
from shmharness.host.engines.base import EngineOptions, LaunchError, UnmetConditionsError
from shmharness.host.engines.docker import daemon
from shmharness.host.engines.docker.containers import DockerLaunch, fetch_cores
from shmharness.host.engines.docker.python.base import PythonSource
from shmharness.host.engines.docker.python.image import ImagePython
from shmharness.host.engines.docker.python.mounted import MountedPython
from shmharness.host.engines.docker.reproduce import shell_commands
from shmharness.host.engines.docker.spec import LABEL, make_spec
from shmharness.model import adapters
from shmharness.model.cell import MAIN, Cell
from shmharness.model.job import DIRECTORY, Job
from shmharness.model.observe import SHM
from shmharness.util.errors import CannotRunError
from shmharness.util.log_file import copy_head_and_tail

# Beside its own errors, the SDK raises those of `requests`, and ValueError for a bad option.
_ENGINE_ERRORS = (docker.errors.DockerException, OSError, ValueError)
# Phrases in a rootless engine's errors, and the feature that each one means it cannot provide.
_ROOTLESS_ERRORS = {
    "/dev/mqueue": "the host's ipc",
    "rootless netns": "a network",
    "setting up Pasta": "a network",
}
# How runc and crun say that a command cannot be started.
_MISSING_PROGRAM = re.compile(r'exec: ".*(?=: unknown|: OCI)|executable file .* not found.*')
# The prefixes of the options that need a cgroup.
_CGROUP_OPTIONS = (
    *("blkio_", "cgroup_parent", "cpu", "device_cgroup", "device_read", "device_write"),
    *("kernel_memory", "mem", "oom_kill", "pids_"),
)

_log = logging.getLogger("shmharness")


class DockerEngine:
    """Implements `base.Engine` for Docker and Podman. Create it with `open_engine`."""

    name = platform = "docker"

    def __init__(
        self,
        client: docker.DockerClient,
        labels: dict[str, str],
        python: PythonSource,
        *,
        private: bool,
    ) -> None:
        self._client, self._labels, self._python = client, labels, python
        self.image, self.capabilities = python.image, python.capabilities
        self.replay_options: list[str] = []
        self._private_address = daemon.socket_address(client) if private else None
        self._warnings: dict[str | None, list[str]] = {}
        client.api.hooks["response"].append(self._record_warnings)
        version = client.version()
        self._is_podman = "Podman" in str(version.get("Components"))
        product = f"{'Podman' if self._is_podman else 'Docker'} {version['Version']}"
        self.note = ", ".join([product, *["started for this run"] * private, *python.notes])
        info = client.info()
        # Without cgroups, Podman still lists every controller, and silently ignores the limits.
        self._lacks_cgroups = info.get("CgroupDriver") == "none" or (
            daemon.is_rootless(client) and info.get("CgroupVersion") != "2"
        )

    def _record_warnings(self, response: Any, **_: object) -> None:
        """Keep the warnings from creating a container, which the SDK discards."""
        if response.ok and "/containers/create" in response.url:
            created = response.json()
            # The warning about IP forwarding does not matter, because cells have no outside
            # network.
            self._warnings[created["Id"]] = [
                warning for warning in created.get("Warnings") or () if "forwarding" not in warning
            ]

    def why_unsupported(self, cell: Cell) -> str | None:
        """Return why the engine's cgroups, networks or Python rule the cell out, or None."""
        if cell.conditions.pod_memory:
            return "Docker has no pods, so pod_memory needs --engine kubernetes"
        if self._lacks_cgroups and (needed := _cgroup_requirements(cell)):
            return (
                f"this engine has no cgroups, for {' and '.join(needed)}; "
                "a rootless one gets them only from systemd, on cgroup v2"
            )
        if (network := cell.conditions.network) and not self._has_network(network):
            return f"this engine has no network {network!r}; `docker network ls` lists them"
        return self._python.why_unsupported(cell)

    def _has_network(self, name: str) -> bool:
        return any(name == each["Name"] for each in self._client.api.networks())

    @contextlib.contextmanager
    def launch(self, job: Job, directory: Path) -> Iterator[DockerLaunch]:
        """Create and start the cell's containers. On exit, save their logs and remove them."""
        launch = DockerLaunch(job.cell, self._python, directory, is_podman=self._is_podman)
        try:
            with contextlib.ExitStack() as cleanup:
                shared = cleanup.enter_context(self._python.share(directory))
                spec = make_spec(job, self._python, shared, f"shmharness-{secrets.token_hex(4)}")
                if spec.network:
                    network = self._client.networks.create(
                        spec.network, internal=True, labels=self._labels
                    )
                    cleanup.callback(network.remove)
                containers = {}
                for role, options in spec.containers.items():
                    log = directory / f"{role}.log"
                    streams_output = role == MAIN and job.cell.runs_command
                    containers[role] = self._create(
                        options, log, cleanup, streams_output=streams_output
                    )
                    if role == MAIN:
                        cleanup.callback(self._python.collect, containers[role], directory)
                if self.image and adapters.is_file(job.cell.adapter):  # nothing can be mounted
                    containers[MAIN].put_archive(DIRECTORY, adapter_files.archive(job.cell))
                if job.keep_cores:
                    pattern = self.capabilities.core_pattern
                    cleanup.callback(fetch_cores, containers[MAIN], directory, pattern)
                launch.warnings += self._take_warnings(containers.values())
                if job.cell.runs_command and not job.cell.conditions.mounts_own_shm:
                    _check_nothing_hides_shm(containers[MAIN])
                cleanup.callback(launch.finish)
                launch.start(containers, streams_output=job.cell.runs_command)
                if job.shell:
                    python = [*self._python.options["entrypoint"], *job.arguments(MAIN, DIRECTORY)]
                    launch.open_shell(["sh"] if job.cell.image else python, self._private_address)
                yield launch
        except docker.errors.ImageNotFound:
            name = job.cell.image or self._python.options["image"]
            message = f"this engine has no image {name!r}; pull or build it"
            raise UnmetConditionsError(message) from None
        except _ENGINE_ERRORS as error:
            why = getattr(error, "explanation", None) or str(error)
            if job.cell.runs_command and (missing := _MISSING_PROGRAM.search(why)):
                raise UnmetConditionsError(f"cannot start the command: {missing[0]}") from error
            for words, what in _ROOTLESS_ERRORS.items():
                if words in why:
                    raise UnmetConditionsError(f"this engine cannot give {what}: {why}") from error
            raise LaunchError(why) from error

    def _create(
        self,
        options: dict[str, Any],
        log: Path,
        cleanup: contextlib.ExitStack,
        *,
        streams_output: bool,
    ) -> Container:
        no_log_driver: Any = {"log_config": {"type": "none"}} if streams_output else {}
        container = self._client.containers.create(**self._sdk_arguments(options) | no_log_driver)
        cleanup.callback(container.remove, force=True, v=True)
        if not streams_output:
            cleanup.callback(_save_log, container, log)
        return container

    def _take_warnings(self, containers: Iterable[Container]) -> list[str]:
        """Return the containers' warnings. Raise if one says that an option was "discarded"."""
        found = (each for container in containers for each in self._warnings.pop(container.id, []))
        warnings = list(dict.fromkeys(found))
        if dropped := [warning for warning in warnings if "discarded" in warning]:
            raise UnmetConditionsError(" ".join(dropped))
        return warnings

    def _sdk_arguments(self, options: dict[str, Any]) -> dict[str, Any]:
        """Add the run's label, and resolve variables and profiles as the `docker` command does."""
        variables = {
            name: os.environ.get(name) if value is None else value
            for name, value in options.get("environment", {}).items()
        }
        return options | {
            "environment": {name: value for name, value in variables.items() if value is not None},
            "labels": options.get("labels", {}) | self._labels,
            "security_opt": list(
                map(self._inline_seccomp_profile, options.get("security_opt", ()))
            ),
            "use_config_proxy": False,
            # If the harness dies, a private daemon can then stop without a grace period.
            "stop_signal": options.get("stop_signal", "SIGKILL"),
        }

    def _inline_seccomp_profile(self, option: str) -> str:
        """Replace a seccomp profile's path with its text for Docker. Podman takes the path."""
        kind, _, value = option.partition("=")
        is_file = kind == "seccomp" and value not in ("unconfined", "builtin")
        return f"seccomp={Path(value).read_text()}" if is_file and not self._is_podman else option

    def shell_commands(self, job: Job) -> list[str]:
        """Return the `docker` commands that reproduce the cell."""
        return shell_commands(job, self._python)


def _cgroup_requirements(cell: Cell) -> list[str]:
    conditions = cell.conditions
    needed = [key for key in ("memory", "cpus", "one_cpu") if getattr(conditions, key)]
    needed += [f"docker.{name}" for name in conditions.docker if name.startswith(_CGROUP_OPTIONS)]
    return needed + ["a pause"] * (cell.fault == "container-pause")


def _check_nothing_hides_shm(container: Container) -> None:
    """Reject a mount on /dev/shm from an image's VOLUME or `volumes_from`, which no cell shows."""
    for mount in container.attrs["Mounts"]:
        if (target := Path(mount["Destination"])).is_relative_to(SHM):
            raise UnmetConditionsError(
                f"the command would get a mount on {target}, which can be neither sized nor "
                "watched; remove it from the image's VOLUME, or from the options"
            )


def _remove_leftovers(api: docker.APIClient, has_ended: Callable[[str], bool]) -> None:
    """Remove the containers, networks and volumes of each run whose id `has_ended` accepts."""
    labelled: Any = {"label": LABEL}
    steps: list[tuple[Callable[[], list[Any]], Callable[[Any], None]]] = [
        (
            lambda: api.containers(all=True, filters=labelled),
            lambda found: api.remove_container(found["Id"], v=True, force=True),
        ),
        (lambda: api.networks(filters=labelled), lambda found: api.remove_network(found["Id"])),
        (
            lambda: api.volumes(filters=labelled)["Volumes"] or [],
            lambda found: api.remove_volume(found["Name"]),
        ),
    ]
    for find, remove in steps:
        with _logged_failure():
            for found in find():
                if has_ended(found["Labels"][LABEL]):
                    with _logged_failure(), contextlib.suppress(docker.errors.NotFound):
                        remove(found)


@contextlib.contextmanager
def _logged_failure() -> Iterator[None]:
    try:
        yield
    except _ENGINE_ERRORS as error:
        _log.warning("could not clean up: %s", error)


def _save_log(container: Container, path: Path) -> None:
    with _logged_failure():
        copy_head_and_tail([container.logs()], path)


@contextlib.contextmanager
def open_engine(options: EngineOptions) -> Iterator[DockerEngine]:
    """Connect to Docker and yield the engine. On exit, remove whatever the run has left.

    Cells use the Python of `options.image`, or else this machine's. Raises CannotRunError, or its
    subclass NoDockerError if the machine has no Docker.
    """
    image = options.image
    with contextlib.ExitStack() as cleanup:
        client, private = cleanup.enter_context(daemon.connect(for_image=bool(image)))
        run = scratch.run_id(cleanup.enter_context(scratch.directory()))
        labels = {LABEL: run}
        _remove_leftovers(client.api, scratch.has_died)
        # For what a cell could not remove, such as a container whose creation timed out.
        cleanup.callback(_remove_leftovers, client.api, lambda other: other == run)
        try:
            python = ImagePython(client, labels, image) if image else MountedPython(client, labels)
            engine = DockerEngine(client, labels, python, private=private)
        except _ENGINE_ERRORS as error:
            why = getattr(error, "explanation", None) or error
            raise CannotRunError(f"the Docker engine failed: {why}") from error
        yield engine
