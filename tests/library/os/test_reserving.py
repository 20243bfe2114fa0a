"""How far a segment grows under each limit and each failure, and what it leaves behind."""

import errno
import fcntl
import mmap
import os
import stat
import weakref
from pathlib import Path
from unittest import mock

import pytest

from shmtransport._os import cgroup, segments
from shmtransport._os.cgroup import Headroom
from shmtransport._selection import UnavailableError

KIB, MIB, PAGE = 1 << 10, 1 << 20, mmap.PAGESIZE
SMALLEST = max(8 * KIB, PAGE)


@pytest.fixture
def limits(monkeypatch):
    """The cgroup's limits, in a process that has no other segment."""
    monkeypatch.setattr(cgroup, "headrooms", lambda: iter(found))
    monkeypatch.setattr(segments._native, "mapped_bytes", lambda: 0)
    monkeypatch.setattr(segments, "_unmapped", {})
    found = []
    return found


@pytest.fixture
def reserved(monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", calls := mock.Mock())
    return calls


def sizes(reserved):
    return [call.args[1:] for call in reserved.mock_calls]


@pytest.mark.parametrize(("limit", "kept_back"), [(16, 8), (100, 25), (1000, 64)])
def test_a_part_takes_a_quarter_of_what_is_left_after_a_reserve(limits, limit, kept_back):
    limits += [Headroom(1 << 40, 1 << 40), Headroom(kept_back * MIB + 300, limit * MIB)]
    assert limits[1].share(100) == 100
    assert [cgroup.may_buffer(100), cgroup.may_buffer(100, 1)] == [True, False]


@pytest.mark.parametrize(("wanted", "size"), [(1, PAGE), (MIB, MIB), (MIB + 1, MIB + PAGE)])
def test_with_no_limit_whole_pages_are_reserved_at_once(limits, reserved, wanted, size):
    with segments.create_memfd(wanted) as segment:
        assert (segment.size, segment.shrunk_because, sizes(reserved)) == (size, "", [(0, size)])
        assert os.pread(segment.descriptor, 99, 0) == segment.nonce.encode()
        assert (len(segment.nonce), segments._unmapped) == (32, {weakref.ref(segment): size})
    assert (segment.descriptor, segments._unmapped) == (-1, {})


def test_under_a_limit_a_segment_grows_in_sixteenths_and_counts_the_others(limits, reserved):
    limits.append(Headroom(1 << 40, 32 * MIB))
    with segments.create_memfd(3 * MIB) as first, segments.create_memfd(3 * MIB) as second:
        assert sizes(reserved)[:12] == [(0, step * MIB // 4) for step in range(1, 13)]
        assert (first.size, first.shrunk_because, second.size) == (3 * MIB, "", MIB)
        assert "rings 3 MiB of its memory limit of 32 MiB" in second.shrunk_because
        second.map(second.size, 0, 0).close()
        assert segments._unmapped == {weakref.ref(first): first.size}


@pytest.mark.parametrize(("free", "left"), [(-5, "0 bytes"), (8 * MIB + 4 * SMALLEST - 4, "8")])
def test_less_than_the_smallest_segment_is_no_room(limits, reserved, free, left):
    limits.append(Headroom(free, 32 * MIB))
    with (
        pytest.raises(UnavailableError, match=f"no room .* has {left}"),
        segments.create_memfd(MIB),
    ):
        pass
    limits[0] = Headroom(8 * MIB + 4 * SMALLEST, 32 * MIB)
    reserved.side_effect = lambda *_: limits.append(Headroom(MIB, 32 * MIB))
    with segments.create_memfd(MIB) as segment:
        assert segment.size == SMALLEST
        assert f"has {1 + SMALLEST / MIB:.2g} MiB left" in segment.shrunk_because


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.ENOMEM, errno.EFBIG, errno.EPERM])
def test_a_shortage_halves_the_segment_down_to_the_smallest(limits, reserved, code):
    reserved.side_effect = OSError(code, "why")
    with pytest.raises(UnavailableError, match=r"\(why\); (raise|allow)"):
        segments.create_memfd(6 * SMALLEST).__enter__()
    halves = [6 * SMALLEST, 3 * SMALLEST, 3 * SMALLEST // 2 // PAGE * PAGE, SMALLEST]
    assert (
        sizes(reserved)
        == [(0, size) for size in dict.fromkeys(halves)][: 1 if code == errno.EPERM else 4]
    )


def test_a_step_that_fails_keeps_and_counts_what_was_reserved(limits, reserved):
    limits.append(Headroom(1 << 40, 32 * MIB))
    reserved.side_effect = [None, OSError(errno.ENOMEM, "why")]
    with segments.create_memfd(3 * MIB) as segment:
        assert (segment.size, *segments._unmapped.values()) == (MIB // 4, MIB // 4)
        assert segment.shrunk_because.startswith("why; raise")


@pytest.fixture
def directory(tmp_path, monkeypatch, limits):
    monkeypatch.setattr(segments, "SHM_DIRECTORY", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(("blocks", "size"), [(0, 4 * MIB), (8, MIB)])
def test_a_file_takes_a_quarter_of_a_dev_shm_that_has_a_size(
    directory, monkeypatch, reserved, blocks, size
):
    monkeypatch.setattr(
        os, "fstatvfs", lambda _: mock.Mock(f_bavail=4, f_blocks=blocks, f_frsize=MIB)
    )
    with segments.create_posix(4 * MIB) as segment:
        assert segment.size == size
        assert ("has 4 MiB free of 8 MiB" in segment.shrunk_because) == bool(blocks)


@pytest.mark.parametrize("has_tmpfile", [True, False])
def test_a_named_file_is_private_and_locked_and_goes_with_its_creator(
    directory, monkeypatch, has_tmpfile
):
    def open_without_tmpfile(path, flags, *mode, real=os.open):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "")
        return real(path, flags, *mode)

    if not has_tmpfile:
        monkeypatch.setattr(os, "open", open_without_tmpfile)
    else:
        monkeypatch.setattr(segments, "SHM_DIRECTORY", "/dev/shm")
    with segments.create_posix(PAGE) as segment:
        if has_tmpfile:
            with (
                mock.patch.object(os, "link", side_effect=PermissionError),
                pytest.raises(UnavailableError),
            ):
                segments.publish(segment)
            assert not segment.name
            segments.publish(segment)
        path = Path(segments.SHM_DIRECTORY, segment.name)
        with path.open() as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not (child := os.fork()):
            segment.__exit__()
            os._exit(0)
        os.waitpid(child, 0)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert not path.exists()


def test_links_are_not_followed_and_other_users_files_are_not_reclaimed(directory, monkeypatch):
    (orphan := directory / f"shmtransport-{'0' * 32}").touch()
    (link := directory / f"shmtransport-{'1' * 32}").symlink_to(directory / "target")
    (directory / "target").touch()
    with pytest.raises(UnavailableError):
        segments.open_named(link.name)
    with mock.patch.object(os, "geteuid"):
        segments.reclaim_orphans()
    assert orphan.exists()
    os.mkfifo(directory / f"shmtransport-{'2' * 32}")  # whose opening must not block
    segments.reclaim_orphans()
    assert sorted(directory.iterdir()) == [link, directory / "target"]


def test_every_page_of_an_offered_segment_has_to_be_reserved(limits):
    with segments.create_memfd(PAGE) as segment:
        status = mock.Mock(st_mode=stat.S_IFREG, st_size=PAGE * 512, st_blocks=PAGE - 1)
        with (
            mock.patch.object(os, "fstat", return_value=status),
            pytest.raises(UnavailableError, match="not reserved"),
        ):
            segments.confirm(segment, PAGE * 512, segment.nonce, sealed=True)


@pytest.fixture
def container(tmp_path):
    """Return a /proc/self whose first process began 900 s after the boot, and a /dev/shm."""
    ticks = 900 * os.sysconf("SC_CLK_TCK")
    for name in ("proc/1", "proc/self", "shm/inner", "shm/mount"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "proc/1/stat").write_text(f"1 (a) b) {'0 ' * 19}{ticks} 0")
    return tmp_path / "proc/self", tmp_path / "shm"


@pytest.mark.parametrize(
    ("size", "used", "counted", "old_files", "charged"),
    [
        (1024, 8, {}, 0, 8),
        (1025, 8, {}, 0, 0),
        (1024, 8, {"shmem": 3 << 10}, 0, 5),
        (1024, 8, {"total_shmem": 9 << 10, "shmem": 0}, 0, 0),
        (1024, 8, {"shmem": 9 << 10}, 3, 6),
        (1024, 8, {"shmem": 9 << 10}, 5, 8),
    ],
)
def test_what_an_earlier_container_left_is_charged(
    container, monkeypatch, size, used, counted, old_files, charged
):
    proc, shm = container
    ages = {"mount/other": 101, "new": 99} | {f"inner/{n}": 101 for n in range(old_files)}
    for name in ages:
        (shm / name).touch()
    now, system = 5000, mock.Mock(wraps=os)
    system.statvfs = lambda _: mock.Mock(f_blocks=size, f_bfree=size - used, f_frsize=KIB)
    system.path.ismount = lambda path: path.endswith("mount")
    system.lstat = lambda path: mock.Mock(
        st_ctime=now - ages[os.path.relpath(path, shm)], st_blocks=4
    )
    monkeypatch.setattr(cgroup, "os", system)
    monkeypatch.setattr(cgroup, "time", mock.Mock(time=lambda: now, clock_gettime=lambda _: 1000))
    assert cgroup._charged_elsewhere(proc, shm, MIB, counted) == charged * KIB
    assert len(cgroup._older_files(proc, shm)) == old_files


def test_what_cannot_be_read_is_not_charged(tmp_path):
    assert cgroup._charged_elsewhere(tmp_path, tmp_path / "absent", 1, {}) == 0
    assert cgroup._older_files(tmp_path / "self", tmp_path) == []
    assert cgroup._old_size(str(tmp_path / "gone"), 0) == 0


def test_only_a_file_system_without_tmpfiles_gets_a_named_file(directory, monkeypatch):
    monkeypatch.setattr(os, "open", opening := mock.Mock(side_effect=OSError(errno.EROFS, "why")))
    with pytest.raises(UnavailableError, match="mount /dev/shm read-write"):
        segments.create_posix(PAGE).__enter__()
    opening.assert_called_once()


def test_mapped_rings_count_against_the_share_of_the_process(limits, monkeypatch, reserved):
    limits.append(Headroom(1 << 40, 32 * MIB))
    monkeypatch.setattr(segments._native, "mapped_bytes", lambda: 3 * MIB)
    with segments.create_memfd(3 * MIB) as segment:
        assert segment.size == MIB
    assert [cgroup.may_buffer(0), len(reserved.mock_calls)] == [True, 16]


def test_a_controller_is_read_from_its_own_mount_and_version_1_wins(tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text("0::/two\n3:memory:/other\n2:cpu,cpuacct:/one:1\n")
    mounts = [("/a", "proc proc rw"), ("/b", "cgroup2 x rw"), ("/c", "cgroup x rw,memory")]
    mounts.append((tmp_path, "cgroup x rw,cpu,cpuacct"))
    (tmp_path / "mountinfo").write_text("".join(f"1 1 0:1 / {at} rw - {it}\n" for at, it in mounts))
    levels = [(tmp_path / "one:1", "cgroup"), (tmp_path, "cgroup")]
    assert list(cgroup._cgroups(tmp_path, "cpu")) == levels
    monkeypatch.setattr(os, "sched_getaffinity", {0: {1, 2, 3}}.get)  # 0 is this process
    assert cgroup.usable_cpus(tmp_path) == 3
    assert cgroup._in_use(tmp_path, "cgroup", {}) == 0


def test_a_parents_limit_that_is_visible_counts_once(tmp_path):
    (tmp_path / "cgroup").write_text("4:memory:/child")
    (tmp_path / "mountinfo").write_text(f"1 1 0:1 / {tmp_path} rw - cgroup x rw,memory")
    (tmp_path / "child").mkdir()
    (tmp_path / "memory.limit_in_bytes").write_text("1000")
    for level in (tmp_path, tmp_path / "child"):
        (level / "memory.stat").write_text("hierarchical_memory_limit 1000")
    assert list(cgroup.headrooms(tmp_path, tmp_path / "absent")) == [(1000, 1000)]


def test_one_file_shows_that_no_level_of_version_1_has_a_limit(tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text("4:memory:/child")
    (tmp_path / "mountinfo").write_text(f"1 1 0:1 / {tmp_path} rw - cgroup x rw,memory")
    (tmp_path / "child").mkdir()
    (tmp_path / "child/memory.stat").write_text("hierarchical_memory_limit 9223372036854771712")
    monkeypatch.setattr(cgroup, "_read", read := mock.Mock(wraps=cgroup._read))
    assert [*cgroup.headrooms(tmp_path), *cgroup.headrooms(tmp_path)] == []
    names = [call.args[1] for call in read.mock_calls]
    assert names == ["cgroup", "mountinfo", "memory.stat", "cgroup", "memory.stat"]
