"""These tests need root, dockerd, mmdebstrap, Compose, ssh, and the machine's package sources."""

import pytest

from support import remote_engine


@pytest.fixture(scope="session")
def bare_remote():
    with remote_engine.started() as remote:
        yield remote


@pytest.fixture(scope="session")
def remote(bare_remote):
    """The same, once it has the image `shmharness`."""
    remote_engine.build_image(bare_remote)
    return bare_remote
