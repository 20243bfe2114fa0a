"""The parts of `share_over_memfd`, without installing its hooks in this process."""

import multiprocessing
import os
import pickle
import resource
import threading
from multiprocessing import heap
from unittest import mock

import pytest

from shmtransport import TransportError
from shmtransport._os import cgroup
from shmtransport._os.cgroup import Headroom
from shmtransport.pytorch import _memfd
from shmtransport.pytorch._memfd import memory, messages, primitives, tensors

MIB = 1 << 20


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture
def spare(monkeypatch, fake_time):
    """Return a function that sets the spare memory. It returns the mock that is read."""
    monkeypatch.setattr(memory, "_allowance", memory._Allowance())
    monkeypatch.setattr(os, "posix_fallocate", mock.Mock())

    def set_spare(count):
        limits = [Headroom(1 << 40, 1 << 40), Headroom(count + 64 * MIB, 1 << 30)]
        monkeypatch.setattr(cgroup, "headrooms", mock.Mock(return_value=limits))
        return cgroup.headrooms

    return set_spare


@pytest.mark.parametrize(("count", "step"), [(128 * MIB, 2 * MIB), (4 * MIB, MIB)])
def test_a_file_grows_by_a_64th_of_what_is_spare(spare, count, step):
    readings = spare(count)
    memory.create(4 * MIB).close()
    steps = [call.args[1:] for call in os.posix_fallocate.mock_calls]
    assert steps == [(start, step) for start in range(0, 4 * MIB, step)]
    assert readings.call_count == len(steps)


def test_one_reading_serves_small_files_for_a_tenth_of_a_second(spare, fake_time):
    readings, counts = spare(64 * MIB), []
    for size, pause in ((1, 0), (MIB - 1, 0), (1, 0), (1, 0.1), (1, 0.001)):
        fake_time.now += pause
        memory.create(size).close()
        counts.append(readings.call_count)
    assert counts == [1, 1, 2, 2, 3]
    readings.return_value = []
    memory.create(1 << 40).close()
    assert os.posix_fallocate.call_args.args[1:] == (0, 1 << 40)


@pytest.mark.parametrize(("then", "words"), [(2 * MIB, "3 MiB"), (-9 * MIB, "0 bytes")])
def test_a_file_that_stops_fitting_is_closed_and_says_what_could_be_spared(spare, then, words):
    spare(4 * MIB)
    os.posix_fallocate.side_effect = lambda *_: spare(then)
    before = descriptors()
    with pytest.raises(MemoryError, match=f"share 4 MiB over memfd: only {words} can"):
        memory.create(4 * MIB)
    assert descriptors() <= before


@pytest.mark.parametrize(
    ("limits", "soft"), [((1024, MIB), 65536), ((1024, 4096), 4096), ((MIB, MIB), MIB)]
)
def test_the_hooks_go_to_children_and_the_limit_on_files_only_rises(monkeypatch, limits, soft):
    for part in (tensors, primitives, messages):
        monkeypatch.setattr(part, "install", mock.Mock())
        monkeypatch.setattr(part, "obstacles", list, raising=False)
    monkeypatch.setattr(multiprocessing.current_process(), "_config", config := {})
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits)
    monkeypatch.setattr(resource, "setrlimit", raised := mock.Mock())
    before = descriptors()
    _memfd.share_over_memfd()
    assert (raised.call_args.args[1], descriptors() <= before) == ((soft, limits[1]), True)
    pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(config))))
    assert (tensors.install.call_count, primitives.install.call_count) == (3, 3)


def test_every_obstacle_is_named(monkeypatch):
    monkeypatch.setattr(primitives, "_StockSemLock", None)
    monkeypatch.setattr(primitives, "_libc", None)
    monkeypatch.setattr(_memfd._native, "create_memfd", mock.Mock(side_effect=OSError(1, "why")))
    with pytest.raises(TransportError, match=r"_rebuild; .* not glibc; memfd_create fails \(why"):
        _memfd.share_over_memfd()


def test_a_semaphore_and_an_arena_keep_their_descriptors_only_while_they_live():
    before = descriptors()
    lock, arena = primitives._SemLock(1, 1, 1, "", False), heap.Arena.__new__(heap.Arena)
    primitives._init_arena(arena, 4096)
    assert (lock.acquire(False), lock.acquire(False)) == (True, False)
    assert "memfd:" in os.readlink(f"/proc/self/fd/{arena.fd}")
    del lock, arena
    assert descriptors() <= before
    with pytest.raises(OSError, match="Invalid"):
        primitives._SemLock(1, -1, 1, "", True)


class Unshareable:
    def __init__(self, kind):
        self.kind = kind

    def __reduce__(self):
        raise self.kind("no room")


@pytest.mark.parametrize("kind", [MemoryError, OSError, RuntimeError])
def test_only_a_queues_feeder_passes_its_error_to_the_receiver(monkeypatch, kind):
    message = (0, Unshareable(kind))
    with pytest.raises(kind, match="no room"):
        messages._dumps(pickle.Pickler, message)
    monkeypatch.setattr(threading.current_thread(), "name", "QueueFeederThread")
    sent = messages._dumps(pickle.Pickler, message)
    with pytest.raises(kind, match="no room"):
        pickle.loads(sent)
