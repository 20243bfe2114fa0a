"""One store serves attempt after attempt, and never mixes two of them."""

import itertools
import json
import threading
from contextlib import ExitStack
from unittest import mock

import pytest

import shmtransport
from shmtransport import Group, MismatchError
from shmtransport._group.bootstrap import rendezvous
from shmtransport._net import interfaces
from support import CALL_TIMEOUT, in_thread, run, running, wait_until
from support.groups import DictStore, on_all, outcomes


def total(store, rank, size=2, timeout=CALL_TIMEOUT):
    with Group(store, rank, size, timeout) as group:
        group.all_reduce(numbers := bytearray([rank + 1]))
    return numbers[0]


def has_claimed(store, rank, number=1):
    return store.check([f"shmtransport/group//{number}/card/{rank}"])


@pytest.mark.parametrize("survivors", [[0], [1], [0, 1], [1, 2], [0, 0, 2]])
def test_a_restart_forms_after_ranks_that_timed_out(survivors):
    store = DictStore()
    for rank in survivors:
        with pytest.raises(TimeoutError, match="to join the group"):
            total(store, rank, 3, 0.02)
    for _ in range(2):
        assert on_all(lambda rank: total(store, rank, 3), range(3)) == [6] * 3


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(("killed", "first"), list(itertools.product([0, 1], repeat=2)))
def test_a_restart_forms_after_a_rank_that_was_killed(monkeypatch, killed, first, is_remote):
    monkeypatch.setattr(rendezvous, "_PREVIOUS_CLAIM_SECONDS", 0.1)
    source = f"""
        from shmtransport._net import interfaces
        if {is_remote}:
            interfaces.place = lambda: ("another host", 0)
        shmtransport.Group(shmtransport.Store("127.0.0.1", int(sys.argv[1])), {killed}, 2)
    """
    with shmtransport.Store("127.0.0.1", 0, is_master=True) as store:
        with running(source, store.port):
            wait_until(lambda: has_claimed(store, killed))
        with in_thread(total, store, first) as early:
            wait_until(lambda: has_claimed(store, first, 1 + (first == killed)))
            assert (total(store, 1 - first), early.result()) == (3, 3)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("rank", [0, 1])
def test_two_live_claims_on_one_rank_both_fail_and_the_next_attempt_forms(rank, is_remote):
    store, places = DictStore(), itertools.count(step=is_remote)
    with (
        mock.patch.object(interfaces, "place", side_effect=lambda: (str(next(places)), 0)),
        in_thread(total, store, rank) as first,
    ):
        wait_until(lambda: has_claimed(store, rank))
        for call in (lambda: total(store, rank), first.result):
            with pytest.raises(MismatchError, match=f"two processes claim one rank: rank {rank} "):
                call()
    assert on_all(lambda rank: total(store, rank), range(2)) == [3, 3]


def test_a_second_claim_fails_a_group_that_had_all_its_ranks():
    store, is_held_back, has_second_claim = DictStore(), threading.Event(), threading.Event()
    publish = store.set

    def hold_back(key, value):
        if key.endswith("placement/1"):
            is_held_back.set()
            assert has_second_claim.wait(CALL_TIMEOUT)
        publish(key, value)

    store.set = hold_back
    with in_thread(outcomes, lambda rank: total(store, rank), range(2)) as pair:
        assert is_held_back.wait(CALL_TIMEOUT)
        with pytest.raises(MismatchError):
            total(store, 0)
        has_second_claim.set()
        assert all(isinstance(each, shmtransport.TransportError) for each in pair.result())


def test_a_new_process_cannot_claim_a_rank_of_an_open_group_but_its_ranks_can_form_another():
    source = """
        try:
            shmtransport.Group(shmtransport.Store("127.0.0.1", int(sys.argv[1])), 1, 2)
        except shmtransport.MismatchError as error:
            print(error)
    """
    with shmtransport.Store("127.0.0.1", 0, is_master=True) as store, ExitStack() as groups:
        for _ in range(2):
            on_all(lambda rank: groups.enter_context(Group(store, rank, 2, CALL_TIMEOUT)), range(2))
        assert run(source, store.port).startswith("two processes claim one rank")


def test_groups_with_different_names_form_side_by_side():
    def total_of(process):
        with Group(store, process % 2, 2, CALL_TIMEOUT, name=str(process // 2)) as group:
            group.all_reduce(numbers := bytearray([1 << process]))
        return numbers[0]

    store = DictStore()
    assert on_all(total_of, range(4)) == [3, 3, 12, 12]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_of_the_first_release_is_a_protocol_error_at_both_ends(rank):
    store, root = DictStore(), "shmtransport/group/"
    info = [[1], 2, "an old rank", "a kernel", 1, None, [0], "a key", "\0a socket"]
    store.add(f"{root}/{1 - rank}", 1)
    store.set(f"{root}/1/card/{1 - rank}", json.dumps({"notice": info}))
    with pytest.raises(shmtransport.ProtocolError, match="install the same release"):
        total(store, rank)
    assert json.loads(store.get(f"{root}/1/card/{rank}"))["notice"][0] == [2]


def test_a_rank_of_another_release_that_joins_the_generation_is_a_protocol_error():
    store, root = DictStore(), "shmtransport/group/"
    info = [[999], 2, "a newer rank", "a kernel", 1, None, [0], "a key", "\0a socket"]
    store.add(f"{root}/1", 1)
    store.set(f"{root}/1/card/1", json.dumps({"notice": info}))
    store.set(f"{root}/1/joined/1", "1")
    with pytest.raises(shmtransport.ProtocolError, match="install the same release"):
        total(store, 0, timeout=2)
