"""Each fix is for its platform and its program, and agrees with the sizes that are known."""

import itertools
import json
import re
import tomllib

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from shmharness.diagnose.doctor.facts import Facts, ShmFile
from shmharness.diagnose.findings import CAUSES
from shmharness.diagnose.fixes import Situation, fix_for
from shmharness.diagnose.platforms import PLATFORMS, setting
from shmharness.diagnose.programs import PROGRAMS, program_in
from shmharness.util.sizes import parse_size

MIB, GIB = 1 << 20, 1 << 30


def pasted(text):
    return "\n".join(line[18:] for line in text.splitlines() if line.startswith(" "))


def flags(fix):
    return {name: parse_size(size) for name, size in re.findall(r"--(\S+)=(\d\w*)", pasted(fix))}


@pytest.mark.parametrize("cause", CAUSES)
def test_every_fix_is_short_whole_and_for_one_platform(cause):
    for platform, program in itertools.product([None, *PLATFORMS], [None, *PROGRAMS]):
        fix = fix_for(cause, Situation(platform, program, 64 * MIB, memory_limit=128 * MIB))
        settings = [line for line in fix.splitlines() if line.startswith(" ")]
        assert len({line[:18].strip() for line in settings} - {""}) <= 1
        assert all(len(line) + len("  fix:      ") <= 80 for line in settings)
        assert 0 < len(fix.split()) < 110
        assert "ipc=host" not in fix
        assert "$" not in fix.replace("$(ulimit", "")


@pytest.mark.parametrize(
    ("platform", "parse", "expected"),
    [
        ("compose", yaml.safe_load, {"shm_size": "3g"}),
        (
            "kubernetes",
            yaml.safe_load,
            {
                "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "3Gi"}}],
                "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
            },
        ),
        (
            "swarm",
            yaml.safe_load,
            {"volumes": [{"type": "tmpfs", "target": "/dev/shm", "tmpfs": {"size": 3 * GIB}}]},
        ),
        ("sagemaker-local", yaml.safe_load, {"local": {"container_config": {"shm_size": "3g"}}}),
        ("gitlab", tomllib.loads, {"shm_size": 3 * GIB}),
        (
            "gitlab-kubernetes",
            lambda text: tomllib.loads(text)["runners"]["kubernetes"]["volumes"]["empty_dir"],
            [{"name": "shm", "mount_path": "/dev/shm", "medium": "Memory", "size_limit": "3Gi"}],
        ),
        (
            "ecs",
            lambda text: json.loads(f"{{{text}}}"),
            {"linuxParameters": {"sharedMemorySize": 3072}},
        ),
    ],
)
def test_a_size_is_written_in_the_platforms_own_format_and_unit(platform, parse, expected):
    assert parse(pasted(setting(platform, "size", 3 * GIB))) == expected


@pytest.mark.parametrize("cause", ["shm-too-small", "shm-unavailable"])
@pytest.mark.parametrize("platform", ["fargate", "sagemaker", "lambda", "slurm", "managed"])
def test_where_no_size_can_be_set_the_programs_way_out_comes_first(platform, cause):
    fix = fix_for(cause, Situation(platform, "DataLoader"))
    assert fix.startswith("Install shmtransport, and call shmtransport.pytorch.share_over_memfd()")
    assert pasted(fix) == ""


@pytest.mark.parametrize("program", ["joblib", "pandarallel"])
def test_moving_files_to_a_disk_is_not_offered_where_semaphores_fail(program):
    assert "threads" in fix_for("shm-unavailable", Situation("lambda", program))


@pytest.mark.parametrize("program", ["DataLoader", "multiprocessing"])
def test_memfd_is_offered_with_the_torch_that_it_needs(program):
    fix = " ".join(fix_for("shm-unavailable", Situation("lambda", program)).split())
    assert ("share_over_memfd" in fix, "torch 2.12 or later" in fix) == (True, True)


def test_memfd_is_not_offered_against_a_memory_limit():
    assert "memfd" not in fix_for("shm-memory-limit", Situation("docker", "DataLoader"))


@given(size=st.integers(1, 32 * GIB), limit=st.none() | st.integers(8 * MIB, 256 * GIB))
def test_a_larger_size_at_least_doubles_and_fits_its_memory_limit(size, limit):
    new = flags(fix_for("shm-too-small", Situation("docker", shm_size=size, memory_limit=limit)))
    assert new["shm-size"] >= 2 * size
    if "memory" in new:
        assert new["memory"] >= limit + new["shm-size"]
    elif limit:
        assert new["shm-size"] <= limit / 2


def test_a_guess_is_half_of_a_small_limit():
    situation = Situation("kubernetes", shm_size=32 * MIB, memory_limit=256 * MIB)
    fix = fix_for("shm-too-small", situation)
    assert "sizeLimit: 128Mi" in fix
    assert "resources" not in fix


@pytest.mark.parametrize("size", [256 * MIB, 500 * GIB], ids=["the limit", "the node's memory"])
def test_an_empty_dir_with_no_size_gets_one_below_the_new_limit(size):
    situation = Situation("kubernetes", shm_size=size, shm_used=0, memory_limit=256 * MIB)
    new = yaml.safe_load(pasted(fix_for("shm-memory-limit", situation)))
    assert new["resources"]["limits"]["memory"] == "512Mi"
    assert new["volumes"][0]["emptyDir"]["sizeLimit"] == "256Mi"


@pytest.mark.parametrize(("used", "limit"), [(0, 512 * MIB), (250 * MIB, 2 * GIB)])
def test_the_limit_after_a_kill_has_room_for_dev_shm_if_that_was_in_use(used, limit):
    situation = Situation("docker", shm_size=GIB, shm_used=used, memory_limit=256 * MIB)
    assert flags(fix_for("oom-kill", situation)) == {"memory": limit}


@pytest.mark.parametrize(
    ("owner", "advice"),
    [
        ("--ipc host", "mount -o remount,size=8g /dev/shm"),
        ("--ipc container:db", "It comes from --ipc container:db, so set 8g as the size there."),
    ],
)
def test_a_size_is_set_on_whatever_owns_dev_shm(owner, advice):
    fix = fix_for("shm-too-small", Situation(shm_size=4 * GIB, shm_owner=owner))
    assert advice in fix
    assert not re.search("shm.size", fix)


def test_a_restart_is_not_said_to_empty_a_pods_volume():
    assert "restarting its container does not" in fix_for("shm-leaked", Situation("kubernetes"))


@pytest.mark.parametrize(
    ("sign", "cause", "is_cure"),
    [
        ("Insufficient space in /dev/shm: 480 MiB required", "shm-too-small", True),
        ("multiprocessing/shared_memory.py\nshm_broadcast.py", "shm-too-small", True),
        ("'ShmRingBuffer' object has no attribute", "shm-removed", True),
        ("'ShmRingBuffer' object has no attribute", "shm-not-shared", False),
        ("shm_broadcast.py", "shm-unavailable", False),
        ("shm_broadcast.py", "worker-hang-or-crash", False),
        ("shm_broadcast.py\nNCCL WARN", "shm-too-small", False),
        ("vllm_offload_1.mmap", "shm-too-small", False),
    ],
)
def test_the_vllm_plugin_is_advised_only_where_it_cures(sign, cause, is_cure):
    fix = fix_for(cause, Situation(program=program_in(sign)))
    assert ("SHMTRANSPORT_VLLM_QUEUE=1" in fix) == is_cure


@pytest.mark.parametrize(
    ("holder", "program"), [("VLLM::Worker_TP", "vLLM"), ("python", "SharedMemory")]
)
def test_doctor_knows_vllms_queue_by_the_process_that_holds_it(holder, program):
    files = [ShmFile("psm_0a1b2c3d", MIB, holders=[f"{holder} (pid 7)"])]
    assert Facts(files=files).situation().program == program
