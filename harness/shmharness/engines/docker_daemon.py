"""Finding a Docker engine, or starting a private one."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import docker
import tenacity

from shmharness.errors import CannotRunError

_START_SECONDS = 60
_STOP_SECONDS = 30
_CONNECTIONS = 64


class NoDockerError(CannotRunError):
    pass


@contextlib.contextmanager
def connect() -> Iterator[tuple[docker.DockerClient, bool]]:
    """Yield a client, and whether the engine is one that was started for this run."""
    with contextlib.ExitStack() as cleanup:
        try:
            client, private = docker.from_env(max_pool_size=_CONNECTIONS), False
        except docker.errors.DockerException as error:
            _check_may_start(error)
            client, private = cleanup.enter_context(_private_daemon()), True
        cleanup.callback(client.close)
        if not client.api.base_url.startswith("http+docker://local"):
            raise NoDockerError(
                "the Docker engine is not on a local socket, and cells mount this machine's Python"
            )
        yield client, private


def _check_may_start(error: Exception) -> None:
    for variable in ("DOCKER_HOST", "DOCKER_CONTEXT"):
        if value := os.environ.get(variable):
            raise NoDockerError(
                f"{variable}={value} names an engine that does not answer"
            ) from error
    if not shutil.which("dockerd"):
        raise NoDockerError("no Docker engine answers, and dockerd is not on the PATH")
    if os.geteuid() != 0:
        raise NoDockerError("no Docker engine answers this user, and only root may start dockerd")


@contextlib.contextmanager
def _private_daemon() -> Iterator[docker.DockerClient]:
    # Not under TMPDIR, which may be deep: the daemon's socket paths have to fit in 108 bytes.
    with tempfile.TemporaryDirectory(prefix="shmd", dir="/tmp") as name:
        home = Path(name)
        (home / "daemon.json").write_text("{}")
        address = f"unix://{home}/docker.sock"
        command = [
            # It dies with us, and has a network namespace of its own, to leave the host's alone.
            *("setpriv", "--pdeathsig", "TERM", "unshare", "--net", "dockerd"),
            *("--config-file", home / "daemon.json", "--pidfile", home / "pid", "--host", address),
            *("--data-root", home / "data", "--exec-root", home / "exec"),
            *("--bridge=none", "--iptables=false", "--ip6tables=false"),
            *("--ip-forward=false", "--ip-masq=false"),
        ]
        with (home / "log").open("wb") as log:
            # In a session of its own, so that Ctrl-C leaves it up while containers are removed.
            daemon = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, start_new_session=True
            )
        try:
            yield _await_daemon(daemon, address, home / "log")
        finally:
            _stop(daemon, home)


def _await_daemon(daemon: subprocess.Popen[bytes], address: str, log: Path) -> docker.DockerClient:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda _: daemon.poll() is None),
        stop=tenacity.stop_after_delay(_START_SECONDS),
        wait=tenacity.wait_fixed(0.1),
        reraise=True,
    )
    try:
        return retrying(docker.DockerClient, address, max_pool_size=_CONNECTIONS)
    except docker.errors.DockerException:
        last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
        raise NoDockerError(f"dockerd did not start:\n{last_lines}") from None


def _stop(daemon: subprocess.Popen[bytes], home: Path) -> None:
    daemon.terminate()
    try:
        daemon.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()
    points = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
    for point in reversed(points):
        if Path(point).is_relative_to(home):
            subprocess.run(["umount", "--lazy", point], check=False)
