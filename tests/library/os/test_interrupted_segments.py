"""Wherever Ctrl-C lands, a segment leaves no descriptor, mapping, claim or name behind."""

import contextlib
import errno
import functools
import gc
import itertools
import os
import socket
import sys
from pathlib import Path

import pytest

from shmtransport._net import control
from shmtransport._options import Deadline
from shmtransport._os import cgroup, segments
from support import connected

SIZE = 16 << 10


def interrupt_at(place, call):
    """Raise at one of the places where Python handles signals. Return whether it was reached."""
    places = itertools.count()

    def raise_there(_frame, event, _argument):
        if event in ("call", "c_return") and next(places) == place:
            raise KeyboardInterrupt

    try:
        sys.setprofile(raise_there)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert next(places) <= place + 1, "the interrupt was lost"
    return False


def held():
    links = []
    for each in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.append(str(each.readlink()))
    files = [each for each in links if each.startswith(("/memfd:", "/dev/shm/"))]
    names = os.listdir(segments.SHM_DIRECTORY)
    return sorted(files), names, len(segments._unmapped), segments._native.mapped_bytes()


def check_every_place(call):
    call()
    gc.collect()
    before = held()
    for place in itertools.count():
        if not interrupt_at(place, call):
            break
        if held() != before:
            gc.collect()
        assert held() == before, place
    assert place > 20


@pytest.fixture(autouse=True)
def directory(monkeypatch):
    """A private part of /dev/shm, and no cgroup files, whose reading would add many places."""
    os.mkdir(path := f"/dev/shm/test-{os.urandom(8).hex()}")
    monkeypatch.setattr(segments, "SHM_DIRECTORY", path)
    monkeypatch.setattr(cgroup, "headrooms", list)
    monkeypatch.setattr(segments, "_shm_limits", lambda _: [])
    yield path
    for each in Path(path).iterdir():
        each.unlink()
    os.rmdir(path)


@pytest.mark.parametrize("has_tmpfile", [True, False])
def test_a_named_segment(monkeypatch, has_tmpfile):
    def share():
        with segments.create_posix(SIZE) as segment:
            if not segment.name:
                segments.publish(segment)
            segments.reclaim_orphans()
            with segments.open_named(segment.name):
                pass

    if not has_tmpfile:  # a stand-in for `os.open` would add places that the real one lacks
        monkeypatch.setattr(os, "O_TMPFILE", 0)
        monkeypatch.setattr(errno, "EOPNOTSUPP", errno.EISDIR)
    check_every_place(share)


def test_a_segment_that_is_passed():
    def share():
        near, far = socket.socketpair()
        ends.extend((near, far))
        with segments.create_memfd(SIZE) as segment:
            sending = control.ControlConnection(near).send_descriptor(segment.descriptor, "done")
            steps.append(sending)
            control.run(sending, Deadline(None))
        passed = []
        steps.append(control.ControlConnection(far, passed).receive())
        control.run(steps[-1], Deadline(None))
        assert len(passed) == 1

    with contextlib.ExitStack() as stack:
        ends, steps = [], []
        stack.callback(lambda: [each.close() for each in ends + steps])
        check_every_place(share)


@pytest.mark.parametrize("transport", ["shm-memfd", "shm-posix"])
def test_a_segment_of_a_pool(transport):
    def add_and_drop(pipe):
        pool = type(pipe._pool)(transport)
        pool._create(ignoring, 0, SIZE)

    ignoring = type("Peer", (), {"_pass_slot": lambda *_: None})()
    with connected(transport) as (near, _):
        check_every_place(functools.partial(add_and_drop, near))
