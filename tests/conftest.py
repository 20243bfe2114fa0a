import os

import hypothesis
import pytest

import shmtransport
from support import connected

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

os.environ["PATH"] += ":/usr/sbin"
for variable in ("SHMTRANSPORT_TRANSPORTS", "SHMTRANSPORT_AUTHKEY"):
    os.environ.pop(variable, None)


@pytest.fixture(params=shmtransport.TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture
def pipes(transport):
    with connected(transport) as ends:
        yield ends
