import pytest

from shmtransport import Group, PeerClosedError
from shmtransport._group.bootstrap import connections
from support.groups import formed, on_all
from wakeups.poll_free.threads import FUTEX_MOMENTS, settle, woken

SHARED, SOCKETS = [0, 0], ["uds", "uds"]

on_workspace_and_sockets = pytest.mark.parametrize(
    ("layout", "moment"),
    [
        *(pytest.param(SHARED, moment, id=moment) for moment in FUTEX_MOMENTS),
        pytest.param(SOCKETS, "asleep", id="sockets"),
    ],
)


@pytest.mark.parametrize("moment", FUTEX_MOMENTS)
@pytest.mark.parametrize(("ranks", "last"), [(2, 0), (2, 1), (3, 1)])
def test_the_last_rank_to_arrive_wakes_the_others(ranks, last, moment):
    with formed([0] * ranks, None) as groups:
        buffers = {group: bytearray([1]) for group in groups}
        latecomer = groups.pop(last)

        def add(group):
            group.all_reduce(buffers[group])

        for _ in range(2):  # once on each staging buffer
            woken(lambda: on_all(add, groups), lambda: add(latecomer), moment)
        assert [buffer[0] for buffer in buffers.values()] == [ranks**2] * ranks


@on_workspace_and_sockets
def test_a_close_wakes_a_collective(layout, moment):
    with formed(layout, None) as (first, second), pytest.raises(PeerClosedError):
        woken(first.barrier, second.close, moment)


@pytest.mark.parametrize("layout", [SOCKETS, [0, 1, 0]], ids=["sockets", "hosts"])
def test_a_message_wakes_a_collective(layout):
    with formed(layout, None) as groups:
        last = groups.pop(1)
        assert woken(lambda: on_all(Group.barrier, groups), last.barrier) == [None] * len(groups)


@pytest.mark.parametrize("layout", [SHARED, SOCKETS], ids=["shared", "sockets"])
def test_a_message_or_a_close_wakes_a_receive(layout):
    with formed(layout, None) as (first, second):
        assert woken(lambda: first.recv(bytearray(1)), lambda: second.send(b"1", 0)) == 1
        with pytest.raises(PeerClosedError):
            woken(lambda: first.recv(bytearray(1), 1), second.close)


def test_a_message_that_is_read_in_place_wakes_its_receive():
    large = bytearray(1 << 20)
    with formed(SHARED, None) as (first, second):
        assert woken(lambda: first.recv(large, 1), lambda: second.send(bytes(large), 0)) == 1


def test_the_last_pipe_wakes_a_rank_that_is_forming(monkeypatch):
    make_pipe = connections._make_pipe

    async def make_pipe_late(control, role, *arguments):
        pipe = await make_pipe(control, role, *arguments)
        if role is connections.Role.LISTENER:
            settle()
        return pipe

    monkeypatch.setattr(connections, "_make_pipe", make_pipe_late)
    with formed(SOCKETS, None) as groups:
        assert [group.rank for group in groups] == [0, 1]
