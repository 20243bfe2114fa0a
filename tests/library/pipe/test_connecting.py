"""How a connector retries, and each way in which a step of the negotiation can fail."""

import contextlib
import errno
import mmap
import os
import pickle
import socket
from unittest import mock

import pytest

import shmtransport
from shmtransport import AuthenticationError, ProtocolError
from shmtransport._native import mapped_bytes
from shmtransport._net import control
from shmtransport._net.address import TcpAddress, UnixAddress
from shmtransport._net.control import ControlConnection
from shmtransport._options import Deadline, make_options, whole_number
from shmtransport._os import cgroup, segments
from shmtransport._pipe import connect, listener, negotiation
from shmtransport._protocol import handshake, messages
from shmtransport._protocol.handshake import Role
from shmtransport._selection import UnavailableError
from shmtransport._transports import segment_transfer, shm, sockets
from shmtransport._transports.base import NegotiationContext
from shmtransport._transports.shared_segment import SegmentSpec, SharedSegments
from support import CALL_TIMEOUT, KEY, connected, listen, new_address
from support.fakes import finish

TCP, UNIX, PAGE = TcpAddress("127.0.0.1", 1), UnixAddress("\0name"), mmap.PAGESIZE


@pytest.fixture
def attempts(monkeypatch, fake_time):
    """Replaces each attempt to connect. Set its `side_effect`."""
    monkeypatch.setattr(connect, "connect_socket", mock.Mock())
    monkeypatch.setattr(control, "run", run := mock.Mock())
    monkeypatch.setattr(connect, "os", mock.Mock(urandom=lambda count: b"\xff" * count))
    return run


def failure(code):
    return OSError(code, os.strerror(code))


@pytest.mark.parametrize(("targets", "limits"), [(1, [2.5] * 5), (2, [0.25, 0.5, 1, 2, 2.5])])
def test_pauses_and_the_time_for_each_address_double(attempts, fake_time, targets, limits):
    given = []

    def refuse(_steps, deadline):
        given.append(round(deadline.left(), 6))
        raise failure(errno.ECONNREFUSED)

    attempts.side_effect = refuse
    with pytest.raises(TimeoutError, match="nothing listens there"):
        connect.connect_with_retry([TCP] * targets, None, Deadline(9))
    assert fake_time.sleeps[:8] == pytest.approx([0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.25, 0.25])
    assert (given[::targets][:5], fake_time.elapsed) == (limits, 9)


@pytest.mark.parametrize(
    ("target", "errors", "raised"),
    [
        (TCP, [failure(errno.EACCES)], TimeoutError),
        (UNIX, [failure(errno.EACCES)], PermissionError),
        (TCP, [failure(errno.EEXIST), failure(errno.EAGAIN)], TimeoutError),
        (TCP, [failure(errno.EAGAIN), AuthenticationError()], AuthenticationError),
        (TCP, [failure(errno.EEXIST), failure(errno.EISDIR)], FileExistsError),
    ],
)
def test_the_most_telling_error_of_all_the_addresses_counts(attempts, target, errors, raised):
    attempts.side_effect = errors
    with pytest.raises(raised):
        connect.connect_with_retry([target] * len(errors), None, Deadline(0))


def together(*coroutines):
    """Run the two ends of a handshake in turns, and return the result or the error of each."""
    results = {}
    for _ in range(20):
        for steps in coroutines:
            try:
                steps in results or steps.send(None)
            except StopIteration as end:
                results[steps] = end.value
            except Exception as error:
                results[steps] = error
    return [results[steps] for steps in coroutines]


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def controls(cleanup):
    pair = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    return [ControlConnection(cleanup.enter_context(sock)) for sock in pair]


@pytest.fixture
def contexts(controls):
    return [
        NegotiationContext(role, 1 << 20, None, each)
        for role, each in zip(Role, controls, strict=True)
    ]


@pytest.mark.parametrize(
    ("failing", "spared", "reason"),
    [
        ("new_socket", 0, "listener: cannot open a unix socket"),
        ("new_socket", 1, "connector: cannot connect a unix socket"),
        ("accept_socket", 0, "listener: cannot accept on"),
        ("_check_token", 0, "listener: cannot accept on"),
        ("_check_token", 1, "connector: cannot read a unix socket"),
    ],
)
def test_both_ends_learn_which_step_of_the_upgrade_failed(
    controls, cleanup, failing, spared, reason
):
    effects = [mock.DEFAULT] * spared + [failure(errno.EMFILE)]
    with mock.patch.object(
        sockets, failing, mock.Mock(wraps=getattr(sockets, failing), side_effect=effects)
    ):
        errors = together(*map(sockets.find_unix_route, controls, Role, [cleanup] * 2))
    assert [(type(error), str(error)[: len(reason)]) for error in errors] == [
        (UnavailableError, reason)
    ] * 2


@pytest.mark.parametrize("sent", [b"", b"not ours", messages.encode("token", token="wrong")])
def test_a_unix_peer_without_the_token_is_another_process(controls, sent):
    controls[0].sock.send(sent)
    with pytest.raises(UnavailableError, match="another process answered"):
        finish(sockets._check_token(controls[1], "right"))


def test_an_invitation_has_three_different_secrets_of_128_bits(controls, cleanup):
    steps = sockets.find_unix_route(controls[0], Role.LISTENER, cleanup)
    steps.send(None)
    _, *secrets = finish(controls[1].receive()).values()
    steps.close()
    assert [len(each) for each in set(secrets)] == [32] * 3


def test_a_transport_that_needs_the_other_kind_of_socket_says_so(controls):
    with pytest.raises(UnavailableError, match="use a tcp:// address"):
        finish(sockets.try_tcp(NegotiationContext(Role.LISTENER, 0, None, controls[0])))
    context = NegotiationContext(Role.LISTENER, 0, controls[0], None, "why")
    candidates = segment_transfer.candidates(mock.Mock(side_effect=UnavailableError("cause")))
    for attempt, words in zip(
        [sockets.try_uds, *candidates.values()],
        ["^why", "socket: why", "cause. Nor .*: why"],
        strict=True,
    ):
        with pytest.raises(UnavailableError, match=words):
            finish(attempt(context))


@pytest.mark.parametrize(
    ("size", "has_descriptor", "error", "words"),
    [
        (0, True, ProtocolError, "of 0 bytes"),
        (99, True, ProtocolError, "of 99 bytes"),
        (1, True, UnavailableError, "does not have the size"),
        (98, False, UnavailableError, "cannot receive a descriptor.*ulimit -n"),
    ],
)
def test_an_offer_that_is_refused_leaves_no_descriptor(
    contexts, size, has_descriptor, error, words
):
    sender, offer = contexts[0].control, {"size": size, "nonce": "", "name": "", "note": ""}
    before = len(os.listdir("/proc/self/fd"))
    finish(
        sender.send_descriptor(sender.sock.fileno(), "offer", **offer)
        if has_descriptor
        else sender.send("offer", **offer)
    )
    with pytest.raises(error, match=words):
        finish(segment_transfer.take_offer(contexts[1], "shm-memfd", 99, 1))
    assert len(os.listdir("/proc/self/fd")) <= before


def test_an_end_whose_peer_hangs_up_in_mid_offer_keeps_no_mapping(contexts):
    before, (offering, taking) = mapped_bytes(), (shm.share(each, "shm-memfd") for each in contexts)
    descriptors = len(os.listdir("/proc/self/fd"))
    offering.send(None)
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # while it waits for the answer
    contexts[0].control.sock.shutdown(socket.SHUT_RD)
    errors = together(taking, offering)
    assert [type(error) for error in errors] == [BrokenPipeError, ConnectionResetError]
    assert mapped_bytes() <= before


@pytest.mark.parametrize(("mapped", "ring_bytes"), [((64 << 20) - 1, 1 << 20), (64 << 20, 130560)])
def test_rings_are_small_from_64_mib_on_where_a_limit_may_be_hidden(
    contexts, monkeypatch, mapped, ring_bytes
):
    monkeypatch.setattr(shm, "mapped_bytes", lambda: mapped)
    monkeypatch.setattr(cgroup, "may_hide_a_limit", lambda: True)
    monkeypatch.setattr(cgroup, "headrooms", list)
    for link in together(*(shm.share(each, "shm-memfd") for each in contexts)):
        link.mapping.close()
        assert link.ring_bytes - ring_bytes == (0 if mapped >> 26 else (PAGE - 1024) // 2)
        assert ("shrunk by the listener: it has many" in link.description) == bool(mapped >> 26)


def test_a_shared_segment_is_whole_pages_but_never_below_its_minimum(contexts, monkeypatch):
    assert SegmentSpec("", 2, 2 * PAGE - 897).wanted == PAGE
    assert SegmentSpec("", 2, 1, PAGE).wanted == PAGE + 896
    monkeypatch.setattr(cgroup, "headrooms", list)
    spec, before = SegmentSpec("it", 2, 9 * PAGE, 3 * PAGE - 896), mapped_bytes()
    shared = SharedSegments(spec)
    for pages in (2, 3):
        monkeypatch.setattr(
            segments, "_cgroup_limits", lambda _, size=pages * PAGE: [(size, "why")]
        )
        assert shared.can_make("shm-memfd") is (pages == 3)
    links = together(
        shared.offer(contexts[0], "shm-memfd"), spec.attach(1, contexts[1], "shm-memfd")
    )
    assert [link.ring_bytes for link in links] == [3 * PAGE - 896] * 2
    links[1].mapping.close()
    shared.close()
    assert (mapped_bytes() <= before, shared._segments["shm-memfd"].descriptor) == (True, -1)


def test_a_mapping_is_dropped_if_the_last_confirmation_fails(monkeypatch):
    monkeypatch.setattr(negotiation, "_confirm", mock.Mock(side_effect=ProtocolError("kept")))
    before = mapped_bytes()
    with listen("shm-memfd") as server, pytest.raises(ProtocolError) as _kept:
        shmtransport.connect(server.address, authkey=KEY)
    assert mapped_bytes() <= before


def test_a_handshake_message_may_have_8192_bytes():
    def decode(data):
        return messages.Decoder().feed(data)

    padding = 8192 - len(messages.encode("done", x="")) + 6
    assert decode(messages.encode("done", x="x" * padding))["type"] == "done"
    for data, words in (
        (messages.encode("done", x="x" * (padding + 1)), "8193 bytes"),
        (b"SHMT\1\0{", "not JSON"),
        (b"SHMT\2\0[]", "no known type"),
        (messages.encode("other"), "no known type"),
        (messages.encode("join", rank=True), "bad 'rank'"),
        (messages.encode("token", token="\n"), "bad 'token'"),
    ):
        with pytest.raises(ProtocolError, match=words):
            decode(data)


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        ("done", {}, "'done' in place of 'terms'"),
        ("terms", {"ring_bytes": 1023}, "out of range"),
        ("terms", {"max_message_bytes": -1}, "out of range"),
    ],
)
def test_terms_are_checked(controls, kind, fields, words):
    fine = {"transports": [], "ring_bytes": 1024, "max_message_bytes": 0, "process": ""}
    finish(controls[0].send(kind, **fine | fields))
    with pytest.raises(ProtocolError, match=words):
        finish(handshake.agree(controls[1], Role.LISTENER, make_options()))


def test_a_nonce_has_128_bits_and_the_defaults_are_the_manuals(controls):
    nonces, _ = together(*map(handshake.exchange_hello, controls, Role))
    assert [len(nonce) for nonce in nonces.values()] == [32, 32]
    options = make_options(authkey=b"secret")
    assert (options.ring_bytes, options.max_message_bytes, options.insecure) == (
        1 << 20,
        16 << 30,
        False,
    )
    assert "secret" not in repr(options)
    assert whole_number("", 2**62, 0) == 2**62
    with pytest.raises(ValueError, match="must be from"):
        whole_number("", 2**62 + 1, 0)


def test_a_pipe_and_a_listener_describe_themselves():
    with connected("uds") as (near, _), listen("uds") as server:
        assert repr(near) == f"<shmtransport.Pipe to {near._agreed.peer} over uds>"
        assert repr(server) == f"<shmtransport.Listener on {server.address}>"
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(near)
    assert shmtransport.BufferTooSmallError("").needed == 0
    assert shmtransport.NoTransportError("").selection == ()


def test_a_listener_that_cannot_start_frees_its_address(monkeypatch):
    monkeypatch.setattr(listener, "Acceptor", acceptor := mock.Mock(side_effect=KeyError))
    with pytest.raises(KeyError):
        shmtransport.listen(new_address())
    assert acceptor.call_args.args[0].sock.fileno() == -1


def test_a_listener_wakes_its_waiters_for_a_client_and_for_its_close():
    with listen("uds") as server:
        server._queue.changed = changed = mock.Mock(wraps=server._queue.changed)
        with shmtransport.connect(server.address, authkey=KEY), server.accept(CALL_TIMEOUT):
            pass
    assert changed.notify.call_count == 2
