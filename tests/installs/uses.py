"""What every install has to be able to do."""

# Between them: the suite, a fault, a group, and the seccomp profile.
_CELLS = {"posix-1m-private", "fault-kill-sender-shm-memfd", "posix-store-1m", "no-memfd"}
_ONLY_IN_DOCKER = {"hardened"}
_REPORTS = {"report.html", "summary.md", "junit.xml", "results.json"}
_LOG = (
    "ERROR: Unexpected bus error encountered in worker. "
    "This might be caused by insufficient shared memory (shm).\n"
)


def check_matrix(shell, engine, *arguments):
    cells = _CELLS | _ONLY_IN_DOCKER if engine == "docker" else _CELLS
    out = shell.home / f"results-{engine}"
    only = [f"--only={cell}" for cell in cells]
    results = shell.report("matrix", *only, "--out", out, *arguments)
    assert results["engine"] == engine
    assert {cell["id"]: cell["verdict"] for cell in results["cells"]} == dict.fromkeys(
        cells, "pass"
    )
    assert {file.name for file in out.iterdir()} >= _REPORTS
    assert {file.stat().st_uid for file in out.rglob("*")} == {shell.user}
    return results


def check_diagnosis(shell):
    def causes(*arguments):
        return [finding["cause"] for finding in shell.report(*arguments, status=1)["findings"]]

    assert "shm-too-small" in causes("doctor", "--need", "900t")
    (shell.home / "doctor.py").write_text(shell.run("shmharness", "doctor", "--script").stdout)
    alone = shell.run("python", "-S", "doctor.py", "--need", "900t", status=1)
    assert "shm-too-small" in alone.stdout

    (shell.home / "job.log").write_text(_LOG)
    assert causes("explain", "job.log")[0] == "shm-too-small"

    (shell.home / "compose.yaml").write_text("services: {a: {image: a, ipc: host, shm_size: 1g}}")
    assert causes("lint", "compose.yaml") == ["shm-setting-ignored"]
