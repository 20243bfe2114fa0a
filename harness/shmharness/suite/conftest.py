import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from shmharness.inside.ends import two_processes
from shmharness.inside.job import Job
from shmharness.inside.stage import Stage
from shmharness.suite.launch import FOLDER_VARIABLE, JOB_VARIABLE
from shmharness.suite.support import Pair


@pytest.fixture(scope="session")
def stage() -> Stage:
    return Stage(Job.from_json(os.environ[JOB_VARIABLE]), Path(os.environ[FOLDER_VARIABLE]))


@pytest.fixture
def pair(stage: Stage) -> Iterator[Pair]:
    with two_processes(stage) as processes:
        yield Pair(stage, processes)
