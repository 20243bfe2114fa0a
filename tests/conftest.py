import os
import signal

import hypothesis
import pytest

import shmtransport
from shmharness.cli.common.options import parse_shard
from shmharness.host.engines.docker import daemon
from support import connected

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# A shell's background job ignores SIGINT, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["PATH"] += ":/usr/sbin"
for variable in ("SHMTRANSPORT_TRANSPORTS", "SHMTRANSPORT_AUTHKEY", "SHMTRANSPORT_BUSY_POLL"):
    os.environ.pop(variable, None)

collect_ignore = [] if os.environ.get("SLOW_TESTS") == "1" else ["slow"]


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", type=parse_shard, help="only part I of N, as I/N")


def pytest_collection_modifyitems(config, items):
    index, count = config.getoption("--shard")
    items[:] = items[index - 1 :: count]


@pytest.fixture(scope="module")
def engine():
    try:
        with daemon.connect() as (client, _):
            client.environment = os.environ | {"DOCKER_HOST": daemon.socket_address(client)}
            yield client
    except daemon.NoDockerError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture(params=shmtransport.TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture
def pipes(transport):
    with connected(transport) as ends:
        yield ends
