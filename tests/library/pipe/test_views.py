"""`reserve` and `recv_view`: messages in place, and the copies that they fall back to."""

import contextlib
import errno
import gc
import os
import pickle
import random
import resource
import select
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import shmtransport
from shmtransport import _native
from shmtransport._os import cgroup, segments
from shmtransport._pipe import pool
from support import CALL_TIMEOUT, connected, in_thread, listen, run, running, wait_until, with_shm
from support.intercept import failing_with, intercepted
from support.interrupts import Storm, interrupt
from support.native import End, ProblemError
from support.rings import with_segment

MIB, SLOTS = 1 << 20, _native.POOL_SEGMENTS
REFERENCE = 1024 + 16  # the payload of the listener's first record


@pytest.fixture(autouse=True)
def no_hidden_limit(monkeypatch):
    monkeypatch.setattr(cgroup, "may_hide_a_limit", lambda: False)


@pytest.fixture
def ends():
    with connected("shm-memfd") as pair:
        yield pair


def put(pipe, message, timeout=CALL_TIMEOUT):
    with pipe.reserve(len(message), timeout) as buffer:
        buffer[:] = message


def get(pipe):
    with pipe.recv_view(CALL_TIMEOUT) as view:
        return view


def churn(near, far, size=1000):
    """Pass more messages than the pool has segments."""
    for number in range(100, 100 + 3 * SLOTS):
        put(near, bytes([number]) * size)
        assert get(far) == bytes([number]) * size


def inode_of(view):
    """Return the file whose shared mapping holds the view, or None."""
    address = numpy.frombuffer(view, "u1").ctypes.data
    with open("/proc/self/maps") as maps:
        for span, access, _, _, inode, *_ in map(str.split, maps):
            start, end = (int(each, 16) for each in span.split("-"))
            if start <= address < end:
                return inode if access.endswith("s") else None
    raise AssertionError


@pytest.mark.parametrize("size", [0, 1, 65408, 65409, 6_220_800])
def test_a_message_arrives_whole_and_a_copy_is_reported(pipes, transport, size):
    near, far = pipes
    message, copies = os.urandom(size), int(size and not transport.startswith("shm"))
    with in_thread(put, near, message) as sent:
        view = get(far)
        sent.result()
    assert (view == message, view.readonly) == (True, True)
    assert (near.copies.sent, far.copies.received, bool(near.copies.reason)) == (copies,) * 3
    assert (near.stats[:2], far.stats[2:]) == ((1, size), (1, size))


def test_both_ends_use_the_same_memory_and_reuse_it(ends):
    near, far = ends
    inodes = set()
    for _ in range(20):
        with near.reserve(2 * MIB) as buffer:
            written = inode_of(buffer)
        assert far.poll(CALL_TIMEOUT)
        with far.recv_view() as view:
            assert inode_of(view) == written is not None
        inodes.add(written)
    assert len(inodes) == 2  # the variables keep the last message


def test_every_way_of_sending_meets_every_way_of_receiving_in_order(pipes):
    near, far = pipes
    rng, buffer = random.Random(1), bytearray(3 * MIB)
    sizes = [rng.choice([10, 5000, 2 * MIB]) + number for number in range(60)]
    messages = [pickle.dumps(rng.randbytes(size)) for size in sizes]
    senders = [rng.choice([put, shmtransport.Pipe.send]) for _ in messages]

    def after_too_small():
        with pytest.raises(shmtransport.BufferTooSmallError):
            far.recv_into(bytearray(1), CALL_TIMEOUT)
        return get(far)

    receivers = [
        lambda: far.recv(CALL_TIMEOUT),
        lambda: buffer[: far.recv_into(buffer, CALL_TIMEOUT)],
        lambda: pickle.dumps(far.recv_object(CALL_TIMEOUT)),
        lambda: far.poll(CALL_TIMEOUT) and far.recv(0),
        lambda: select.select([far], [], [], CALL_TIMEOUT)[0] and get(far),
        after_too_small,
    ]
    with in_thread(
        lambda: [send(near, each) for send, each in zip(senders, messages, strict=True)]
    ):
        for number, message in enumerate(messages):
            assert bytes(receivers[number % len(receivers)]()) == message


def test_an_event_loop_copies_a_message_in_steps(ends):
    near, far = ends
    message = os.urandom(20 * MIB)
    put(near, message)
    far._join_loop()
    assert not far.poll()
    wait_until(far.poll)
    assert far.recv(0) == message


def test_nothing_is_sent_after_an_exception(pipes):
    near, far = pipes
    for _ in range(2 * SLOTS):
        with contextlib.suppress(KeyError), near.reserve(100) as buffer:
            raise KeyError
    with pytest.raises(ValueError, match="released"):
        buffer[0] = 0
    put(near, b"next")
    assert far.recv(CALL_TIMEOUT) == b"next"
    assert near.copies.sent == (near.ring_bytes is None)


def as_tensor(view):
    """Like `torch.frombuffer`, keep the view without locking it."""
    return numpy.ndarray(len(view), "u1", view)


DERIVED = [lambda view: view[:], lambda view: numpy.frombuffer(view, "u1"), as_tensor]


@pytest.mark.parametrize("derive", DERIVED)
def test_a_kept_view_keeps_its_bytes_even_after_a_close(ends, derive):
    near, far = ends
    put(near, b"a" * 1000)
    kept = derive(get(far))
    churn(near, far)
    assert near.copies.sent == 0
    near.close()
    far.close()
    assert bytes(kept) == b"a" * 1000


@pytest.mark.parametrize("derive", DERIVED)
@pytest.mark.parametrize("can_move", [True, False])
def test_a_kept_buffer_changes_no_message_and_shows_no_other(pipes, derive, can_move):
    near, far = pipes
    old_kernel = intercepted("mremap", failing_with(errno.EINVAL))
    with contextlib.nullcontext() if can_move else old_kernel, near.reserve(9000) as buffer:
        buffer[:] = b"a" * 9000
        kept = derive(buffer)
    with pytest.raises(ValueError, match="released"):
        buffer[0] = 0
    del buffer
    kept[0] = ord("b")
    assert get(far) == b"a" * 9000
    churn(near, far, 9000)
    assert bytes(kept) == b"b" + b"a" * 8999


def test_a_buffer_that_cannot_be_made_private_is_copied(ends):
    near, far = ends
    no_memory = failing_with(errno.ENOMEM)
    with contextlib.ExitStack() as stack, near.reserve(1) as buffer:
        kept = buffer[:]
        kept[0] = 1
        for name in ("mremap", "mmap64"):
            stack.enter_context(intercepted(name, no_memory))
    kept[0] = 2
    assert (far.recv(0), near.copies.sent) == (b"\1", 1)
    assert "ulimit -v" in near.copies.reason


def test_torchs_tensors_keep_their_memory(ends):
    torch = pytest.importorskip("torch")
    near, far = ends
    with near.reserve(1000) as buffer:
        written = torch.frombuffer(buffer, dtype=torch.uint8).fill_(7)
    with far.recv_view() as view, pytest.warns(UserWarning, match="not writable"):
        read = torch.frombuffer(view, dtype=torch.uint8)
    del buffer, view
    written += 1
    churn(near, far)
    assert (set(written.tolist()), set(read.tolist())) == ({8}, {7})


def test_views_that_empty_the_pool_do_not_block_the_sender(ends):
    near, far = ends
    messages = [bytes([number]) * 2 * MIB for number in range(SLOTS + 3)]
    with in_thread(lambda: [put(near, each) for each in messages]):
        kept = [get(far) for _ in messages]
    assert [bytes(each) for each in kept] == messages
    assert near.copies == (3, 0, "every segment of the pool is unread, or has a live view")
    assert far.copies == (0, 3, "")
    kept.clear()
    put(near, messages[0])
    assert near.copies.sent == 3


def test_a_sender_that_is_ahead_waits_only_where_a_copy_would(ends):
    near, far = ends
    for _ in range(SLOTS):
        put(near, bytes(2 * MIB), 0)
    put(near, b"small", 0)
    with pytest.raises(TimeoutError, match="2097152 bytes"):
        put(near, bytes(2 * MIB), 0.01)
    with in_thread(put, near, b"x" * 2 * MIB):
        lengths = [len(far.recv(CALL_TIMEOUT)) for _ in range(SLOTS + 2)]
    assert lengths == [2 * MIB] * SLOTS + [5, 2 * MIB]
    assert near.copies.sent == 1


def test_a_timeout_at_the_end_of_the_block_sends_nothing(ends):
    near, far = ends
    with contextlib.suppress(TimeoutError):
        while True:
            near.send(b"", 0)
    with pytest.raises(TimeoutError):
        put(near, b"late", 0)
    assert not any(far.recv(0) for _ in range(near.stats.messages_sent))
    churn(near, far)


def test_a_close_that_fails_does_not_tear_a_message(ends):
    near, far = ends
    with near.reserve(2) as buffer:
        buffer[0] = 1
        with pytest.raises(ValueError, match="NaN"):
            near.close(float("nan"))
        buffer[1] = 2
    assert far.recv(0) == b"\1\2"


def test_ctrl_c_in_reserve_loses_no_segment(ends):
    near, far = ends
    for _ in range(SLOTS):
        put(near, b"makes a segment")
    assert all(far.recv(0) for _ in range(SLOTS))
    with Storm() as storm:
        for number in range(1000):
            storm.retry(put, near, message := number.to_bytes(2) * 100)
            assert far.recv(0) == message
            while far.poll():  # an interrupt came just after the send
                assert far.recv(0) == message
    gc.collect()
    assert storm.count
    assert None not in [slot.room() for slot in near._pool._slots.values()]


@pytest.mark.parametrize("size", [100, 100_000])
def test_ctrl_c_in_recv_view_loses_nothing(pipes, size):
    near, far = pipes
    messages = [number.to_bytes(2) * (size // 2) for number in range(300)]
    with in_thread(lambda: [put(near, each) for each in messages]), Storm() as storm:
        for message in messages:
            assert storm.retry(far.recv_view(CALL_TIMEOUT).__enter__) == message


def test_ctrl_c_while_reserve_waits_sends_nothing(ends):
    near, far = ends
    for _ in range(SLOTS):
        put(near, bytes(2 * MIB))
    interrupt(put, near, b"x" * 2 * MIB, None)
    assert not any(far.recv(0)[0] for _ in range(SLOTS))
    churn(near, far)


def test_threads_and_nested_blocks_get_buffers_of_their_own(ends):
    near, far = ends
    with near.reserve(1) as outer, near.reserve(1) as inner:
        outer[0], inner[0] = 1, 2
    assert [far.recv(0), far.recv(0)] == [b"\2", b"\1"]
    messages = [bytes([number]) * (1 + 9000 * number) for number in range(200)]
    with ThreadPoolExecutor(4) as threads:
        sent = threads.map(lambda message: put(near, message), messages)
        assert sorted(bytes(get(far)) for _ in messages) == messages
        list(sent)


@pytest.mark.parametrize("ending", ["pipe.close()", "os.kill(os.getpid(), signal.SIGKILL)"])
@pytest.mark.parametrize("transport", ["shm-memfd", "shm-posix"])
def test_what_was_committed_outlives_the_sender(transport, ending):
    source = f"""
        pipe = shmtransport.connect(sys.argv[1], authkey=KEY)
        for number in range(3):
            with pipe.reserve(2 << 20) as buffer:
                buffer[:] = bytes([number]) * (2 << 20)
        with pipe.reserve(100):
            {ending}
            os._exit(0)
    """
    with (
        listen(transport) as listener,
        running(source, listener.address) as process,
        listener.accept(CALL_TIMEOUT) as pipe,
    ):
        process.wait(CALL_TIMEOUT)
        pipe.fileno()
        assert [bytes(get(pipe)) for _ in range(3)] == [bytes([n]) * 2 * MIB for n in range(3)]
        with pytest.raises(EOFError if "close" in ending else shmtransport.PeerDiedError):
            get(pipe)


@contextlib.contextmanager
def forked(check):
    """Fork, and have the child run `check` once the block has ended."""
    go, tell = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(go, 1)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    try:
        yield
    finally:
        os.write(tell, b"x")
        status = os.waitpid(child, 0)[1]
        os.close(go)
        os.close(tell)
    assert status == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
class TestForks:
    def test_a_childs_view_outlives_its_parents(self, ends):
        near, far = ends
        put(near, b"a" * 1000)
        views = [get(far)]
        with forked(lambda: views[0] == b"a" * 1000):
            views.clear()
            churn(near, far)
        assert near.copies.sent == 0

    def test_only_the_receiver_forks(self):
        source = """
            pipe = shmtransport.connect(sys.argv[1], authkey=KEY)
            for message in pipe:
                with pipe.reserve(len(message)) as buffer:
                    buffer[:] = message
            print(pipe.copies.sent)
        """
        with listen("shm-memfd") as listener, running(source, listener.address) as process:
            with listener.accept(CALL_TIMEOUT) as pipe:
                pipe.send(b"first")
                views = [get(pipe)]
                with forked(lambda: views[0] == b"first"):
                    views.clear()
                    for _ in range(3 * SLOTS):
                        pipe.send(b"later")
                        assert get(pipe) == b"later"
            assert process.stdout.read() == "0\n"

    def test_a_child_that_drops_its_view_frees_nothing(self, ends):
        near, far = ends
        put(near, b"a" * 1000)
        views = [get(far)]
        with forked(lambda: not views.clear()):
            pass
        churn(near, far)
        assert views[0] == b"a" * 1000

    def test_a_child_cannot_write_its_parents_message(self, ends):
        near, far = ends
        with near.reserve(1) as buffer:
            buffer[0] = 1
            with forked(lambda: buffer[0] == 1 and not buffer.__setitem__(0, 2)):
                pass
        assert far.recv(0) == b"\1"

    def test_a_child_keeps_no_idle_segment(self, ends):
        put(ends[0], b"x")
        inode = inode_of(get(ends[1]))

        def has_none():
            with open("/proc/self/maps") as maps:
                return not any("memfd:" in line and line.split()[4] == inode for line in maps)

        assert not has_none()
        with forked(has_none):
            pass


def test_a_close_frees_the_pool():
    gc.collect()
    before = _native.mapped_bytes(), len(os.listdir("/proc/self/fd"))
    with connected("shm-memfd") as (near, far):
        mapped = _native.mapped_bytes()
        put(near, bytes(MIB))
        assert _native.mapped_bytes() == mapped + MIB * 17 // 16
        get(far)
        churn(near, far)
    wait_until(lambda: len(os.listdir("/proc/self/fd")) <= before[1])
    assert _native.mapped_bytes() <= before[0]


def test_bad_calls_are_refused_before_the_block():
    with connected("shm-memfd", max_message_bytes=10) as (near, far):
        errors = {11: shmtransport.MessageTooLargeError, -1: ValueError, 1.0: TypeError}
        for length, error in errors.items():
            with pytest.raises(error):
                near.reserve(length).__enter__()
        put(near, b"0123456789")
        assert get(far) == b"0123456789"
        with pytest.raises(TimeoutError):
            far.recv_view(0).__enter__()
    for block in (near.reserve(1), far.recv_view()):
        with pytest.raises(shmtransport.ClosedError):
            block.__enter__()


def test_a_forgotten_with_is_an_error_and_loses_nothing(ends):
    near, far = ends
    put(near, b"kept")
    for use in (len, list, bytes):
        with pytest.raises(TypeError):
            use(far.recv_view())
    assert get(far) == b"kept"


def test_the_pool_has_a_limit_in_bytes(ends, monkeypatch):
    near, _ = ends
    monkeypatch.setattr(pool, "MAX_BYTES", 128 << 10)
    for _ in range(3):
        put(near, b"x")
    assert near.copies == (1, 0, "the pool would exceed its limit of 128 KiB")


def test_an_idle_pool_leaves_room_for_later_pipes(ends, monkeypatch):
    near, far = ends
    gc.collect()
    limit = 8 * (_native.mapped_bytes() + 3 * MIB)
    monkeypatch.setattr(cgroup, "headrooms", lambda: [cgroup.Headroom(1 << 40, limit)])
    for _ in range(SLOTS):
        with contextlib.suppress(TimeoutError), near.reserve(MIB // 2 - 128, 0):
            pass
    while far.poll():
        far.recv()
    assert "a tenth of its memory limit" in near.copies.reason
    with connected("shm-memfd") as (later, _):
        assert later.ring_bytes > MIB // 2


def test_a_memory_limit_gives_a_copy_and_is_asked_again_later(ends, monkeypatch):
    near, far = ends
    asked = []
    monkeypatch.setattr(pool, "_RETRY_SECONDS", 1e6)
    monkeypatch.setattr(segments, "_cgroup_limits", lambda _: asked.append(1) or [(1 << 16, "low")])
    put(near, bytes(100_000))
    count = len(asked)
    put(near, bytes(100_000))
    assert (near.copies, len(asked)) == ((2, 0, "no room for a segment: low"), count)
    put(near, b"fits")
    monkeypatch.setattr(segments, "_cgroup_limits", lambda _: [])
    near._pool._refusal[1].restart(0)
    put(near, bytes(100_000))
    assert [len(get(far)) for _ in range(4)] == [100_000, 100_000, 4, 100_000]
    assert far.copies.received == 2


def test_a_full_dev_shm_gives_a_copy_and_no_bus_error():
    source = """
        address = f"unix://@test-{os.urandom(8).hex()}"
        with shmtransport.listen(address, transports=["shm-posix"]) as listener:
            near, far = shmtransport.connect(listener.address), listener.accept()
        with near.reserve(100_000) as buffer:
            print(os.listdir("/dev/shm"))
            with open("/dev/shm/filler", "wb", buffering=0) as filler:
                filler.write(bytes(32 << 20))
            buffer[:] = b"a" * 100_000
        buffer = None
        with near.reserve(200_000) as buffer:
            buffer[:] = b"b" * 200_000
        print(far.recv() == b"a" * 100_000, far.recv() == b"b" * 200_000, *near.copies)
    """
    names, result = run(source, before=with_shm("size=16m")).splitlines()
    assert (names, result[:13], "--shm-size" in result) == ("[]", "True True 1 0", True)


@contextlib.contextmanager
def no_descriptors(limit=3):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_lack_of_descriptors_loses_no_message(ends):
    near, far = ends
    far.fileno()
    put(near, b"in place")
    with no_descriptors():
        put(near, b"copied")
    with no_descriptors(0), pytest.raises(OSError, match="Too many open files"):
        far.recv(0)
    assert "ulimit -n" in near.copies.reason
    with intercepted("mmap", failing_with(errno.ENOMEM)), pytest.raises(OSError, match="memory"):
        far.recv(0)
    with no_descriptors():
        assert [far.recv(0), far.recv(0)] == [b"in place", b"copied"]
    os.fstat(0)


@pytest.mark.parametrize(
    ("word", "value"), [(0, 1), (0, SLOTS), (0, 1 << 40), (1, 5), (2, 0), (2, 99), (2, MIB), (3, 0)]
)
def test_a_damaged_reference_is_corruption(word, value):
    with with_segment(connected("shm-memfd")) as ((reader, writer), write):
        put(writer, bytes(100))
        write(REFERENCE + 8 * word, value)
        with pytest.raises(shmtransport.ProtocolError):
            get(reader)
        writer._abort()
        reader._abort()


@pytest.mark.parametrize("flaw", [None, "unsealed", "sparse", "short", "tiny"])
def test_a_segment_that_could_fault_is_refused(flaw):
    """The peer is this test, which follows the documented format."""
    size, length = {"tiny": 64}.get(flaw, 8192), 8065 if flaw == "short" else 8064
    with segments.create_memfd(8192) as ring, contextlib.ExitStack() as stack:
        mine, theirs = (stack.enter_context(each) for each in socket.socketpair())
        reader = End(theirs, False, ring.map(8192, 1, 0), MIB, 0, True)
        stack.callback(reader._abort)
        stack.callback(os.close, segment := _native.create_memfd())
        os.ftruncate(segment, size) if flaw == "sparse" else os.posix_fallocate(segment, 0, size)
        if flaw != "unsealed":
            segments.fcntl.fcntl(segment, segments._ADD_SEALS, segments._SEALS)
        socket.send_fds(mine, [b"\3"], [segment])
        record = struct.pack("<6Q", 0xA1 << 24 | 32, 0xC3 << 56 | 32, 2, 7, length, 7 + length)
        os.pwrite(ring.descriptor, record, 1024)
        with pytest.raises(ProblemError, match="corrupt") if flaw else contextlib.nullcontext():
            assert reader.recv(0) == bytes(length)
            assert os.pread(segment, 8, 32) == struct.pack("<Q", 7)
