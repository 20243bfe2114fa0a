import contextlib
import time

import pytest

from shmtransport import PeerClosedError, Store
from shmtransport._store.connection import Connection
from wakeups.poll_free.threads import settle, start, woken

LARGE = bytes(1 << 20)  # more than the ring or a unix socket holds
WRITES = {
    "set": lambda store: store.set("key", b"1"),
    "add": lambda store: store.add("key", 1),
    "compare_set": lambda store: store.compare_set("key", b"", b"1"),
}


@pytest.fixture(params=["shm-memfd", "uds"])
def master(request):
    with Store("127.0.0.1", 0, None, True, transports=[request.param]) as master:
        yield master


@pytest.fixture
def client(master):
    settle()  # so that the new client has to wake the server
    with contextlib.closing(Store("127.0.0.1", master.port)) as client:
        yield client


@pytest.mark.parametrize("write", WRITES)
def test_a_write_wakes_a_get(master, client, write):
    assert woken(lambda: client.get("key"), lambda: WRITES[write](master)) == b"1"


def test_a_large_request_and_a_large_response_get_through(master, client):
    assert woken(lambda: client.get("key"), lambda: master.set("key", LARGE)) == LARGE


def test_a_client_that_fills_its_ring_with_small_sets_is_woken(client):
    for number in range(20_000):
        client.set("key", b"%d" % number)
    assert client.get("key") == b"19999"


def test_the_thread_that_reads_wakes_the_one_whose_response_came(master, client):
    reading = start(lambda: client.get("later"))
    assert woken(lambda: client.get("key"), lambda: master.set("key", b"1")) == b"1"
    master.set("later", b"2")
    assert reading.result() == b"2"


def test_the_thread_that_reads_wakes_the_next_as_it_leaves(master, client, monkeypatch):
    def answer_both():
        master.set("first", b"1")
        reading.result()
        master.set("key", b"2")

    def dispatch_slowly(*arguments, dispatch=Connection._dispatch):
        dispatch(*arguments)
        time.sleep(0.05)  # that notifies too, so let the next thread fall asleep again

    monkeypatch.setattr(Connection, "_dispatch", dispatch_slowly)
    reading = start(lambda: client.get("first"))
    assert woken(lambda: client.get("key"), answer_both) == b"2"


def test_a_close_wakes_the_server_and_a_get(master, client):
    with pytest.raises(PeerClosedError):
        woken(lambda: client.get("key"), master.close)
