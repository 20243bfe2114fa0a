"""An end that an exception cuts short must not pass for one that finished."""

import contextlib
import os
import pickle
import select

import pytest

import shmtransport
from shmtransport import PeerClosedError, PeerDiedError
from support import CLOG, KEY, PATIENCE, connected, in_thread, listen, running, wait_until

# How the holder of `end` goes, and what its peer then gets.
ENDINGS = {
    "uncaught": ("raise ValueError", PeerDiedError),
    "uncaught, held by a frame": ("(lambda end: 1 / 0)(globals().pop('end'))", PeerDiedError),
    "with": ("with contextlib.suppress(ValueError), end: raise ValueError", PeerDiedError),
    "with, exit 3": ("with end: sys.exit(3)", PeerDiedError),
    "with, exit 0": ("with end: sys.exit()", PeerClosedError),
    "kept to the last": ("sys.end = end", PeerClosedError),
    "dropped after a test failed": ("sys.last_value = ValueError(); del end", PeerClosedError),
    "at a prompt": ("sys.ps1, sys.last_value = '>>> ', ValueError()", PeerClosedError),
}
each_ending = pytest.mark.parametrize(("ending", "error"), ENDINGS.values(), ids=ENDINGS)


@each_ending
@pytest.mark.parametrize("transport", ["shm-memfd", "tcp"])
def test_a_pipe_delivers_and_then_tells_how_it_ended(transport, ending, error):
    source = f"""
        import contextlib
        end = shmtransport.connect(sys.argv[1], authkey=KEY)
        input()
        end.send(bytes(50_000))
        {ending}
    """
    with listen(transport) as listener, running(source, listener.address) as producer:
        pipe = listener.accept(PATIENCE)
        producer.communicate("\n", PATIENCE)
    assert pipe.recv(PATIENCE) == bytes(50_000)
    with pytest.raises(error):
        pipe.recv(PATIENCE)


def test_a_failing_tcp_end_with_unread_input_waits_for_what_it_sent(monkeypatch):
    """A bare close would reset the connection, and drop what the kernel had not sent yet."""
    monkeypatch.setattr("shmtransport._pipe.HASTY_CLOSE_SECONDS", PATIENCE)
    with connected("tcp") as (near, far):
        far.send(b"never read")
        assert near.poll(PATIENCE)
        far.send(b"nor this, which stays in the kernel")
        with contextlib.suppress(TimeoutError):
            while True:
                near.send(bytes(10_000), 0)
        sent = near.stats.messages_sent
        with in_thread(near.__exit__, ValueError, ValueError(), None):
            wait_until(lambda: is_closed(near))
            for _ in range(sent):
                assert far.recv(PATIENCE) == bytes(10_000)
            with pytest.raises(PeerDiedError):
                far.recv(PATIENCE)


def test_close_raises_if_a_failed_peer_left_messages_unread(transport):
    with listen(transport) as listener:
        near, far = shmtransport.connect(listener.address, authkey=KEY), listener.accept(PATIENCE)
    near.send(b"never read")
    assert select.select([far], [], [], PATIENCE)[0]
    with contextlib.suppress(KeyError), far:
        raise KeyError
    assert select.select([near], [], [], PATIENCE)[0]
    with pytest.raises(PeerDiedError, match="before it had received"):
        near.close()


def test_the_pipes_of_a_crashed_process_share_one_wait():
    source = """
        import contextlib
        class Pipe(shmtransport.Pipe):
            def _leave(self, timeout, write=os.write):
                write(1, b"%f " % timeout)
                super()._leave(timeout)
        pipes = [shmtransport.connect(sys.argv[1], authkey=KEY) for _ in range(3)]
        for pipe in pipes:
            pipe.__class__ = Pipe
            with contextlib.suppress(TimeoutError):
                while True:
                    pipe.send(bytes(100_000), 0)
        raise ValueError
    """
    with listen("tcp") as listener, running(source, listener.address) as producer:
        waits = producer.communicate(timeout=PATIENCE)[0].split()
    assert [float(wait) for wait in waits[1:]] == [0, 0]


def is_closed(pipe):
    try:
        pipe.fileno()
    except shmtransport.ClosedError:
        return True
    return False


@each_ending
@pytest.mark.parametrize("transport", ["shm-memfd", "tcp"])
def test_a_writer_delivers_and_then_tells_how_it_ended(transport, ending, error):
    source = f"""
        import contextlib, pickle
        end = shmtransport.MessageQueue(1, 1)
        print(pickle.dumps(end.export_handle()).hex())
        end.wait_until_ready()
        end.enqueue(bytes({0 if ending.startswith("with") else len(CLOG)}))
        print("enqueued")
        {ending}
    """
    with running(source) as writer:
        handle = pickle.loads(bytes.fromhex(writer.stdout.readline()))
        queue = shmtransport.MessageQueue.create_from_handle(handle, 0, transports=[transport])
        assert writer.stdout.readline() == "enqueued\n"
        # A `with` block hands a backlog over for only a second, which a busy machine may not meet.
        assert queue.dequeue(PATIENCE) == (b"" if ending.startswith("with") else CLOG)
        with pytest.raises(error, match="the writer"):
            queue.dequeue(PATIENCE)


@pytest.mark.parametrize("name", ["uncaught", "with", "with, exit 0"])
def test_a_reader_tells_how_it_ended_and_the_others_go_on(name):
    ending, error = ENDINGS[name]
    source = f"""
        import contextlib, pickle
        end = shmtransport.MessageQueue.create_from_handle(pickle.loads(bytes.fromhex(input())), 1)
        end.dequeue()
        {ending}
    """
    with shmtransport.MessageQueue(2, 2) as writer, running(source) as reader:
        survivor = shmtransport.MessageQueue.create_from_handle(writer.export_handle(), 0)
        writer.enqueue("first")
        reader.communicate(pickle.dumps(writer.export_handle()).hex(), PATIENCE)
        with pytest.raises(error, match="rank 1 "):
            writer.enqueue("second")
        assert survivor.dequeue(PATIENCE) == "first"


@pytest.mark.parametrize("name", ["uncaught", "with", "with, exit 0"])
@pytest.mark.parametrize("transport", ["shm-memfd", "uds"])
def test_a_rank_tells_how_it_ended(transport, name):
    ending, error = ENDINGS[name]
    source = f"""
        import contextlib
        end = shmtransport.Group(shmtransport.Store("127.0.0.1", int(sys.argv[1])), 1, 2)
        end.send(b"last", 0)
        input()
        {ending}
    """
    environment = os.environ | {"SHMTRANSPORT_TRANSPORTS": transport}
    with (
        shmtransport.Store("127.0.0.1", 0, is_master=True) as store,
        running(source, store.port, env=environment) as other,
        shmtransport.Group(store, 0, 2, PATIENCE) as group,
    ):
        other.communicate("\n", PATIENCE)
        assert group.recv(bytearray(4), 1) == 1
        for call in (lambda: group.recv(bytearray(4), 1), group.barrier):
            with pytest.raises(error, match="rank 1 "):
                call()


def test_a_failing_rank_does_not_wait_for_its_unfinished_sends(monkeypatch):
    monkeypatch.setattr("shmtransport._group.outbox.Outbox.await_empty", lambda *_: False)
    with shmtransport.Store("127.0.0.1", 0, is_master=True) as store:
        with in_thread(shmtransport.Group, store, 1, 2, PATIENCE) as joining:
            failing = shmtransport.Group(store, 0, 2, PATIENCE)
        with joining.result() as other:
            failing._messages.post_send(CLOG, 1, 0, None)
            with pytest.raises(KeyError), failing:
                raise KeyError
            with pytest.raises(PeerDiedError, match="rank 0 "):
                other.recv(bytearray(1), 0, tag=1)
