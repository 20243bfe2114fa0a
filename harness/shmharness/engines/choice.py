"""Which engine a run uses. One that was asked for by name never gives way to another."""

import contextlib
from collections.abc import Iterator

from shmharness.engines.base import Engine
from shmharness.engines.docker_daemon import NoDockerError
from shmharness.engines.docker_engine import open_docker
from shmharness.engines.namespaces import NamespaceEngine
from shmharness.errors import CannotRunError

_HOW_TO_GET_DOCKER = (
    "To get Docker, install it (`apt-get install docker.io`, or ci/install-docker in a checkout), "
    "and run as root or as a member of the docker group"
)


@contextlib.contextmanager
def open_engine(name: str | None) -> Iterator[Engine]:
    if name == "namespaces":
        yield NamespaceEngine(f"not Docker, as asked. {_HOW_TO_GET_DOCKER}")
        return
    with contextlib.ExitStack() as cleanup:
        try:
            engine: Engine = cleanup.enter_context(open_docker())
        except NoDockerError as no_docker:
            engine = _without_docker(f"{no_docker}. {_HOW_TO_GET_DOCKER}", may_fall_back=not name)
        yield engine


def _without_docker(why: str, *, may_fall_back: bool) -> Engine:
    if not may_fall_back:
        raise CannotRunError(why)
    try:
        return NamespaceEngine(f"not Docker, because {why}")
    except CannotRunError as error:
        raise CannotRunError(f"{error}, and {why}") from None
