"""Turns the observation of a user's command into an outcome: a verdict, and its causes."""

import dataclasses
import re
import signal
from collections.abc import Iterator
from pathlib import Path

from shmharness.diagnose.doctor import rules
from shmharness.diagnose.doctor.exit_cause import combine, explain_exit
from shmharness.diagnose.doctor.facts import Facts, Memory, Shm
from shmharness.diagnose.explain import findings_in_log
from shmharness.diagnose.findings import FALLBACK, Finding
from shmharness.diagnose.fixes import Situation, fix_for
from shmharness.host.user_command import junit_files
from shmharness.host.user_command.server import CANNOT_START, CRASHES
from shmharness.host.user_command.supervisor import Observation
from shmharness.model.cell import MAIN, Cell
from shmharness.model.job import OUT
from shmharness.model.outcome import Ending, FaultRecord, Outcome, Problem, ShmUse
from shmharness.util.sizes import amount

_TAIL_BYTES = 64 << 10
_LINE_CHARACTERS = 300
# The ways in which a parent process reports that its worker died of SIGBUS.
_WORKER_SIGBUS = re.compile(
    r"Bus error|(?:died (?:of|with)|[Ss]ignal:?(?: 7)?) [(<]?(?:Signals\.)?SIGBUS"
    r"|(?:exit ?code|return code)\W{1,4}-7\b"
)
_MENTIONS_SHM = re.compile(
    r"\bshm(?![a-z])|memfd|shared.?mem|sem(?:aphore|lock|_open)", re.IGNORECASE
)
_NOT_STARTED = re.compile(r"not found|no such file|permission denied|^cannot start", re.IGNORECASE)
# More than a command is likely to fill between two samples.
_CLEARLY_FREE_BYTES = 16 << 20
_NEGLIGIBLE_BYTES = 1 << 20
_NOT_WATCHED = (
    "it exited with 0, but was not watched, so its conditions, peak and leaks are not known; "
    "add --watcher-image IMAGE, after `docker build -f docker/Dockerfile -t IMAGE .` and a push"
)


def evaluate(cell: Cell, observed: Observation, directory: Path) -> Outcome:
    """Return the outcome of a command, from the observation and the files in the cell's directory.

    It passes only if it exited as expected, failed no test, leaked nothing, kept to its `max_peak`,
    and had its fault injected. If any of that could not be checked, the verdict is `unknown`.
    """
    cases, unchecked = junit_files.read(directory / OUT)
    if why := _why_unmeasured(cell, observed.use) if observed.is_verified else _NOT_WATCHED:
        unchecked.insert(0, Problem("not-measured", why))
    # Other programs use the host's /dev/shm too, so keep only its size and free space.
    if observed.use and cell.conditions.ipc == "host":
        use = ShmUse(observed.use.size, observed.use.least_free)
        observed = dataclasses.replace(observed, use=use, peaks_by_kind={})
    logs = [directory / f"{name}.log" for name in dict.fromkeys([MAIN, observed.stage])]
    logs = list(filter(Path.exists, logs))
    tail = "\n".join(map(_tail, logs))
    situation = _facts_at_peak(cell, observed).situation()
    logged = [finding for log in logs for finding in _log_findings(log, situation)]
    failed_tests = junit_files.failures(cases)
    ending = _classify(observed, tail, has_failed=bool(failed_tests) or _quit_early(cell, observed))
    outcome = Outcome("pass", ending=ending, shm_use=observed.use, own_memory=observed.own_memory)
    outcome.shared_memory, outcome.peaks_by_kind = observed.shared_memory, observed.peaks_by_kind
    outcome.exit_code = observed.exit.code if observed.exit else None
    own = "".join(_tail(log) for log in logs if log.stem == observed.stage).strip()
    outcome.last_line = own.rpartition("\n")[2].rpartition("\r")[2][:_LINE_CHARACTERS]
    if outcome.exit_code in CANNOT_START and _NOT_STARTED.search(outcome.last_line) and not cases:
        return Outcome.because("not-run", "command", _describe_exit(cell, observed, outcome))
    if cell.fault:
        missed = FaultRecord(cell.fault, 0.0, False, "the command was over before it was due")
        outcome.faults = [observed.fault or missed]
    killed = cell.fault == "kill-worker" and outcome.faults[0].fired

    if killed and ending in ("ok", "leak", "error"):
        outcome.problems += _check_exit_after_kill(cell, observed, outcome, logs)
    elif ending not in ("ok", "leak"):
        despite = "a test failed, though " if failed_tests and outcome.exit_code == 0 else ""
        outcome.problems.append(Problem(ending, despite + _describe_exit(cell, observed, outcome)))
        causes = [each for each in logged if each.cause != FALLBACK]
        outcome.findings = _explain(cell, observed, outcome, causes, tail, killed=killed)
    outcome.problems += failed_tests
    outcome.cases = [junit_files.with_diagnosis(case, outcome.findings, tail) for case in cases]
    outcome.tests_passed = sum(case.status == "passed" for case in cases)
    outcome.problems += _check_peak(cell, observed.use)
    if observed.use and observed.use.files_left:
        outcome.problems.append(Problem("leak", _describe_leak(observed.use)))
        if len(outcome.problems) == 1:
            leak = Finding(
                "shm-leaked", "certain", _describe_leak(observed.use), fix_for("shm-leaked")
            )
            outcome.findings.append(leak)
    outcome.findings += [each for each in logged if each.cause == FALLBACK]

    if outcome.problems:
        outcome.verdict = "fail"
    elif unchecked:
        outcome.verdict, outcome.problems = "unknown", unchecked
        outcome.ending = None if ending == "ok" else ending  # "ok" would claim that all was checked
    elif cell.fault and not outcome.faults[0].fired:
        outcome.verdict = "unknown"
        outcome.problems = [Problem("did-not-fire", outcome.faults[0].detail)]
    return outcome


def _why_unmeasured(cell: Cell, use: ShmUse | None) -> str | None:
    """Return why /dev/shm could not be checked for leaks and for its peak, or None if it was."""
    conditions = cell.conditions
    if conditions.mounts_own_shm:
        return "a /dev/shm that you mount yourself cannot be watched; use --shm-size instead"
    if not use and conditions.ipc != "none" and conditions.shm != "read-only":
        return "the watcher of /dev/shm ended before it could report"
    if cell.max_peak and conditions.ipc == "host":
        return "other programs use the host's /dev/shm too, so the command's peak is not known"
    if use and use.files_left and conditions.ipc == "host":
        return (
            f"the host's /dev/shm has new files ({use.files_left}), which any program may have "
            "made; use --ipc private to see whether this command leaves any"
        )
    return None


def _quit_early(cell: Cell, observed: Observation) -> bool:
    return cell.runs_server and observed.stage == MAIN


def _check_peak(cell: Cell, use: ShmUse | None) -> Iterator[Problem]:
    if cell.max_peak and use and 100 * use.peak_bytes > float(cell.max_peak[:-1]) * use.size:
        share = f"{use.peak_bytes / use.size:.1%} of {amount(use.size)}"
        yield Problem(
            "peak", f"it used {amount(use.peak_bytes)}, {share}; {cell.max_peak} is allowed"
        )


def _check_exit_after_kill(
    cell: Cell, observed: Observation, outcome: Outcome, logs: list[Path]
) -> Iterator[Problem]:
    if not cell.expect_error:
        if outcome.ending == "error":
            advice = "If that is the correct response to a worker's death, pass --expect-error"
            yield Problem("error", f"{_describe_exit(cell, observed, outcome)}\n{advice}")
        return
    output = b"".join(map(Path.read_bytes, logs))[observed.bytes_before_fault :].decode(
        errors="replace"
    )
    if not (outcome.exit_code and re.search(cell.expect_error, output, re.MULTILINE)):
        expected = f"after the kill, it has to fail with output that matches {cell.expect_error!r}"
        yield Problem(
            "unexpected-ending", f"{expected}, but {_describe_exit(cell, observed, outcome)}"
        )


def _log_findings(log: Path, situation: Situation) -> list[Finding]:
    with log.open("rb") as file:
        return findings_in_log(file, situation)


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")


def _classify(observed: Observation, tail: str, *, has_failed: bool) -> Ending:
    if observed.oom_killed:
        return "OOM-killed"
    if not observed.exit:
        return "hang"
    code = observed.exit.code
    if code == 128 + signal.SIGBUS or ((code or has_failed) and _WORKER_SIGBUS.search(tail)):
        return "SIGBUS"
    if code or has_failed:
        return "error"
    return "leak" if observed.use and observed.use.files_left else "ok"


def _describe_exit(cell: Cell, observed: Observation, outcome: Outcome) -> str:
    who = "the command" if observed.stage == MAIN else f"--{observed.stage}"
    how = f"exited with {outcome.exit_code}"
    if outcome.exit_code is None:
        how = f"was not done after {cell.timeout:g} s"
        how = f"had not succeeded after {cell.timeout:g} s" if observed.stage == "ready" else how
    elif _quit_early(cell, observed):
        who = "the server"
        how += "" if outcome.exit_code in CRASHES else " before it was told to stop"
    if outcome.last_line:
        how += f"; its last line: {outcome.last_line}"
    return f"{who} {how}"


def _describe_leak(use: ShmUse) -> str:
    names = ", ".join(map(repr, use.largest_left[:3])) + ", and more" * (use.files_left > 3)
    what = amount(use.bytes_left) if use.bytes_left else "empty files"
    return f"it left {what} in shared memory: {names}"


def _facts_at_peak(cell: Cell, observed: Observation) -> Facts:
    conditions, use = cell.conditions, observed.use
    facts = Facts(asked_shm_size=conditions.shm_size, cpu_quota=conditions.cpus)
    facts.platform = observed.platform
    facts.has_shm = conditions.ipc != "none" or conditions.mounts_own_shm
    if conditions.ipc in ("host", "none", "container"):
        facts.shm_owner = f"--ipc {conditions.ipc}"
    if conditions.shm == "read-only":
        facts.shm = Shm(None, read_only=True)
    elif use:
        facts.shm = Shm(use.size, use.least_free)
    if conditions.memory_limit:
        facts.memory = Memory(conditions.memory_limit)
    for limit in conditions.docker.get("ulimits", ()):
        if limit["name"] == "nofile" and limit["soft"] >= 0:
            facts.open_files_limit = limit["soft"]
    if conditions.memfd == "denied":
        facts.memfd_trial = "EPERM"
    return facts


def _explain(
    cell: Cell,
    observed: Observation,
    outcome: Outcome,
    logged: list[Finding],
    tail: str,
    *,
    killed: bool,
) -> list[Finding]:
    facts = _facts_at_peak(cell, observed)
    from_exit = list(
        explain_exit(
            facts,
            outcome.exit_code or 0,
            oom_killed=observed.oom_killed,
            worker_sigbus=outcome.ending == "SIGBUS",
        )
    )
    indicated = {finding.cause for finding in (*from_exit, *logged)}
    was_full = observed.use and observed.use.least_free < observed.use.size / 10
    # A command that gave a reason of its own is not blamed on a setting that nothing points to.
    has_own_reason = outcome.ending == "error" and tail.strip() and not _MENTIONS_SHM.search(tail)
    # A bad setting is the certain cause only if the exit or the log also points to it.
    conditions = [
        dataclasses.replace(
            finding, confidence="certain" if finding.cause in indicated else "likely"
        )
        for finding in rules.check(facts)
        if finding.confidence != "possible"
        and (
            was_full
            if finding.cause == "shm-too-small"
            else finding.cause in indicated or not has_own_reason
        )
    ]
    direct = list(_observed_findings(cell, observed, outcome, killed=killed))
    findings = combine(direct, conditions, from_exit, logged=logged)
    shared = max(observed.shared_memory or 0, observed.use.peak_bytes if observed.use else 0)
    if observed.shared_memory is not None and shared < _NEGLIGIBLE_BYTES:
        findings = [each for each in findings if each.cause != "shm-memory-limit"]
    if any(finding.confidence == "certain" for finding in findings):
        return [finding for finding in findings if finding.confidence != "possible"]
    return findings


def _observed_findings(
    cell: Cell, observed: Observation, outcome: Outcome, *, killed: bool
) -> Iterator[Finding]:
    limit, use = cell.conditions.memory_limit, observed.use
    if outcome.ending == "OOM-killed" and limit and use and use.peak_bytes > limit / 2:
        cause = "shm-memory-limit"
        evidence = f"/dev/shm took {amount(use.peak_bytes)} of a limit of {amount(limit)}"
        fix = fix_for(cause, _facts_at_peak(cell, observed).situation())
        yield Finding(cause, "certain", evidence, fix)
    if outcome.ending == "SIGBUS" and use and use.least_free > _CLEARLY_FREE_BYTES:
        cause = "other-mapping-sigbus"
        evidence = f"/dev/shm never had less than {amount(use.least_free)} free"
        yield Finding(cause, "likely", evidence, fix_for(cause))
    if outcome.ending == "hang":
        cause = "worker-hang-or-crash"
        if killed:
            evidence = f"it went on waiting after the harness {outcome.faults[0].detail}"
            yield Finding(cause, "likely", evidence, fix_for(cause))
        else:
            check = "if the command is only slow, a longer --timeout lets it end"
            yield Finding(cause, "possible", "it did not end in time", fix_for(cause), check)
