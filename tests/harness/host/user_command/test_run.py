"""`shmharness run` on real commands."""

import json
import os
import signal
import subprocess

import pytest

from shmharness.util import log_file
from support import SHMHARNESS, in_namespaces, shmharness, wait_until

KILL = ["--fault", "kill-worker", "--fault-after", "forked"]


def summary(cell):
    findings = cell["runs"][0]["outcome"]["findings"]
    first = [f"{each['cause']} {each['confidence']}" for each in findings[:1]]
    return " ".join([cell["verdict"], cell["outcome"], *first])


def log_of(tmp_path, cell):
    return (tmp_path / "out" / cell["runs"][0]["folder"] / "main.log").read_text()


def test_each_condition_gets_its_class_peak_and_cause(run, anywhere):
    options, program = anywhere
    cells = run(*options, "--shm-size", "8m, 32M", "--ipc", "private,none", program, "touch", 16)
    assert [(cell["id"], cell["observed"]["shm_size"]) for cell in cells] == [
        ("run-8m-private", 8 << 20),
        ("run-8m-none", None),
        ("run-32M-private", 32 << 20),
        ("run-32M-none", None),
    ]
    # The first dies within a few samples, so its peak is a matter of timing.
    assert [cell["peak_bytes"] for cell in cells[1:]] == [None, 16 << 20, None]
    assert cells[0]["runs"][0]["outcome"]["findings"][0]["cause"] == "shm-too-small"
    assert summary(cells[0]).startswith("fail SIGBUS")
    assert list(map(summary, cells[1:3])) == ["fail error shm-unavailable certain", "pass ok"]


@pytest.mark.parametrize(
    ("options", "job", "expected"),
    [
        ([], ["leak", 1], "fail leak shm-leaked certain"),
        ([], ["fail"], "fail error"),
        (["--timeout", 0.5], ["wait"], "fail hang worker-hang-or-crash possible"),
        (
            ["--fault", "shm-fill@0.1", "--fault-after", "growing"],
            ["grow", 60],
            "fail error shm-too-small likely",
        ),
        (["--fault", "shm-fill@60"], ["touch", 1], "unknown ok"),
        ([*KILL, "--expect-error", "^a worker d"], ["notice"], "pass error"),
        (["--fault", "kill-worker@0"], ["grow", 40], "unknown ok"),
        ([*KILL, "--timeout", 8], ["ignore"], "fail hang worker-hang-or-crash likely"),
    ],
)
def test_each_exit_and_fault_gets_its_outcome(run, anywhere, options, job, expected):
    (cell,) = run(*anywhere[0], *options, "--", anywhere[1], *job)
    assert summary(cell) == expected


@pytest.mark.parametrize(
    ("expected", "last_command", "words"),
    [
        ([], "echo DATA CORRUPTION; exit 1", "pass --expect-error"),
        (["--expect-error", "died"], "echo DATA CORRUPTION; exit 1", "DATA CORRUPTION"),
        (["--expect-error", "forked"], "exit 1", "matches 'forked'"),  # it came before the kill
        (["--expect-error", "died"], "echo died", "exited with 0"),
    ],
)
def test_after_a_kill_only_the_expected_error_passes(run, expected, last_command, words):
    script = f"sleep 50 & echo forked; wait $!; {last_command}"
    (cell,) = run("--engine", "namespaces", *KILL, *expected, "sh", "-c", script)
    assert cell["verdict"] == "fail"
    assert words in cell["runs"][0]["outcome"]["problems"][0]["detail"]


def test_image_runs_its_entrypoint_and_cmd_as_in_docker(run, engine, bare, tmp_path, request):
    source = engine.containers.create(bare)
    image = source.commit(changes=['ENTRYPOINT ["/bare", "echo"]', 'CMD ["its own"]'])
    source.remove()
    request.addfinalizer(image.remove)
    for arguments, words in [
        ([], "[its own]"),
        (["--", "given"], "[given]"),
        (["--docker", "entrypoint=/bare", "--", "echo", "replaced"], "[replaced]"),
        (["--docker", "entrypoint=", "--", "/bare", "echo", "cleared"], "[cleared]"),
    ]:
        (cell,) = run("--image", image.id, *arguments)
        assert log_of(tmp_path, cell) == f"{words}/ (null) -1"
        line = cell["runs"][0]["commands"][0]
        by_hand = subprocess.check_output(["sh", "-c", line], env=engine.environment, text=True)
        assert by_hand == log_of(tmp_path, cell)


def test_conditions_are_checked_for_a_command_whose_image_has_no_python(run, bare, tmp_path):
    (tmp_path / "m.toml").write_text("""
        format = 1

        [[group]]
        name = "hold"
        memory = "8m"
        cpus = 0.25
        user = "5:5"
        read_only = true
        drop_capabilities = true
        memfd = "denied"
        shm = "read-only"
        docker.pids_limit = 9

        [[group]]
        name = "undone"
        drop_capabilities = true
        docker.cap_add = ["CHOWN"]
    """)
    hold, undone = run("--matrix", "m.toml", "--image", bare, "/bare", "echo")
    assert (hold["verdict"], undone["verdict"]) == ("pass", "not-run")
    assert "having capabilities should be False" in str(undone["runs"][0]["outcome"]["problems"])


def test_options_that_suit_only_the_commands_image_do_not_stop_the_check(run, bare):
    flags = ["--docker=init", "--docker=memory-swap=16m", "--docker=tmpfs=/usr"]
    (cell,) = run("--image", bare, "--memory", "16m", *flags, "/bare", "echo")
    assert summary(cell) == "pass ok"


@pytest.mark.parametrize("target", ["/dev/shm", "/dev/shm/inner/"])
def test_images_volume_on_dev_shm_does_not_pass(run, bare, engine, target):
    container = engine.containers.create(bare)
    image = container.commit(changes=[f"VOLUME {target}"])
    container.remove()
    try:
        (cell,) = run("--image", image.id, "--shm-size", "1m", "/bare", "leak", 4)
    finally:
        image.remove()
    assert cell["verdict"] == "not-run"
    assert "a mount on /dev/shm" in cell["runs"][0]["outcome"]["problems"][0]["detail"]


def test_dev_shm_that_cannot_be_watched_is_not_called_clean(run, bare):
    (cell,) = run("--image", bare, "--docker", "tmpfs=/dev/shm", "/bare", "leak", 1)
    assert (cell["verdict"], cell["outcome"], cell["peak_bytes"]) == ("unknown", None, None)


@pytest.mark.parametrize(
    ("neighbour", "verdict", "outcome"),
    [("true", "pass", "ok"), ("head -c 9999 /dev/zero > /dev/shm/theirs", "unknown", None)],
)
def test_with_the_hosts_ipc_another_programs_file_is_not_blamed(
    tmp_path, neighbour, verdict, outcome
):
    os.mkfifo(tmp_path / "turn")
    host = f"mount -t tmpfs tmpfs /dev/shm && {{ (exec > turn; {neighbour}) & }}"
    arguments = ["run", "--engine", "namespaces", "--ipc", "host", "--json", "cat", "turn"]
    command = [*in_namespaces(host), *SHMHARNESS, *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    (cell,) = json.loads(done.stdout)["cells"]
    assert (cell["verdict"], cell["outcome"], cell["peak_bytes"]) == (verdict, outcome, None)
    assert cell["runs"][0]["outcome"]["findings"] == []


@pytest.mark.parametrize(("command", "status"), [("run", 0), ("run", 1), ("size", 1)])
def test_fallback_is_reported_however_the_command_ends(tmp_path, command, status):
    line = "shmtransport: 1 of 2 ranks share no memory with rank 0, which is slower."
    script = f"cat message; echo done; exit {status if command == 'run' else 0}"
    (tmp_path / "message").write_text(f"{line}\n")
    done = shmharness(command, "--engine", "namespaces", "sh", "-c", script, cwd=tmp_path)
    assert done.returncode == status
    assert f"fell back from shared memory: {line}" in done.stdout
    out = tmp_path / "shmharness-results"
    assert all(line in (out / name).read_text() for name in ("summary.md", "report.html"))
    cell = json.loads((out / "results.json").read_text())["cells"][-1]
    assert "fallback" in [each["cause"] for each in cell["runs"][0]["outcome"]["findings"]]


def test_oom_kill_is_traced_to_shared_memory(run, bare):
    (cell,) = run("--image", bare, "--shm-size", "1g", "--memory", "64m", "/bare", "touch", 200)
    assert summary(cell) == "fail OOM-killed shm-memory-limit certain"


def test_oom_kill_of_a_worker_is_named_though_the_command_hangs(run):
    script = "python -c 'bytearray(200 << 20)'; sleep 100"
    (cell,) = run("--memory", "64m", "--timeout", 5, "sh", "-c", script)
    assert summary(cell) == "fail OOM-killed oom-kill certain"
    assert len(cell["runs"][0]["outcome"]["findings"]) == 1  # it used no shared memory


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("sh -c 'kill -BUS $$'; exit 135", "fail SIGBUS other-mapping-sigbus likely"),
        ("echo handlers for SIGSEGV, SIGBUS; exit 1", "fail error"),
    ],
)
def test_a_small_dev_shm_that_stayed_empty_is_not_blamed(run, script, expected):
    assert summary(run("--shm-size", "32m", "sh", "-c", script)[0]) == expected


def test_kill_is_recorded_though_the_command_ends_at_once(run):
    fault = ["--fault", "kill-worker", "--fault-after", "up", "--repeat", 4]
    (cell,) = run(*fault, "sh", "-c", "sleep 50 & echo up; wait $!")
    assert [each["outcome"]["faults"][0]["fired"] for each in cell["runs"]] == [True] * 4


def test_endless_output_keeps_its_start_and_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "HEAD_BYTES", 4)
    monkeypatch.setattr(log_file, "TAIL_BYTES", 3)
    log_file.copy_head_and_tail([b"012", b"3456", b"789"], tmp_path / "log")
    assert (tmp_path / "log").read_text() == "0123\n[3 bytes of output are left out here]\n789"


def test_named_files_stay_writable_here_and_a_script_elsewhere_has_its_modules(
    run, tmp_path, tmp_path_factory
):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    (elsewhere / "helper.py").write_text("import os; HOME = os.environ['HOME']")
    (elsewhere / "job.py").write_text(
        "import helper, sys; open(sys.argv[1], 'w').write(helper.HOME)"
    )
    (tmp_path / "model").touch()
    run("-e", "HOME", "python", elsewhere / "job.py", tmp_path / "model", HOME="/mine")
    assert (tmp_path / "model").read_text() == "/mine"


def test_arguments_mounts_and_variables_arrive_untouched(run, bare, engine, tmp_path):
    (tmp_path / "file").touch()
    words = ["a b", "$HOME", "", "--out", "'; echo é", "*"]
    options = [
        "-v",
        "./file:/data/file:ro",
        "-w",
        "/data",
        "-e",
        "WORD",
        "--docker",
        "pids-limit=9",
    ]
    (cell,) = run("--image", bare, *options, "--", "/bare", "echo", *words, WORD="a secret")
    printed = "".join(f"[{word}]" for word in words) + "/data a secret 0"
    assert log_of(tmp_path, cell) == printed
    assert "secret" not in json.dumps([cell["spec"], cell["runs"][0]["commands"]])

    (line,) = cell["runs"][0]["commands"]
    assert "--pids-limit 9" in line
    environment = engine.environment | {"WORD": "a secret"}
    assert subprocess.check_output(["sh", "-c", line], env=environment, text=True) == printed
    again = shmharness("replay", tmp_path / "out", "run", env=environment)
    assert again.returncode == 0, again.stderr


def test_with_no_image_it_runs_this_python_in_this_directory(run, tmp_path):
    (tmp_path / "job.py").write_text("import click, os; open('made', 'w').write(os.environ['A'])")
    (tmp_path / "m.toml").write_text('format = 1\n[[group]]\nname = "g"\nipc = "host"\n')
    (cell,) = run("--matrix", "m.toml", "-e", "A=b=c", "python", "job.py")
    assert (cell["id"], cell["runs"][0]["outcome"]["exit_code"]) == ("g", 0)
    assert (tmp_path / "made").read_text() == "b=c"


@pytest.mark.parametrize("command", ["run", "size"])
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--image", "none-such", "x"], "no image"),
        (["/absent"], "/absent"),
        (["--engine", "namespaces", "absent"], "cannot start absent"),
        (["--engine", "namespaces", "sh", "-c", "absent"], "absent: not found"),
        (["--network", "none-such", "true"], "no network 'none-such'"),
    ],
)
def test_what_cannot_start_is_status_2(engine, tmp_path, command, arguments, words):
    done = shmharness(command, *arguments, env=engine.environment, cwd=tmp_path)
    assert done.returncode == 2
    assert words in done.stdout


@pytest.mark.parametrize(("limit", "verdict"), [("50%", "pass"), ("49.9%", "fail")])
def test_peak_above_the_limit_fails(run, bare_program, limit, verdict):
    options = ["--engine", "namespaces", "--shm-size", "8m", "--max-peak", limit]
    (cell,) = run(*options, bare_program, "touch", 4)
    assert (cell["verdict"], cell["outcome"]) == (verdict, "ok")


def test_system_v_segment_that_stays_is_a_leak(run, anywhere):
    (cell,) = run(*anywhere[0], anywhere[1], "system-v", 2)
    assert summary(cell) == "fail leak shm-leaked certain"
    problem = cell["runs"][0]["outcome"]["problems"][0]["detail"]
    assert "2 MiB in shared memory: 'System V segment" in problem


def test_command_reaches_only_the_network_that_it_is_given(run, engine, request):
    network = engine.networks.create(f"inner-{os.urandom(4).hex()}", internal=True)
    request.addfinalizer(network.remove)
    has_interface = ["grep", "-q", "eth0", "/proc/net/dev"]
    assert run("--network", network.name, *has_interface)[0]["verdict"] == "pass"
    assert run(*has_interface)[0]["verdict"] == "fail"


def test_shards_split_the_cells(run):
    cells = run("--engine", "namespaces", "--shm-size", "1m,2m,3m", "--shard", "1/2", "true")
    assert [cell["id"] for cell in cells] == ["run-1m", "run-3m"]


def test_running_cell_shows_its_peak_so_far(tmp_path):
    os.mkfifo(tmp_path / "turn")
    script = "head -c 2M /dev/zero > /dev/shm/x; cat turn; rm /dev/shm/x"
    command = [*SHMHARNESS, "run", "--engine", "namespaces", "sh", "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        assert any("running run: peak 2 MiB of 64 MiB" in line for line in process.stdout)
        (tmp_path / "turn").write_text("")
        process.communicate()


def test_interrupt_leaves_no_container(engine, bare, tmp_path):
    command = [*SHMHARNESS, "run", "--image", bare, "--out", tmp_path, "/bare", "wait"]
    with subprocess.Popen(command, env=engine.environment, stdout=subprocess.PIPE) as process:
        wait_until(lambda: engine.containers.list(filters={"ancestor": bare}))
        os.kill(process.pid, signal.SIGINT)
        process.communicate()
    assert process.returncode == 2
    assert not engine.containers.list(all=True, filters={"label": "shmharness.run"})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--shm-size", "1Gi"], "is not a size"),
        (["--ipc", "hots"], "did you mean 'host'"),
        (["--docker", "privileged"], "never privileged"),
        (["--docker", "network=host"], "use --network itself"),
        (["--docker", "pid-limit=1"], "the nearest is pids-limit"),
        (["--docker", "pids-limit=many"], "pids-limit=many"),
        (["--docker", "ulimit=nofile"], "write it as ulimit=nofile=64"),
        (["--network", "container:other"], "not the name of a network"),
        (["--max-peak", "0.8"], 'as in "80%"'),
        (["--max-peak", "101%"], 'as in "80%"'),
        (["--drive", " "], "cannot be empty"),
        (["-e", "=x"], "needs a name"),
        (["--fault", "fork@1"], "a command's fault is one of"),
        (["--fault", "shm-fill@soon"], "shm-fill@5"),
        (["--fault", "shm-fill@1", "--ipc", "host"], "the host's is never touched"),
        (["-v", "/none/such:/x"], "no file or directory"),
        (["--fault", "kill-worker", "--docker", "pid=host"], "bystander"),
        (["--docker", "user=nobody"], "numeric user"),
        (["--docker", "entrypoint=sh"], "only an image"),
        (["--expect-error", "died"], "needs the fault kill-worker"),
        ([*KILL, "--expect-error", "("], "not a regular expression"),
        ([*KILL, "--expect-error", ""], "at least 1 character"),
        (["-e", "A=caf\udce9"], "only UTF-8"),
        (["--matrix", "default"], "one container"),
    ],
)
def test_bad_usage(arguments, words, tmp_path):
    done = shmharness("run", *arguments, "--", "true", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


def test_peers_report_failure_and_success_alike(engine, tmp_path):
    cells = [
        "small-shmtransport",
        "no-shm-torch-queue",
        "sender-killed-shmtransport",
        "small-gloo",
    ]
    only = [word for cell in cells for word in ("--only", cell)]
    done = shmharness("matrix", "peers", *only, "--out", tmp_path, "--json", env=engine.environment)
    found = {cell["id"]: cell for cell in json.loads(done.stdout)["cells"]}
    assert [summary(found[cell]).split()[:3] for cell in cells] == [
        ["pass", "ok"],
        ["fail", "error", "shm-unavailable"],
        ["pass", "error"],
        ["pass", "ok"],
    ]
    assert "over TCP" in found["small-gloo"]["runs"][0]["outcome"]["last_line"]
    assert "over shm-memfd" in found["small-shmtransport"]["runs"][0]["outcome"]["last_line"]


@pytest.mark.parametrize(
    "options",
    [[], ["--engine=namespaces"], ["--docker=hostname=given"], ["--docker=uts=host"]],
    ids=["docker", "namespaces", "a given name", "the host's name"],
)
def test_its_host_name_resolves_as_torchrun_needs(run, tmp_path, options):
    script = "import socket; print(socket.gethostbyname(socket.gethostname()))"
    (cell,) = run(*options, "python", "-c", script)
    assert log_of(tmp_path, cell) == "127.0.0.1\n"


def test_a_user_who_may_not_read_this_python_is_not_run(run, tmp_path):
    (tmp_path / "closed").mkdir(mode=0o700)
    (cell,) = run("--docker=user=4242", "true", PYTHONPATH=str(tmp_path / "closed"))
    assert cell["verdict"] == "not-run"
    assert f"may not read {tmp_path}/closed" in cell["runs"][0]["outcome"]["problems"][0]["detail"]
