import contextlib
import errno
import functools
import os
import resource
import select
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

import shmtransport
from shmtransport import ClosedError, connect
from shmtransport._net import acceptor, sockets
from support import CALL_TIMEOUT, KEY, in_thread, listen, new_address, run, running, wait_until


def raw_client(listener):
    scheme, _, place = listener.address.partition("://")
    if scheme == "tcp":
        host, port = place.rsplit(":", 1)
        return socket.create_connection((host, int(port)))
    client = socket.socket(socket.AF_UNIX)
    client.connect(place.replace("@", "\0"))
    return client


def assert_serves(listener):
    with shmtransport.connect(listener.address, CALL_TIMEOUT, authkey=KEY) as near:
        near.send(b"hello")
        with listener.accept(CALL_TIMEOUT) as far:
            assert far.recv(CALL_TIMEOUT) == b"hello"


def test_silent_and_garbage_clients_hold_up_nobody(transport):
    with listen(transport) as listener, contextlib.ExitStack() as clients:
        for opening in (b"", b"GET / HTTP/1.1\r\n\r\n", b"SHMT", b"SHMT\xff\xff", b"SHMT\2\0[]"):
            clients.enter_context(raw_client(listener)).sendall(opening)
        assert_serves(listener)


def test_silent_clients_cannot_use_up_the_descriptors():
    server = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        listener = shmtransport.listen("tcp://127.0.0.1:0", authkey=KEY)
        print(listener.address)
        with listener.accept() as pipe:
            pipe.send(pipe.transport.encode())
    """
    with running(server) as process, contextlib.ExitStack() as clients:
        address = process.stdout.readline().strip()
        for _ in range(70):
            clients.enter_context(socket.create_connection(("127.0.0.1", address.split(":")[-1])))
        pipe = shmtransport.connect(address, CALL_TIMEOUT, authkey=KEY)
        assert pipe.recv(CALL_TIMEOUT) == b"shm-memfd"


def test_timeout_of_accept_says_who_was_refused():
    with listen("tcp") as listener:
        with pytest.raises(shmtransport.AuthenticationError):
            shmtransport.connect(listener.address, authkey=b"wrong")
        with pytest.raises(TimeoutError, match="a different authkey"):
            listener.accept(0.5)


def test_close_does_not_wait_for_the_garbage_collector():
    source = """
        import contextlib, gc
        gc.disable()
        with shmtransport.listen("tcp://127.0.0.1:0", authkey=KEY) as listener:
            with contextlib.suppress(shmtransport.AuthenticationError):
                shmtransport.connect(listener.address, authkey=b"wrong")
        print("closed")
    """
    assert run(source) == "closed\n"


def test_close_ends_a_waiting_accept_and_spares_accepted_pipes():
    listener = listen("shm-memfd")
    near = shmtransport.connect(listener.address, authkey=KEY)
    far = listener.accept(CALL_TIMEOUT)
    with in_thread(listener.accept) as waiting:
        listener.close()
        with pytest.raises(shmtransport.ClosedError):
            waiting.result(CALL_TIMEOUT)
    near.send(b"still here")
    assert far.recv(CALL_TIMEOUT) == b"still here"


def test_client_that_was_never_accepted_learns_that_its_messages_were_not_read(transport):
    with listen(transport) as listener:
        pipe = shmtransport.connect(listener.address, authkey=KEY)
        pipe.send(b"to nobody")
    assert select.select([pipe], [], [], CALL_TIMEOUT)[0]
    with pytest.raises(shmtransport.PeerDiedError, match="before it had received"):
        pipe.close()


@pytest.mark.parametrize(("limit", "share"), [(64, 16), (4096, 1024), (1 << 20, 1024)])
def test_unaccepted_clients_may_take_a_quarter_of_the_descriptors(monkeypatch, limit, share):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, 1 << 30))
    assert acceptor._share_of_descriptors() == share


def test_unaccepted_clients_leave_the_server_most_of_its_descriptors():
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        listener = shmtransport.listen("unix://@" + os.urandom(8).hex())
        for _ in range(16):
            shmtransport.connect(listener.address).close()
        try:
            shmtransport.connect(listener.address, 0.3)
        except TimeoutError:
            listener.accept().close()
            print(shmtransport.connect(listener.address).transport)
    """
    assert run(source) == "shm-memfd\n"


def test_signal_handler_may_close_a_listener_that_is_in_accept():
    source = """
        signal.signal(signal.SIGALRM, lambda *_: listener.close())
        for closed in range(1, 101):
            listener = shmtransport.listen("unix://@" + os.urandom(8).hex())
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            while True:
                try:
                    listener.accept(0)
                except TimeoutError:
                    pass
                except shmtransport.ClosedError:
                    break
        print(closed)
    """
    assert run(source) == "100\n"


def test_timeout_covers_a_name_server_that_does_not_answer(monkeypatch):
    released = threading.Event()

    def look_up(*_, flags, **__):
        if not flags:
            released.wait(CALL_TIMEOUT)
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with pytest.raises(TimeoutError, match="cannot be looked up just now"):
        shmtransport.connect("tcp://worker:1", 0.05, authkey=KEY)
    released.set()


def test_host_names_work_and_a_connector_with_no_key_has_to_ask_for_that():
    with shmtransport.listen("tcp://localhost:0", insecure=True) as listener:
        address = listener.address.replace("127.0.0.1", "localhost")
        with pytest.raises(ValueError, match=r"a TCP connector needs authkey=.*insecure=True"):
            shmtransport.connect(address)
        shmtransport.connect(address, insecure=True).close()
        listener.accept(CALL_TIMEOUT).close()
        with pytest.raises(TimeoutError):
            listener.accept(0)


def test_restart_after_a_kill_though_a_forked_child_lives_on(tmp_path):
    address = f"unix://{tmp_path}/app.sock"
    server = """
        listener = shmtransport.listen(sys.argv[1])
        if os.fork() == 0:
            try:
                listener.accept(0)
            except shmtransport.ClosedError:
                listener.close()
                print("child ready")
        sys.stdin.read()
    """
    with running(server, address) as process:
        assert process.stdout.readline() == "child ready\n"
        with pytest.raises(OSError, match="cannot listen on") as caught:
            shmtransport.listen(address)
        assert caught.value.errno == errno.EADDRINUSE
        process.kill()
        process.wait()
        assert (tmp_path / "app.sock").exists()
        with shmtransport.listen(address, authkey=KEY) as listener:
            assert_serves(listener)
    assert not (tmp_path / "app.sock").exists()


def test_file_that_is_not_a_socket_is_never_removed(tmp_path):
    (tmp_path / "notes").write_text("precious")
    with pytest.raises(FileExistsError):
        shmtransport.listen(f"unix://{tmp_path}/notes")
    assert (tmp_path / "notes").read_text() == "precious"


def test_connect_waits_for_a_listener_that_starts_late():
    address = new_address()
    with in_thread(shmtransport.connect, address) as connecting:
        time.sleep(0.2)
        with shmtransport.listen(address):
            assert connecting.result(CALL_TIMEOUT).transport == "shm-memfd"


def test_timeout_of_connect_names_the_cause(tmp_path):
    with pytest.raises(TimeoutError, match="socket file does not exist"):
        shmtransport.connect(f"unix://{tmp_path}/absent", 0.05)
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        pytest.raises(TimeoutError, match="answer"),
    ):
        shmtransport.connect(f"tcp://127.0.0.1:{mute.getsockname()[1]}", 0.05, authkey=KEY)


def test_other_kind_of_server_is_a_protocol_error():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        connect = functools.partial(shmtransport.connect, address, authkey=KEY)
        with in_thread(connect) as connecting, server.accept()[0] as client:
            client.sendall(b"SSH-2.0-OpenSSH\r\n")
            with pytest.raises(shmtransport.ProtocolError, match="not shmtransport"):
                connecting.result(CALL_TIMEOUT)


def test_listener_takes_the_whole_backlog():
    with listen("tcp") as listener:
        port = listener.address.split(":")[-1]
        row = subprocess.check_output(["ss", "-Hltn", f"sport = :{port}"], text=True)
    assert row.split()[2] == Path("/proc/sys/net/core/somaxconn").read_text().strip()


def test_both_tcp_ends_set_nodelay():
    source = """
        with shmtransport.listen("tcp://127.0.0.1:0", authkey=KEY, transports=["tcp"]) as listener:
            pipes = shmtransport.connect(listener.address, authkey=KEY), listener.accept()
        for number in range(3, 20):
            if os.path.exists(f"/proc/self/fd/{number}"):
                with socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as sock:
                    print(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))
    """
    assert run(source).split() == ["1", "1"]


@pytest.mark.parametrize(("transport", "calls"), [("tcp", 100), ("uds", 100), ("shm-memfd", 0)])
def test_system_calls_that_a_message_takes(tmp_path, transport, calls):
    source = """
        listener = shmtransport.listen("tcp://127.0.0.1:0", authkey=KEY, transports=sys.argv[1:])
        near, far = shmtransport.connect(listener.address, authkey=KEY), listener.accept()
        os.getppid()
        for _ in range(100):
            near.send(bytes(100))
        os.getppid()
    """
    run(source, transport, before=["strace", "-o", tmp_path / "trace"])
    assert len((tmp_path / "trace").read_text().split("getppid")[-2].splitlines()) - 1 == calls


def test_the_shortest_timeouts_end():
    with listen("uds") as listener, shmtransport.MessageQueue(1, 1) as writer:
        for microseconds in range(2000):
            for wait in (listener.accept, writer.wait_until_ready):
                with pytest.raises(TimeoutError):
                    wait(microseconds % 20 / 1e6)


def test_closing_while_a_client_arrives_logs_nothing(monkeypatch, caplog):
    arrived, closed = threading.Event(), threading.Event()

    def accept_late(server):
        arrived.set()
        closed.wait(CALL_TIMEOUT)
        return sockets.accept_socket(server)

    monkeypatch.setattr(acceptor, "accept_socket", accept_late)
    with listen("tcp") as listener, raw_client(listener):
        assert arrived.wait(CALL_TIMEOUT)
        listener._acceptor.stop_listening()
        closed.set()
    assert not caplog.records


def is_readable(listener, timeout=0):
    return bool(select.select([listener], [], [], timeout)[0])


def test_a_listener_is_readable_exactly_when_accept_would_not_wait():
    with listen("uds") as listener, socket.socket(socket.AF_UNIX) as silent:
        silent.connect(listener.address.replace("unix://@", "\0"))
        assert not is_readable(listener)
        with connect(listener.address, authkey=KEY), connect(listener.address, authkey=KEY):
            wait_until(lambda: len(listener._queue.ready) == 2)
            for _ in range(2):
                assert is_readable(listener, CALL_TIMEOUT)
                listener.accept(0).close()
            wait_until(lambda: not is_readable(listener))
        descriptor = listener.fileno()
        listener._acceptor.close()
        assert is_readable(descriptor)
    with pytest.raises(ClosedError):
        listener.fileno()
    assert not os.path.exists(f"/proc/self/fd/{descriptor}")


def test_a_client_that_came_before_fileno_shows_and_ctrl_c_does_not_lose_it():
    with listen("uds") as listener, connect(listener.address, authkey=KEY):
        wait_until(lambda: listener._queue.ready)
        assert is_readable(listener)
        update, caller = listener._queue.update_event, threading.get_ident()
        interrupts = [KeyboardInterrupt]

        def interrupted():
            update()
            if interrupts and threading.get_ident() == caller:
                raise interrupts.pop()

        listener._queue.update_event = interrupted
        with pytest.raises(KeyboardInterrupt):
            listener.accept()
        assert is_readable(listener, CALL_TIMEOUT)
        listener.accept(0).close()
