"""Finds the engines, and chooses one for a run.

An engine is a module or a package here that defines `open_engine`, and is named after it.
"""

import contextlib
import importlib
import pkgutil
from collections.abc import Callable, Iterator

from shmharness.host import engines
from shmharness.host.engines import scratch
from shmharness.host.engines.base import Engine, EngineOptions
from shmharness.host.engines.docker.daemon import (
    EngineUnreachableError,
    NoDockerError,
    stop_processes_in,
)
from shmharness.host.engines.namespaces import NamespaceEngine
from shmharness.util.errors import CannotRunError

# It raises CannotRunError if the engine is not available.
Opener = Callable[[EngineOptions], contextlib.AbstractContextManager[Engine]]

_HOW_TO_GET_DOCKER = (
    "To get Docker, install it (`apt-get install docker.io`, or ci/install-docker in a checkout), "
    "and run as root or as a member of the docker group. In a container, mount the engine's "
    "socket, and use `matrix --image`"
)


def find_engines() -> dict[str, Opener]:
    """Return the function that opens each engine, by the engine's name."""
    found, prefix = {}, f"{engines.__name__}."
    for each in pkgutil.walk_packages(engines.__path__, prefix):
        if opener := getattr(importlib.import_module(each.name), "open_engine", None):
            found[each.name.removeprefix(prefix).partition(".")[0]] = opener
    return found


@contextlib.contextmanager
def choose_engine(options: EngineOptions) -> Iterator[Engine]:
    """Yield the engine that the options name, after cleaning up what killed runs have left behind.

    With no name, it uses Docker, and falls back to namespaces only if the machine has no Docker at
    all. Raises CannotRunError if the engine is not available.
    """
    name, image = options.engine, options.image
    for directory in scratch.abandoned():
        stop_processes_in(directory)
        scratch.remove(directory)
    if not (opener := find_engines().get(name or "docker")):  # the name came from a results file
        raise CannotRunError(f"this release has no engine {name!r}; choose one with --engine")
    with contextlib.ExitStack() as cleanup:
        try:
            engine = cleanup.enter_context(opener(options))
        except NoDockerError as no_docker:
            why = f"{no_docker}. {_HOW_TO_GET_DOCKER}"
            engine = _without_docker(why, may_fall_back=not (name or image))
        except EngineUnreachableError as error:
            hint = "" if image else ". To do without Docker, pass --engine namespaces"
            raise CannotRunError(f"{error}{hint}") from None
        yield engine


def _without_docker(why: str, *, may_fall_back: bool) -> Engine:
    if not may_fall_back:
        raise CannotRunError(why)
    try:
        return NamespaceEngine(f"not Docker, because {why}")
    except CannotRunError as error:
        raise CannotRunError(f"{error}, and {why}") from None
