"""What torch's store passes to its client, and how it translates the client's errors."""

import math
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

import shmtransport.pytorch
from shmtransport import PeerDiedError
from shmtransport._store.client import Client
from shmtransport.pytorch import Store, _store_lifetime


@pytest.fixture
def opened(monkeypatch):
    monkeypatch.setattr(Client, "open", opened := mock.Mock())
    return opened


@pytest.mark.parametrize(
    ("given", "world_size", "timeout"),
    [
        ((), None, 300),
        ((-1, False, None), None, 300),
        ((0, False, 0.5), 0, 0.5),
        ((2, False, timedelta(0)), 2, math.inf),
        ((2, False, timedelta(-1)), 2, math.inf),
    ],
)
def test_the_defaults_are_tcpstores(opened, given, world_size, timeout):
    Store("host", 1, *given)
    assert opened.call_args.args[:5] == ("host", 1, world_size, False, timeout)
    assert opened.call_args.kwargs == {
        "wait_for_workers": True,
        "multi_tenant": False,
        "descriptor": None,
    }


@pytest.mark.parametrize(
    ("method", "arguments", "inner"),
    [
        ("set", ("k", "v"), "set"),
        ("get", ("k",), "get"),
        ("add", ("k", 1), "add"),
        ("queue_pop", ("k",), "pop"),
        ("barrier", ("k", 1), "barrier"),
    ],
)
def test_every_path_translates_errors(opened, method, arguments, inner):
    opened().post_set.return_value = False
    getattr(opened(), inner).side_effect = PeerDiedError("why")
    with pytest.raises(dist.DistNetworkError, match="why"):
        getattr(Store("host", 1), method)(*arguments)


def test_a_calls_timeout_is_never_negative_and_a_clone_keeps_the_stores(opened):
    store, client = Store("host", 1, timeout=timedelta(seconds=7)), opened()
    store.wait([], timedelta(-1))
    store.clone().queue_pop("k")
    assert (client.wait.call_args.args, client.clone().pop.call_args.args) == (
        ([], 0),
        ("k", True, 7),
    )
    assert (store.has_extended_api(), store.selection) == (True, client.pipe.selection)
    with pytest.raises(TypeError, match="given twice"):
        Store("host", 1, None, False, b"key", authkey=b"key")
    with pytest.raises(dist.DistStoreError, match="1 keys and 0 values"):
        store.multi_set(["k"], [])
    prefixed = dist.PrefixStore("prefix", store)
    assert _store_lifetime._stores_of[prefixed.clone()] == [prefixed]


@pytest.mark.parametrize("package", [shmtransport, shmtransport.pytorch])
def test_a_package_has_no_attribute_that_it_does_not_list(package):
    assert not hasattr(package, "no_such_name")
    assert set(dir(shmtransport)) > set(shmtransport.__all__)
