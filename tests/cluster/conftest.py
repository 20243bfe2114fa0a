"""Tests on a real Kubernetes cluster: `tox -e kubernetes-tests`, as root."""

import pytest

from support.cluster import started
from support.cluster.runs import Runs


@pytest.fixture(scope="session")
def cluster():
    with started() as running:
        yield running


@pytest.fixture
def namespace(cluster):
    """A new namespace that enforces the `restricted` Pod Security level."""
    with cluster.namespace() as name:
        yield name


@pytest.fixture
def runs(cluster, namespace, tmp_path):
    return Runs(cluster, namespace, tmp_path)
