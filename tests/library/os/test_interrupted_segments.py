"""Wherever Ctrl-C lands, a segment leaves no descriptor, mapping, claim or name behind."""

import collections
import contextlib
import errno
import gc
import itertools
import os
import socket
import sys
import types
from pathlib import Path

import pytest

from shmtransport._net import control
from shmtransport._options import Deadline
from shmtransport._os import cgroup, segments
from shmtransport._pipe.pool import Pool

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
    return collections.Counter(
        files=sum(each.startswith(("/memfd:", segments.SHM_DIRECTORY)) for each in links),
        names=len(os.listdir(segments.SHM_DIRECTORY)),
        claims=len(segments._unmapped),
        mapped=segments._native.mapped_bytes(),
    )


def check_every_place(call):
    call()
    before = held()
    for place in itertools.count():
        if not interrupt_at(place, call):
            break
        gc.collect(0)
        assert held() <= before, place
    assert place > 20


@pytest.fixture(autouse=True)
def _few_places(monkeypatch, tmp_path):
    """Reading the limits would add many places, and a collection would add others' finalizers."""
    monkeypatch.setattr(segments, "SHM_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(cgroup, "headrooms", list)
    monkeypatch.setattr(cgroup, "may_hide_a_limit", bool)
    monkeypatch.setattr(segments, "_shm_limits", lambda _: [])
    gc.collect()
    gc.disable()
    yield
    gc.enable()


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
    pipe = types.SimpleNamespace(_pass_slot=lambda *_: None)
    check_every_place(lambda: Pool(transport)._create(pipe, 0, SIZE))
