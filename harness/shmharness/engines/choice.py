"""Which engine a run uses."""

import contextlib
from collections.abc import Iterator

from shmharness.engines.base import Engine
from shmharness.engines.docker_engine import open_docker


@contextlib.contextmanager
def open_engine(name: str | None) -> Iterator[Engine]:
    with open_docker() as engine:
        yield engine
