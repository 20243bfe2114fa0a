import contextlib
import gc
import mmap
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shmtransport import _native
from shmtransport._errors import (
    BusyError,
    ClosedError,
    MismatchError,
    PeerClosedError,
    PeerDiedError,
    ProtocolError,
)
from shmtransport._group.collectives import shm
from shmtransport._group.collectives.base import ALL_RANKS
from shmtransport._group.collectives.shm import Workspace
from support import wait_until
from support.reductions import PAIRS, expected, random_items

quickly = settings(max_examples=120, derandomize=True, deadline=None)


class LocalRanks:
    """Ranks in threads of this process. Those in `elsewhere` are left to other processes."""

    def __init__(self, count, extra=None, timeout=20, cpus=1, sides=None, elsewhere=()):
        self.count, sides = count, sides or list(range(count))
        self.spec = spec = shm.spec(max(sides) + 1)
        self.size = spec.wanted if extra is None else spec.header_bytes + spec.min_bytes + extra
        self.descriptor = os.memfd_create("test")
        os.ftruncate(self.descriptor, self.size)
        self.processes = {rank: self._start(rank) for rank in elsewhere}
        named = [(side, f"rank {rank}") for rank, side in enumerate(sides)]
        mappings = {
            rank: _native.Mapping(self.descriptor, self.size, side, spec.sides)
            for rank, side in enumerate(sides)
            if rank not in elsewhere
        }
        self.workspaces = {
            rank: Workspace(mapping, named, timeout, cpus, may_busy_poll=True)
            for rank, mapping in mappings.items()
        }
        self.pool = ThreadPoolExecutor(count)

    def _start(self, rank):
        process = subprocess.Popen(
            [
                sys.executable,
                "-c",
                OTHER_PROCESS,
                *map(str, (self.descriptor, self.size, rank, self.count)),
            ],
            pass_fds=[self.descriptor],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=Path(shm.__file__).parents[2],
        )
        assert process.stdout.readline() == "mapped\n"
        return process

    def execute(self, rank, code):
        print(code, file=self.processes[rank].stdin, flush=True)

    def start(self, call, ranks=None):
        ranks = self.workspaces if ranks is None else ranks
        return [self.pool.submit(call, self.workspaces[rank], rank) for rank in ranks]

    def run(self, call, ranks=None):
        return [future.result() for future in self.start(call, ranks)]

    def await_first_step(self, rank):
        """Wait until the rank has published its first step, and so is in its first call."""
        staging_pair = (self.size - self.spec.header_bytes) // self.count // 256 * 256
        while not any(os.pread(self.descriptor, 8, self.spec.header_bytes + rank * staging_pair)):
            time.sleep(0.001)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for workspace in self.workspaces.values():
            workspace.close()
        for process in self.processes.values():
            process.kill()
            process.communicate()
        self.pool.shutdown()
        os.close(self.descriptor)


OTHER_PROCESS = """
import os, sys
from shmtransport import _native
from shmtransport._group.collectives.shm import Workspace
descriptor, size, rank, count = map(int, sys.argv[1:])
mapping = _native.Mapping(descriptor, size, rank, count)
print("mapped", flush=True)
code = input()
workspace = Workspace(mapping, [(side, f"rank {side}") for side in range(count)], 20, 1, True)
exec(code)
input()
"""
SUM = "workspace.reduce(bytearray(8), 'sum', 'int8', -1)"


def add(workspace, rank=0):
    buffer = bytearray([rank + 1] * 8)
    workspace.reduce(buffer, "sum", "int8", ALL_RANKS)
    return buffer[0]


def assert_all_raise(futures, kind, words):
    for future in futures:
        with pytest.raises(kind, match=words):
            future.result()


@contextlib.contextmanager
def sliced_from(size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shm, "_SLICED_FROM_BYTES", size)
        yield


counts = st.integers(1, 8)
extras = st.sampled_from([0, 1, 1000, 4096, 20_000])
# Staging buffers and their chunks are whole cache lines, or whole words in the smallest workspaces.
sizes = st.builds(
    lambda lines, off: max(64 * lines + off, 0), st.integers(0, 80), st.sampled_from([-8, 0, 8, 32])
)


@quickly
@given(counts, extras, st.sampled_from([0, 1 << 40]), st.data())
def test_reductions_match_the_reference(count, extra, threshold, data):
    with sliced_from(threshold), LocalRanks(count, extra) as local:
        for seed in range(3):
            op, dtype = data.draw(st.sampled_from(PAIRS))
            items = data.draw(sizes) // _native.ITEM_BYTES[dtype] + data.draw(st.integers(0, 1))
            root = data.draw(st.just(ALL_RANKS) | st.integers(0, count - 1))
            inputs = [random_items(dtype, items, [seed, rank]) for rank in range(count)]
            check_reduce(local, inputs, op, dtype, root)


def check_reduce(local, inputs, op, dtype, root):
    buffers = [bytearray(data) for data in inputs]
    local.run(lambda workspace, rank: workspace.reduce(buffers[rank], op, dtype, root))
    result = expected(inputs, op, dtype)
    for rank, buffer in enumerate(buffers):
        assert buffer == (result if root in (rank, ALL_RANKS) else inputs[rank])


@pytest.mark.parametrize("threshold", [0, 1 << 40])
def test_every_size_up_to_several_staging_buffers(threshold):
    with sliced_from(threshold), LocalRanks(3, extra=0) as local:
        data = [random_items("uint8", 1600, rank) for rank in range(3)]

        def every_size(workspace, rank):
            buffers = [bytearray(data[rank][:size]) for size in range(1601)]
            for buffer in buffers:
                workspace.reduce(buffer, "sum", "uint8", ALL_RANKS)
            return buffers

        total = expected(data, "sum", "uint8")
        assert local.run(every_size) == [[total[:size] for size in range(1601)]] * 3


@quickly
@given(counts, extras, st.sampled_from(PAIRS), st.data())
def test_reduce_scatter_matches_the_reference(count, extra, pair, data):
    op, dtype = pair
    lengths = [data.draw(sizes) // _native.ITEM_BYTES[dtype] for _ in range(count)]
    inputs = [
        [bytearray(random_items(dtype, items, [i, j])) for j, items in enumerate(lengths)]
        for i in range(count)
    ]
    results = [expected(column, op, dtype) for column in zip(*inputs, strict=True)]
    in_place = data.draw(st.booleans())
    outputs = [inputs[j][j] if in_place else bytearray(len(results[j])) for j in range(count)]
    with LocalRanks(count, extra) as local:
        local.run(lambda workspace, i: workspace.reduce_scatter(outputs[i], inputs[i], op, dtype))
    assert outputs == results


@quickly
@given(counts, extras, st.integers(0, 1 << 30), st.booleans())
def test_an_exchange_delivers_whatever_overlaps(count, extra, seed, in_place):
    rng, ranks = random.Random(seed), range(count)
    lengths = [[rng.choice([0, 1, 64, 700, rng.randrange(3000)]) for _ in ranks] for _ in ranks]
    sends, receives = [], []
    for i in ranks:
        memory = memoryview(bytearray(rng.randbytes(3000 * count)))
        starts = [rng.choice([0, rng.randrange(3000 * count - size)]) for size in lengths[i]]
        sends.append(
            [memory[a : a + size] or None for a, size in zip(starts, lengths[i], strict=True)]
        )
        target = memory if in_place else memoryview(bytearray(len(memory)))
        receives.append([target[3000 * j :][: lengths[j][i]] for j in ranks])
    wanted = [[bytes(sends[i][j] or b"") for i in ranks] for j in ranks]
    with LocalRanks(count, extra) as local:
        local.run(lambda workspace, i: workspace.exchange("test", sends[i], receives[i]))
    assert receives == wanted


def test_a_buffer_for_several_ranks_is_copied_in_once():
    size = 100_000
    gathered = [np.full((4, size), rank, np.uint8) for rank in range(4)]
    with LocalRanks(4, extra=4096) as local:
        local.run(
            lambda workspace, i: workspace.exchange("gather", [gathered[i][i]] * 4, gathered[i])
        )
    assert all((rows == np.arange(4)[:, None]).all() for rows in gathered)
    assert [workspace.bytes_moved for workspace in local.workspaces.values()] == [
        size + 3 * size
    ] * 4


@pytest.mark.parametrize(
    ("root", "slices"), [(ALL_RANKS, [12, 12, 12, 12]), (1, [7, 9, 7, 7])], ids=["all", "one root"]
)
def test_a_sliced_reduction_counts_what_each_rank_copies(root, slices):
    """A rank puts 3 slices in and takes 3 out. Its result then goes to those who want it."""
    with sliced_from(0), LocalRanks(4) as local:
        local.run(lambda workspace, _: workspace.reduce(bytearray(4 * 1024), "sum", "int8", root))
    assert [each.bytes_moved / 1024 for each in local.workspaces.values()] == slices


def copying_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            names.append((task / "comm").read_text())
    return names.count("shmt-copy\n")


@pytest.mark.parametrize(("count", "cpus"), [(1, 4), (2, 1.9), (2, 3), (5, 2)])
def test_large_messages_with_and_without_threads(count, cpus):
    wait_until(lambda: not copying_threads())  # those of earlier tests' workspaces
    inputs = [random_items("bfloat16", 700_001, rank) for rank in range(count)]
    with LocalRanks(count, cpus=cpus) as local:
        local.run(add)
        assert not copying_threads()
        check_reduce(local, inputs, "avg", "bfloat16", ALL_RANKS)
        check_reduce(local, inputs, "max", "bfloat16", count - 1)
        gathered = [[bytearray(len(data)) for data in inputs] for _ in inputs]
        local.run(
            lambda workspace, i: workspace.exchange("gather", [inputs[i]] * count, gathered[i])
        )
        assert gathered == [inputs] * count
        assert copying_threads() == count * (int(cpus) - 1)
    wait_until(lambda: not copying_threads())


def test_ranks_are_any_of_the_sides_in_any_order():
    with LocalRanks(3, extra=0, sides=[11, 0, 4]) as local:
        buffers = [np.array([value], np.float32) for value in (1e8, -1e8, 1)]
        local.run(lambda workspace, rank: workspace.reduce(buffers[rank], "sum", None, ALL_RANKS))
        assert [buffer[0] for buffer in buffers] == [1, 1, 1]


def test_the_segment_fits_a_default_container_and_shrinks():
    assert shm.spec(8).wanted < (64 << 20) // 4
    assert shm.spec(2).min_bytes <= 4096
    assert shm.spec(8).min_bytes <= 8192


def reduces(op="sum", dtype="int32", root=ALL_RANKS, size=40_000):
    return lambda workspace, data: workspace.reduce(data[:size], op, dtype, root)


def scatters(output=8, last=8):
    return lambda m, data: m.reduce_scatter(
        data[:output], [bytes(8), bytes(8), bytes(last)], "sum", "int32"
    )


def exchanges(label="swap", first=8, own=8):
    return lambda m, data: m.exchange(
        label, [bytes(8)] * 3, [data[:first], data[50:58], data[99:][:own]]
    )


@pytest.mark.parametrize(
    ("usual", "odd", "words"),
    [
        (
            reduces(),
            reduces(op="max"),
            r"rank 0 and rank 1 asked for all_reduce \(sum\).*rank 2 .*max",
        ),
        (reduces(), reduces(dtype="float32"), "10000 int32 items; rank 2 .* 10000 float32 items"),
        (reduces(), reduces(size=4), "10000 int32 items; rank 2 .* 1 int32 items"),
        (reduces(size=4), reduces(size=0), "1 int32 items; rank 2 .* 0 int32 items"),
        (reduces(root=0), reduces(root=1), "to rank 0; rank 2 .* to rank 1"),
        (reduces(), exchanges(), "all_reduce .*; rank 2 asked for swap"),
        (exchanges(), scatters(), "swap; rank 2 asked for reduce_scatter"),
        (scatters(), scatters(12, 12), r"\[2, 2, 2\] .*; rank 2 .*\[2, 2, 3\]"),
        (scatters(), scatters(output=4), "the output of rank 2 has 1 items, not 2"),
        (exchanges(), exchanges(label="x" * 63), "swap; rank 2 asked for x{63}"),
        (exchanges(), exchanges(first=9), "rank 0 sends 8 bytes to rank 2, which expects 9"),
        (exchanges(), exchanges(own=7), "rank 2 sends 8 bytes to rank 2, which expects 7"),
    ],
)
def test_a_disagreement_raises_on_all_and_changes_nothing(usual, odd, words):
    buffers = [bytearray(b"\1" * 40_000) for _ in range(3)]
    with LocalRanks(3, extra=0) as local:
        futures = local.start(lambda m, i: (odd if i == 2 else usual)(m, memoryview(buffers[i])))
        assert_all_raise(futures, MismatchError, words)
        assert buffers == [b"\1" * 40_000] * 3
        assert local.run(add) == [6, 6, 6]


@pytest.mark.parametrize(
    ("method", "arguments", "kind", "words"),
    [
        ("reduce", (bytes(4), "sum", None, 0), BufferError, "not writable"),
        ("reduce", (np.zeros(4)[::2], "sum", None, 0), ValueError, "contiguous"),
        ("reduce", (np.zeros(4, "c8"), "sum", None, 0), TypeError, "pass dtype="),
        ("reduce", (bytearray(3), "sum", "int16", 0), ValueError, "whole number"),
        ("reduce", (bytearray(4), "band", "float32", 0), TypeError, "'band'.*float32"),
        ("reduce", (bytearray(4), "sum", None, 1), ValueError, "root 1"),
        ("reduce", (bytearray(4), "sum"), TypeError, "4 arguments"),
        ("reduce_scatter", (bytearray(4), [], "sum", None), ValueError, "0 buffers"),
        ("reduce_scatter", (np.zeros(1), [bytes(8)], "sum", None), TypeError, "uint8.*float64"),
        ("exchange", ("x" * 64, [None], [None]), ValueError, "63 bytes"),
        ("exchange", ("x", [None], [None, None]), ValueError, "receives has 2"),
        ("exchange", ("x", [b"a"], [b"b"]), BufferError, "not writable"),
    ],
)
def test_bad_arguments_leave_the_workspace_usable(method, arguments, kind, words):
    with LocalRanks(1) as local:
        with pytest.raises(kind, match=words):
            getattr(local.workspaces[0], method)(*arguments)
        assert local.run(add) == [1]


@pytest.mark.parametrize(
    ("sides", "words"),
    [
        ([], "1 to"),
        ([1], "not one of the ranks"),
        ([0, 0], "repeated"),
        ([0, 9], "9"),
        (range(9), "too small"),
    ],
)
def test_bad_sides_are_refused(sides, words):
    with open(os.memfd_create("test"), "wb") as file:
        file.truncate(8192)
        mapping = _native.Mapping(file.fileno(), 8192, 0, 9)
    with pytest.raises(ValueError, match=words):
        Workspace(mapping, [(side, "") for side in sides], None, 1, True)


def test_a_death_reaches_those_who_wait_for_somebody_else():
    with LocalRanks(4, elsewhere=[2]) as local:
        local.execute(2, SUM)
        waiting = local.start(add, [0, 3])
        for rank in (0, 2, 3):
            local.await_first_step(rank)
        local.processes[2].kill()
        assert_all_raise(waiting, PeerDiedError, "^rank 2 died$")
        local.workspaces[0].close()  # neither of these is to blame
        local.workspaces[3].abandon()
        assert_all_raise(local.start(add, [1, 3]), PeerDiedError, "^rank 2 died$")


def test_a_death_in_mid_message():
    with LocalRanks(3, extra=0, elsewhere=[0]) as local:
        local.execute(0, "workspace.reduce(bytearray(1 << 26), 'sum', 'int8', -1)")
        buffers = [np.zeros(1 << 26, np.int8), np.ones(1 << 26, np.int8), np.ones(1 << 26, np.int8)]
        waiting = local.start(
            lambda workspace, i: workspace.reduce(buffers[i], "sum", None, ALL_RANKS)
        )
        while buffers[1][0] != 2:
            time.sleep(0.001)
        local.processes[0].kill()
        assert_all_raise(waiting, PeerDiedError, "^rank 0 died$")


def test_one_that_finished_and_left_at_once_is_no_error():
    with LocalRanks(2, elsewhere=[0, 1]) as local:
        local.execute(0, f"{SUM}; print('done', flush=True)")
        local.await_first_step(0)
        local.processes[0].send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, local.processes[0].pid, os.WSTOPPED)
        local.execute(1, f"{SUM}; os._exit(0)")
        assert local.processes[1].wait() == 0
        local.processes[0].send_signal(signal.SIGCONT)
        assert local.processes[0].stdout.readline() == "done\n"


@pytest.mark.parametrize(
    ("leave", "kind", "words"),
    [("close", PeerClosedError, "^rank 1 closed"), ("abandon", PeerDiedError, "^rank 1 gave up")],
)
def test_leaving_ends_ones_own_wait_and_the_others(leave, kind, words):
    with LocalRanks(3, timeout=None) as local:
        other, own = local.start(add, [0, 1])
        local.await_first_step(0)
        local.await_first_step(1)
        with pytest.raises(BusyError):
            add(local.workspaces[1])
        getattr(local.workspaces[1], leave)()
        assert_all_raise([other], kind, words)
        assert_all_raise([own], ClosedError, "closed|gave")
        assert_all_raise(local.start(add, [0, 2]), kind, words)
        assert_all_raise(local.start(add, [1]), ClosedError, "closed|gave")


def test_a_workspace_that_is_dropped_has_died():
    with LocalRanks(2) as local:
        del local.workspaces[1]
        gc.collect()
        assert_all_raise(local.start(add), PeerDiedError, "rank 1 died")


def test_a_timeout_names_the_absent_on_every_rank():
    with LocalRanks(4, timeout=0.5) as local:
        started = time.monotonic()
        assert_all_raise(local.start(add, [0, 2]), TimeoutError, "for rank 1 and rank 3 in")
        assert time.monotonic() - started >= 0.5
        assert_all_raise(local.start(add), TimeoutError, "for rank 1 ")


def test_an_idle_wait_sleeps():
    with LocalRanks(2, timeout=None) as local:
        local.workspaces[0].timeout = 1
        before = time.thread_time()
        with pytest.raises(TimeoutError):
            add(local.workspaces[0])
        assert time.thread_time() - before < 0.01


@pytest.mark.parametrize("closes", [False, True])
def test_a_signal_ends_a_wait_and_the_others_are_told(closes):
    def handle(*_):
        if not closes:
            raise KeyboardInterrupt
        local.workspaces[0].close()

    def interrupt():
        local.await_first_step(0)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, handle)
    try:
        with LocalRanks(3) as local:
            waiting = local.start(add, [1])
            local.pool.submit(interrupt)
            with pytest.raises(ClosedError if closes else KeyboardInterrupt):
                add(local.workspaces[0])
            assert_all_raise(waiting, PeerClosedError if closes else PeerDiedError, "^rank 0 ")
            with pytest.raises(ClosedError):
                add(local.workspaces[0])
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_signal_ends_a_ranks_long_copy_to_itself():
    def handle(*_):
        if target[0]:
            signal.setitimer(signal.ITIMER_PROF, 0)
            raise KeyboardInterrupt

    # Only the pages that the copy reaches take memory.
    source, target = (mmap.mmap(-1, 2 << 30, mmap.MAP_PRIVATE) for _ in range(2))
    source[0] = source[-1] = 1
    before = signal.signal(signal.SIGPROF, handle)
    try:
        with LocalRanks(1) as local:
            signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
            with pytest.raises(KeyboardInterrupt):
                local.workspaces[0].exchange("copy", [source], [target])
            assert (target[-1], local.workspaces[0].bytes_moved) == (0, 0)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def test_a_forked_child_is_refused_and_harms_nobody():
    script = (
        "if not os.fork():\n"
        f"    try: {SUM}\n"
        "    except Exception as error: print(repr(error), flush=True)\n"
        "    workspace.abandon(); workspace.close(); os._exit(0)\n"
        f"print(os.wait()[1], flush=True); {SUM}"
    )
    with LocalRanks(2, elsewhere=[1]) as local:
        local.execute(1, f"exec({script!r})")
        assert local.processes[1].stdout.readline().startswith("ClosedError('the group belongs to")
        assert local.processes[1].stdout.readline() == "0\n"
        assert local.run(add) == [1]


@pytest.mark.parametrize("word", ["liveness", "failure", "sequence", "call", "checksum"])
def test_a_scribble_is_a_protocol_error(word):
    with LocalRanks(3) as local, mmap.mmap(local.descriptor, local.size) as memory:
        waiting = local.start(add, [0])
        local.await_first_step(0)
        side, staging = _native.NONCE_BYTES, local.spec.header_bytes
        at = {
            "liveness": side,
            "failure": side + 128,
            "sequence": staging,
            "call": staging + 16,
            "checksum": staging + 24,
        }
        memory[at[word]] ^= 0x10
        assert_all_raise(local.start(add, [1, 2]), ProtocolError, "the part of rank 0")
        with contextlib.suppress(ProtocolError):  # it may have got what it needed
            assert waiting[0].result() == 6
        assert_all_raise(local.start(add), ProtocolError, "the part of rank 0")


def test_a_rank_learns_without_blocking_whether_all_have_reached_a_call():
    with LocalRanks(3) as ranks:
        first, second, third = ranks.workspaces.values()
        for calls in range(1, 4):  # the hint of an earlier call must not count
            assert (first.await_callers(0), second.await_callers(0.001)) == (False, False)
            (started,) = ranks.start(lambda it, _: it.reduce(bytearray(1), "sum", None, -1), [2])
            wait_until(lambda: first.await_callers(0) and second.await_callers(0))
            assert (third.await_callers(0), started.done()) == (False, False), calls  # it is busy
            ranks.run(lambda it, _: it.reduce(bytearray(1), "sum", None, -1), [0, 1])
            started.result()
        first.close()
        assert not first.await_callers(0)
