"""The fixtures for testing a router on one thread."""

import pytest

from shmtransport._group.state import GroupState
from support.routers import Ranks


@pytest.fixture
def ranks(monkeypatch, fake_time, never_sleeps):
    ranks = Ranks(monkeypatch)
    yield ranks
    ranks.router._poller.close()


@pytest.fixture
def state(ranks):
    return GroupState(0, ranks.router, 2, [0], None)
