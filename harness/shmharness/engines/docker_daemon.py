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
from docker.context import ContextAPI

from shmharness.engines.docker_ssh import tunnel
from shmharness.errors import CannotRunError

_START_SECONDS = 60
_STOP_SECONDS = 30
_CONNECTIONS = 64


class NoDockerError(CannotRunError):
    pass


class RemoteEngineError(NoDockerError):
    def __init__(self) -> None:
        super().__init__(
            "the Docker engine cannot see this machine's files, so cells cannot mount its Python. "
            "Build docker/Dockerfile on that engine, and run `shmharness matrix --image IMAGE`. "
            "`run` and `size` need an engine on this machine, or --engine namespaces"
        )


@contextlib.contextmanager
def connect() -> Iterator[tuple[docker.DockerClient, bool]]:
    """Yield a client on a local socket, and whether its engine was started for this run."""
    if not _address().startswith(("unix://", "http+unix://")):
        raise RemoteEngineError
    with contextlib.ExitStack() as cleanup:
        if client := _running_engine():
            private = False
        else:
            _check_may_start()
            client, private = cleanup.enter_context(_private_daemon()), True
        cleanup.callback(client.close)
        yield client, private


@contextlib.contextmanager
def connect_anywhere() -> Iterator[tuple[docker.DockerClient, bool]]:
    """As `connect`, for the user's own image, which an engine that is started now would lack."""
    with contextlib.ExitStack() as cleanup:
        if (address := _address()).startswith("ssh://"):
            client = _behind_tunnel(cleanup.enter_context(tunnel(address)), address)
        elif found := _running_engine():
            client = found
        else:
            raise NoDockerError("--image needs a running Docker engine, and none answers this user")
        cleanup.callback(client.close)
        yield client, False


def _address() -> str:
    """Where the `docker` command would go."""
    try:
        named = os.environ.get("DOCKER_HOST") or ContextAPI.kwargs_from_context().get("base_url")
    except docker.errors.DockerException as error:
        raise NoDockerError(f"the Docker context cannot be read: {error}") from None
    return str(named or "unix://")


def _behind_tunnel(near: str, address: str) -> docker.DockerClient:
    try:
        return docker.DockerClient(near, max_pool_size=_CONNECTIONS)
    except docker.errors.DockerException:
        raise CannotRunError(
            f"ssh reaches {address}, but no engine there. Its sshd has to allow forwarding, and "
            "its user to open the engine's socket. If that is not the usual one, add its path, "
            "as in ssh://HOST/run/user/1000/docker.sock"
        ) from None


def _running_engine() -> docker.DockerClient | None:
    try:
        return docker.from_env(max_pool_size=_CONNECTIONS)
    except docker.errors.DockerException as error:
        for variable in ("DOCKER_HOST", "DOCKER_CONTEXT"):
            if value := os.environ.get(variable):
                raise NoDockerError(
                    f"{variable}={value} names an engine that does not answer"
                ) from error
        return None


def _check_may_start() -> None:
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
