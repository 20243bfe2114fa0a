import copy
import dataclasses
import gc
import os
from unittest import mock

import pytest

import shmtransport
from shmtransport import Group
from shmtransport._group.bootstrap import topology
from support import CALL_TIMEOUT, run, running, wait_until, with_shm
from support.groups import LAYOUTS, DictStore, formed, on_all, outcomes


def transports(group):
    return [route.transport for route in group.selection]


def test_one_host_shares_one_workspace_and_sends_nothing_else():
    with formed([0] * 4) as groups:
        on_all(Group.all_reduce, groups, [bytearray(1000) for _ in groups])
        assert transports(groups[1]) == ["shm-memfd", "local", "shm-memfd", "shm-memfd"]
        shared_bytes, *others = groups[1].stats
        assert shared_bytes >= 500
        assert others == [0, 0]


def test_a_rank_that_cannot_share_is_reported_with_the_reason():
    with formed(LAYOUTS["mixed"]) as groups:
        on_all(Group.all_reduce, groups, [bytearray(1000) for _ in groups])
        assert transports(groups[2]) == ["shm-memfd", "tcp", "local", "shm-memfd"]
        for route in (groups[2].selection[1], groups[1].selection[3]):
            assert "rank 1 cannot share memory with rank 0" in route.reason
            assert "SHMTRANSPORT_TRANSPORTS" in str(route)
        assert [group.stats.socket_bytes for group in groups] == [1000, 1000, 0, 0]


def test_each_host_has_its_own_workspace():
    with formed(LAYOUTS["hosts"]) as groups:
        same_host = ["another host" not in route.reason for route in groups[3].selection]
        assert same_host == [False, True, False, True, False]


EIGHT_RANKS = """
    import array
    master = shmtransport.Store("127.0.0.1", 0, is_master=True, transports=["uds"])
    port = master.port
    rank = next((rank for rank in range(1, 8) if os.fork() == 0), 0)
    store = shmtransport.Store("127.0.0.1", port, transports=["uds"])
    group = shmtransport.Group(store, rank, 8, 60, transports=["shm-posix", "uds"])
    numbers = array.array("f", [rank] * 300_000)
    group.all_reduce(numbers)
    assert set(numbers) == {28}
    if rank:
        os._exit(0)
    assert not any(os.wait()[1] for _ in range(7))
    print({route.transport for route in group.selection[1:]}, os.listdir("/dev/shm"))
    print(group.selection[1])
"""


@pytest.mark.parametrize(
    ("shm", "transport", "words"),
    [
        ("size=64m", "shm-posix", "in /dev/shm"),
        ("size=256k", "shm-posix", "shrunk"),
        ("size=16k", "uds", "raise --shm-size"),
        ("ro", "uds", "mount /dev/shm read-write"),
    ],
)
def test_eight_ranks_work_in_any_dev_shm(shm, transport, words):
    output = run(EIGHT_RANKS, before=with_shm(shm))
    assert output.startswith(f"{{{transport!r}}} []\n")
    assert words in output


def test_a_store_serves_one_group_after_another():
    store = DictStore()
    for _ in range(2):
        with formed([0, 0], store=store) as groups:
            rows = [bytearray([1]), bytearray([2])]
            on_all(Group.all_reduce, groups, rows)
            assert rows == [b"\3", b"\3"]


def test_a_rank_that_cannot_join_fails_all_the_others_with_its_reason():
    store, allowed_by_rank = DictStore(), [["uds"], None, ["tcp"]]
    errors = outcomes(
        lambda rank, allowed: Group(store, rank, 3, CALL_TIMEOUT, transports=allowed),
        range(3),
        allowed_by_rank,
    )
    assert isinstance(errors[2], shmtransport.NoTransportError)
    assert all("rank 2 could not join the group: NoTransportError" in str(e) for e in errors[:2])


def test_the_timeout_bounds_the_wait_for_a_rank_that_never_comes():
    with (
        shmtransport.Store("127.0.0.1", 0, is_master=True, timeout=None) as store,
        pytest.raises(TimeoutError, match="waiting for rank 1 to join"),
    ):
        Group(store, 0, 2, 0.05)


@pytest.mark.parametrize("victim", [0, 1, 2])
@pytest.mark.parametrize("topic", ["placement", "paired"])
def test_a_rank_that_is_killed_while_the_group_forms_fails_the_others(topic, victim):
    source = """
        store = shmtransport.Store("127.0.0.1", int(sys.argv[1]))
        publish = store.set
        store.set = lambda key, value: os._exit(9) if sys.argv[2] in key else publish(key, value)
        shmtransport.Group(store, int(sys.argv[3]), 3)
    """
    with (
        shmtransport.Store("127.0.0.1", 0, is_master=True) as store,
        running(source, store.port, topic, victim) as process,
    ):
        errors = outcomes(lambda rank: Group(store, rank, 3, CALL_TIMEOUT), {0, 1, 2} - {victim})
    assert all(isinstance(error, shmtransport.TransportError) for error in errors)
    assert all(f"rank {victim} (pid {process.pid} " in str(error) for error in errors)


def test_a_rank_that_finds_another_gone_learns_why_it_gave_up(monkeypatch):
    store, connect = DictStore(), topology.connect_pair

    def connect_late(addresses, name, rank, *arguments):
        if rank == 1:
            raise MemoryError("the cause")
        wait_until(lambda: store.add("shmtransport/group//1/over/0", 0))
        return connect(addresses, name, rank, *arguments)

    monkeypatch.setattr(topology, "connect_pair", connect_late)
    errors = outcomes(lambda rank: Group(store, rank, 3, CALL_TIMEOUT), range(3))
    told = "rank 1 could not join the group: MemoryError: the cause"
    assert [str(error) for error in errors] == [told, "the cause", told]


def test_ranks_share_one_workspace_even_if_only_some_can_map_a_memfd(monkeypatch):
    join = topology.join_workspace

    def join_without_memfd(addresses, spec, side, options, deadline):
        if side == 1:
            options = dataclasses.replace(options, transports=("shm-posix",))
        return join(addresses, spec, side, options, deadline)

    monkeypatch.setattr(topology, "join_workspace", join_without_memfd)
    with formed([0] * 4) as groups:
        on_all(Group.all_reduce, groups, rows := [bytearray([1]) for _ in groups])
        assert (transports(groups[0])[1:], rows) == (["shm-posix"] * 3, [b"\4"] * 4)


def test_too_many_ranks_in_one_domain_are_refused_before_any_pair_connects(monkeypatch):
    monkeypatch.setattr(topology, "_MAX_DOMAIN_RANKS", 2)
    monkeypatch.setattr(topology, "connect_pair", pair := mock.Mock(wraps=topology.connect_pair))

    def form(size, **options):
        store = DictStore()
        return outcomes(
            lambda rank: Group(store, rank, size, CALL_TIMEOUT, **options).close(), range(size)
        )

    assert [repr(error) for error in form(3)] == [
        "ValueError('at most 2 ranks of a group can share memory')"
    ] * 3
    assert not pair.called
    assert form(2) + form(3, transports=["uds"]) == [None] * 5


@pytest.mark.parametrize(
    ("allowed", "scheme", "transport"),
    [
        ([None, None], "unix", "shm-memfd"),
        ([["uds"], ["uds"]], "unix", "uds"),
        ([["shm-memfd", "tcp"]] * 2, "tcp", "shm-memfd"),
        ([None, ["tcp"]], "tcp", "tcp"),
    ],
)
def test_ranks_skip_tcp_only_if_no_pair_can_need_it(allowed, scheme, transport):
    def form(rank):
        with Group(store, rank, 2, CALL_TIMEOUT, transports=allowed[rank]) as group:
            return group.selection[1 - rank].transport

    store = DictStore()
    assert outcomes(form, range(2)) == [transport] * 2
    assert f'"{scheme}://'.encode() in store.get("shmtransport/group//1/placement/0")


def test_ranks_that_disagree_on_the_size_are_told():
    store = DictStore()
    errors = outcomes(lambda rank, size: Group(store, rank, size, CALL_TIMEOUT), range(2), [2, 3])
    assert [type(error) for error in errors] == [shmtransport.MismatchError] * 2


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_nothing_is_left_behind(layout):
    def usage():
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), [line for line in maps if " rw-s " in line]

    gc.collect()
    before = usage()
    with formed(layout) as groups:
        on_all(Group.barrier, groups)
    assert usage() == before


def test_a_group_describes_itself_and_cannot_be_copied():
    with formed(["uds", "uds"]) as (_, group):
        assert repr(group) == "<shmtransport.Group, rank 1 of 2>"
        assert str(group.selection).startswith("rank 0: uds: ")
        assert str(group.selection).endswith("\nrank 1: local: this rank")
        with pytest.raises(TypeError, match="pickled or copied"):
            copy.copy(group)


@pytest.mark.parametrize(("size", "each"), [(2, 256 << 10), (8, 128 << 10)])
def test_a_ranks_rings_share_one_mebibyte_and_none_takes_more_than_a_quarter(size, each):
    with formed([0] * size) as groups:
        assert each <= groups[0]._state.router._pipes[1].ring_bytes < each + (32 << 10)


def test_ranks_on_sockets_share_a_large_reduction_evenly():
    with formed(LAYOUTS["sockets"]) as groups:
        third = 1 << 20
        on_all(lambda group: group.all_reduce(bytearray(3 * third), dtype="float32"), groups)
        assert [group.stats.socket_bytes for group in groups] == [4 * third] * 3


def test_the_limit_on_ranks_is_named():
    with pytest.raises(ValueError, match="size must be from 1 to 4096, not 4097"):
        Group(DictStore(), 0, 4097, 0)


@pytest.mark.parametrize(("open_files", "at_once"), [(1024, 128), (7, 1)])
def test_descriptors_in_transit_stay_within_a_quarter_of_the_limit(
    monkeypatch, open_files, at_once
):
    monkeypatch.setattr(topology, "resource", mock.Mock(getrlimit=lambda _: (open_files, 1 << 20)))
    monkeypatch.setattr(topology, "run_all", run_all := mock.Mock(wraps=topology.run_all))
    with formed([0, 0]):
        assert [call.args[1] for call in run_all.mock_calls] == [at_once] * 2
