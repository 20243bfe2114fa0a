import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

import pytest

import shmtransport
from shmtransport import _native
from support import CALL_TIMEOUT, CLOG, connected, in_thread, listen, running

PEER_CLOSED, PEER_DIED = 4, 5


@pytest.fixture(scope="module")
def echo_all(tmp_path_factory):
    library = tmp_path_factory.mktemp("c") / "echo.so"
    include = Path(shmtransport.__file__).with_name("_core")
    source = Path(__file__).with_name("c_echo.c")
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", f"-I{include}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)

    def echo_all(pipes):
        channels = (ctypes.c_void_p * len(pipes))(*(pipe._detach() for pipe in pipes))
        endings = (ctypes.c_int * len(pipes))()
        api = ctypes.c_void_p(_native.API_ADDRESS)
        assert ctypes.CDLL(library).echo_all(api, channels, endings, len(pipes)) == 0
        return list(endings)

    return echo_all


def test_one_c_thread_serves_every_transport_at_once(echo_all):
    with contextlib.ExitStack() as stack:
        pairs = [stack.enter_context(connected(name)) for name in shmtransport.TRANSPORTS]
        clients, servers = zip(*pairs, strict=True)
        with pytest.raises(TimeoutError):
            clients[0].send(CLOG, 0)
        with in_thread(echo_all, servers) as endings:
            for size in (0, 1, 70_000, 20 << 20):
                message = os.urandom(size)
                # All are sent before any is read: a clogged channel must not hold up the others.
                for client in clients:
                    client.send(message, CALL_TIMEOUT)
                for client in reversed(clients):
                    assert client.recv(CALL_TIMEOUT) == b">" + message
            for client in clients:
                client.close()
            assert endings.result() == [PEER_CLOSED] * len(clients)
        with pytest.raises(shmtransport.ClosedError):
            servers[0].recv()


def test_c_caller_receives_what_was_written_in_place(echo_all, pipes):
    client, server = pipes
    with in_thread(echo_all, [server]) as endings:
        for message in (b"small", os.urandom(3 << 20)):
            with client.reserve(len(message), CALL_TIMEOUT) as buffer:
                buffer[:] = message
            assert client.recv(CALL_TIMEOUT) == b">" + message
        client.close()
        assert endings.result() == [PEER_CLOSED]


def test_c_caller_learns_of_a_death(echo_all, transport):
    source = """
        pipe = shmtransport.connect(sys.argv[1], authkey=KEY)
        pipe.send(bytes(32 << 20))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with listen(transport) as listener, running(source, listener.address):
        assert echo_all([listener.accept(CALL_TIMEOUT)]) == [PEER_DIED]


def test_pipe_that_holds_a_message_cannot_be_handed_over(pipes):
    near, far = pipes
    near.send(b"held")
    assert far.poll(CALL_TIMEOUT)
    with pytest.raises(shmtransport.BusyError):
        far._detach()
    assert far.recv() == b"held"
