"""One rank's rendezvous, against a store that holds what other ranks would have written."""

import contextlib
import json
import os
import socket
from unittest import mock

import pytest

from shmtransport import TRANSPORTS, MismatchError, PeerDiedError, ProtocolError, TransportError
from shmtransport._group.bootstrap import rendezvous
from shmtransport._group.bootstrap.rendezvous import Rendezvous
from shmtransport._options import Deadline
from support.groups import DictStore

ROOT = "shmtransport/group/name"


class Store(DictStore):
    """Its keys are those of the protocol, so the tests pin them too."""

    def __init__(self, sockets):
        super().__init__()
        self._sockets, self.alive = sockets, {}

    def put(self, key, value):
        self.set(f"{ROOT}/{key}", json.dumps(value).encode())

    def read(self, key):
        value = self.values.get(f"{ROOT}/{key}")
        return json.loads(value) if isinstance(value, bytes) else value

    def claim(self, rank, state="alive", over=0, size=2, **fields):
        """Claim the rank as another process, which is alive, dead, remote or still silent."""
        number = self.add(f"{ROOT}/{rank}", 1)
        info = rendezvous.own_info(rank, size, [])._replace(name=f"claim {number}", **fields)
        if state == "alive":
            self.alive[rank] = self._sockets.enter_context(socket.socket(socket.AF_UNIX))
            self.alive[rank].bind(info.liveness_socket)
            self.alive[rank].listen(0)
        if state != "silent":
            place = {"kernel": "another"} if state == "remote" else {}
            self.put(f"{number}/card/{rank}", {"notice": info._replace(**place)})
        self.add(f"{ROOT}/{number}/over/{rank}", over)
        return number

    def admit(self, numbers):
        """Publish the roster and the list of infos, as rank 0 does."""
        cards = [self.read(f"{n}/card/{rank}")["notice"] for rank, n in enumerate(numbers)]
        self.put(f"{numbers[0]}/roster/0", {"notice": numbers})
        self.put(f"{numbers[0]}/card-list/0", {"notice": cards})


@pytest.fixture
def store(fake_time, monkeypatch):
    monkeypatch.setattr(rendezvous, "_formed_before", set())
    with contextlib.ExitStack() as sockets:
        yield Store(sockets)


@contextlib.contextmanager
def as_rank(store, rank, size=2, timeout=10):
    meeting = Rendezvous(
        store, "name", rank, rendezvous.own_info(rank, size, []), Deadline(timeout)
    )
    with meeting.participating() as liveness:
        yield meeting
    assert liveness.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    liveness.close()


def meet(store, rank, **options):
    with as_rank(store, rank, **options) as meeting:
        return [info.name for info in meeting.exchange_info()]


@pytest.mark.parametrize(
    ("state", "over", "has_formed_before", "is_conflict", "seconds"),
    [
        ("alive", 0, False, True, 0),
        ("alive", 0, True, True, 0),
        ("alive", 1, False, True, 0),
        ("alive", 1, True, False, 0),
        ("dead", 0, False, False, 0),
        ("dead", 3, True, True, 0),
        ("remote", 1, False, False, 0),
        ("remote", 0, False, False, 2),
        ("silent", 0, False, False, 2),
        ("silent", 3, False, True, 0),
    ],
)
def test_the_previous_claim_on_a_rank_decides(
    store, fake_time, state, over, has_formed_before, is_conflict, seconds
):
    if has_formed_before:
        meet(store, 0, size=1)
    previous = store.claim(0, state, over, size=1)
    if is_conflict:
        other = "another" if state == "silent" else f"claim {previous}"
        with pytest.raises(MismatchError, match=rf"one rank: rank 0 \(pid .* and {other}\."):
            meet(store, 0, size=1)
    else:
        meet(store, 0, size=1)
    assert store.read(f"{previous + 1}/over/0") == 1
    assert store.read(f"{previous}/over/0") == over
    assert (round(fake_time.elapsed, 1), set(fake_time.sleeps) - {0.01}) == (seconds, set())


def test_a_later_claim_fails_this_one_and_is_told_of_the_conflict(store, fake_time):
    fake_time.on_sleep = lambda: store.claim(1)
    with pytest.raises(MismatchError, match="and claim 2") as caught:
        meet(store, 1)
    assert caught.value.__notes__ == ["Rank 1 was waiting for rank 0 to join the group."]
    assert (store.read("1/over/1"), store.read("1")) == (3, 2)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_times_out_says_so_on_every_topic_that_it_owes(store, fake_time, caplog, rank):
    with pytest.raises(TimeoutError, match=f"rank {rank} is waiting for rank {1 - rank}"):
        meet(store, rank, timeout=61)
    topics = [
        key.split("/")[4] for key, value in store.values.items() if b"TimeoutE" in bytes(value)
    ]
    lists = ["roster", "card-list", "placement", "placement-list", "paired", "paired-list"]
    assert topics == [*(["placement", "paired"] if rank else lists), "error"]
    assert store.read(f"1/paired/{rank}")["type"] == "TimeoutError"
    assert (round(fake_time.elapsed), len(caplog.records)) == (61, 1)
    pauses = fake_time.sleeps
    assert (pauses[0], pauses[-1]) == (2 * 0.0002, 0.1)  # the first is for two ranks
    assert pauses[30] == pytest.approx(sum(pauses[:30]) / 8)


@pytest.mark.parametrize(
    ("kind", "error"), [("PeerDiedError", PeerDiedError), ("KeyError", TransportError)]
)
def test_another_ranks_error_is_raised_and_passed_on_unchanged(store, kind, error):
    store.put("1/joined/1", store.claim(1, "silent"))
    store.put("1/card/1", theirs := {"error": "the cause", "type": kind})
    with pytest.raises(error, match=r"^the cause$"):
        meet(store, 0)
    assert store.read("1/roster/0") == theirs


def test_rank_0_lists_the_latest_claim_of_each_rank(store, fake_time):
    store.put("1/joined/1", store.claim(1, size=3))

    def restart_and_join():
        store.put("1/joined/1", store.claim(1, "remote", size=3))
        store.put("1/joined/2", store.claim(2, size=3))

    fake_time.on_sleep = restart_and_join
    with as_rank(store, 0, size=3) as meeting:
        assert [info.name for info in meeting.exchange_info()[1:]] == ["claim 2", "claim 1"]
        assert (store.read("1/roster/0"), meeting.prefix) == ({"notice": [1, 2, 1]}, f"{ROOT}/1")
        store.alive[1].close()  # which is the earlier claim's
        fake_time.on_sleep = lambda: store.put("2/address/1", {"notice": "here"})
        assert meeting.read("address", 1) == "here"
        store.values.clear()
        assert meeting.read("address", 1) == "here"


def test_rank_0_finds_another_size_before_all_have_come(store):
    store.put("1/joined/1", store.claim(1, size=2))
    with pytest.raises(MismatchError, match="rank 1 has size 2, and rank 0 3"):
        meet(store, 0, size=3)


def test_a_rank_joins_each_new_generation_once_and_trusts_only_its_own_number(store, fake_time):
    store.claim(0, "dead")
    store.put("1/roster/0", {"notice": [1, 7]})
    steps = [
        lambda: store.claim(0, "dead"),
        lambda: store.put("2/roster/0", {"notice": [2, 7]}),
        lambda: store.claim(0, "remote"),
        object,
        lambda: store.claim(0) and store.admit([3, 1]),
    ]

    def take_next_step():
        step = steps.pop(0)
        step()

    fake_time.on_sleep, store.set = take_next_step, mock.Mock(wraps=store.set)
    with as_rank(store, 1) as meeting:
        assert meeting.exchange_info()[0].name == "claim 3"
        assert meeting.prefix == f"{ROOT}/3"
    joins = [call.args for call in store.set.mock_calls if "joined" in call.args[0]]
    assert joins == [(f"{ROOT}/{generation}/joined/1", b"1") for generation in (2, 3, 4)]


@pytest.mark.parametrize(("state", "read"), [("alive", ["listed"]), ("remote", [0, 1, 2])])
def test_a_rank_relies_on_the_list_only_if_rank_0_can_see_every_death(
    store, fake_time, state, read
):
    store.claim(0, size=3)
    store.claim(2, state, size=3)
    store.put("1/placement-list/0", {"notice": ["listed"]})
    for rank in range(3):
        store.put(f"1/placement/{rank}", {"notice": rank})
    fake_time.on_sleep = lambda: store.admit([1, 1, 1])
    with as_rank(store, 1, size=3) as meeting:
        meeting.exchange_info()
        assert meeting.read_all("placement") == read


def test_a_timeout_names_the_rank_that_holds_up_the_list(store, fake_time):
    store.claim(0, size=3)
    store.claim(2, size=3)
    store.put("1/placement/0", {"notice": 0})
    fake_time.on_sleep = lambda: store.admit([1, 1, 1])
    with as_rank(store, 1, size=3) as meeting:
        meeting.exchange_info()
        meeting.publish(1)
        with pytest.raises(TimeoutError, match="rank 1 is waiting for rank 2"):
            meeting.read_all("placement")


def test_the_largest_list_of_infos_fits_in_a_value_of_a_tcp_store(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(1024)))
    assert 4096 * len(json.dumps(rendezvous.own_info(4095, 4096, TRANSPORTS))) < 8 << 20


def test_a_roster_of_another_size_is_a_mismatch(store, fake_time):
    store.claim(0)
    fake_time.on_sleep = lambda: store.put("1/roster/0", {"notice": [1, 1, 1]})
    with pytest.raises(MismatchError, match="rank 0 has size 3, and rank 1 2"):
        meet(store, 1)


@pytest.mark.parametrize("has_published", [False, True])
def test_a_death_counts_only_if_the_value_is_still_missing(store, fake_time, has_published):
    store.claim(0)
    is_gone = rendezvous._is_gone

    def probe_after_its_last_word(info):
        if has_published and fake_time.sleeps:
            store.admit([1, 1])
        return is_gone(info)

    fake_time.on_sleep = store.alive[0].close
    with mock.patch.object(rendezvous, "_is_gone", probe_after_its_last_word):
        if has_published:
            assert meet(store, 1)[0] == "claim 1"
        else:
            with pytest.raises(PeerDiedError, match=r"^claim 1 died"):
                meet(store, 1)


@pytest.mark.parametrize(
    ("state", "last_word", "error"),
    [
        ("dead", None, PeerDiedError),
        ("alive", {"error": "its own", "type": "ProtocolError"}, ProtocolError),
        ("remote", None, ConnectionRefusedError),
    ],
)
def test_a_refused_connection_is_explained_where_that_is_possible(store, state, last_word, error):
    store.put("1/joined/1", store.claim(1, state))
    store.put("1/paired/1", {"notice": None})
    if last_word:
        store.put("1/error/1", last_word)
    with pytest.raises(error), as_rank(store, 0) as meeting:  # noqa: PT012
        meeting.exchange_info()
        with meeting.connecting_to(1):
            raise ConnectionRefusedError


def test_another_release_matters_only_under_this_attempts_number(store):
    store.claim(0, "dead", size=1, versions=[1])
    meet(store, 0, size=1)
    store.put("3/card/1", {"notice": [[1], "anything"]})
    with pytest.raises(ProtocolError, match=r"rank 1 speaks protocol versions \[1\] and rank 0"):
        meet(store, 0)


def test_a_rank_describes_itself(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", {0: {5, 2}}.get)  # 0 is this process
    info = rendezvous.own_info(3, 4, [])
    assert (info.shm_device, info.cpus) == (os.stat("/dev/shm").st_dev, 0b100100)
    assert (len(bytes.fromhex(info.key)), len(info.liveness_socket)) == (32, 14 + 32)
