import contextlib
import os

import pytest

from shmtransport._native import Poller
from shmtransport._store.protocol import REQUEST, SET
from support import CALL_TIMEOUT, CLOG, connected, in_thread


def test_only_the_pipes_with_a_message_are_ready(transport):
    with contextlib.ExitStack() as stack:
        pairs = [stack.enter_context(connected(transport)) for _ in range(4)]
        poller = stack.enter_context(contextlib.closing(Poller()))
        descriptors = len(os.listdir("/proc/self/fd"))
        for _, far in pairs:
            poller.watch(far, True, False)
        for near, far in pairs * 2:
            assert poller.wait(0.002) == []
            near.send(b"one")
            near.send(b"two")
            for message in (b"one", b"two"):
                assert poller.wait(CALL_TIMEOUT) == [far]
                assert far.recv(0) == message
        assert len(os.listdir("/proc/self/fd")) == descriptors


def test_an_offer_goes_on_where_it_stopped(pipes):
    near, far = pipes
    with contextlib.closing(Poller()) as poller:
        assert near._offer((b"head", CLOG), 0) is False
        poller.watch(near, False, True)
        with in_thread(far.recv, CALL_TIMEOUT) as message:
            while not near._offer((b"head", CLOG), 0):
                assert poller.wait(CALL_TIMEOUT) == [near]
            assert message.result() == b"head" + CLOG


def test_a_close_and_a_wakeup_end_a_wait(pipes):
    near, far = pipes
    with contextlib.closing(Poller()) as poller:
        poller.watch(far, True, False)
        with in_thread(poller.wait, None) as ready:
            poller.wake()
            assert ready.result(CALL_TIMEOUT) == []
        near.close()
        assert poller.wait(CALL_TIMEOUT) == [far]
        poller.forget(far)
        assert poller.wait(0) == []


@pytest.mark.parametrize("interests", [None, (True, True)], ids=["forgotten", "behind"])
def test_the_stores_fast_path_leaves_a_client_that_is_not_only_read_from(pipes, interests):
    """Python may hold responses for such a client, which a new one must not overtake."""
    pipe, _ = pipes
    due, values = [(pipe, REQUEST.pack(0, 0, SET, 3) + b"keyvalue")], {}
    with contextlib.closing(Poller()) as poller:
        if interests:
            poller.watch(pipe, *interests)
        assert (poller.serve_store(list(due), values, {})[:1], values) == (due, {})
