"""From what was seen of a command to its class, its verdict and the reasons."""

import dataclasses
import re
import signal
from collections.abc import Iterator
from pathlib import Path

from shmharness.cell import Cell
from shmharness.commands.supervisor import Observation
from shmharness.diagnose import logs
from shmharness.diagnose.doctor import rules
from shmharness.diagnose.doctor.endings import beyond_present_size, combine, explain_ending
from shmharness.diagnose.doctor.facts import Facts, Memory, Shm
from shmharness.diagnose.findings import Finding
from shmharness.diagnose.fixes import fix_for
from shmharness.errors import CannotRunError
from shmharness.outcome import Ending, FaultRecord, Outcome, Problem, ShmUse
from shmharness.sizes import amount

_TAIL_BYTES = 64 << 10
_LINE_CHARACTERS = 300
# How a parent reports that this is what its worker died of.
_WORKER_SIGBUS = re.compile(
    r"Bus error|(?:died (?:of|with)|[Ss]ignal:?(?: 7)?) [(<]?(?:Signals\.)?SIGBUS"
    r"|(?:exit ?code|return code)\W{1,4}-7\b"
)
# More than a command is likely to fill between two samples.
_CLEARLY_FREE_BYTES = 16 << 20


def judge(cell: Cell, seen: Observation, log: Path) -> Outcome:
    tail = _tail(log)
    ending = _classify(seen, tail)
    found = Outcome("pass", ending=ending, shm_use=seen.use, own_memory=seen.own_memory)
    found.exit_code = seen.exit.code if seen.exit else None
    found.last_line = tail.strip().rpartition("\n")[2].rpartition("\r")[2][:_LINE_CHARACTERS]
    if cell.fault:
        missed = FaultRecord(cell.fault, 0.0, False, "the command was over before it was due")
        found.faults = [seen.fault or missed]
    killed = cell.fault == "kill-worker" and found.faults[0].fired

    # An error is the right answer to a worker's death.
    if ending not in ("ok", "leak") and not (killed and ending == "error"):
        found.problems.append(Problem(ending, _describe(cell, found)))
        found.findings = _explain(cell, seen, found, log, killed=killed)
    if seen.use and seen.use.files_left:
        found.problems.append(Problem("leak", _leftovers(seen.use)))
        if ending == "leak" or len(found.problems) == 1:
            found.findings.append(_leak_finding(cell, seen.use))
    if found.problems:
        found.verdict = "fail"
    elif cell.fault and not found.faults[0].fired:
        found.verdict = "unknown"
        found.problems.append(Problem("did-not-fire", found.faults[0].detail))
    return found


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        return file.read().decode(errors="replace")


def _classify(seen: Observation, tail: str) -> Ending:
    if seen.oom_killed:
        return "OOM-killed"
    if not seen.exit:
        return "hang"
    if seen.exit.code == 128 + signal.SIGBUS or (seen.exit.code and _WORKER_SIGBUS.search(tail)):
        return "SIGBUS"
    return "error" if seen.exit.code else "leak" if seen.use and seen.use.files_left else "ok"


def _describe(cell: Cell, found: Outcome) -> str:
    how = f"exited with {found.exit_code}"
    if found.exit_code is None:
        how = f"was not done after {cell.timeout:g} s"
    return f"the command {how}" + (f"; its last line: {found.last_line}" * bool(found.last_line))


def _leftovers(use: ShmUse) -> str:
    names = ", ".join(map(repr, use.largest_left[:3])) + ", and more" * (use.files_left > 3)
    what = amount(use.bytes_left) if use.bytes_left else "empty files"
    return f"it left {what} in /dev/shm: {names}"


def _leak_finding(cell: Cell, use: ShmUse) -> Finding:
    is_own = cell.conditions.ipc != "host"  # else another program may have made them
    return Finding(
        "shm-leaked", "certain" if is_own else "likely", _leftovers(use), fix_for("shm-leaked")
    )


def _facts_at_peak(cell: Cell, use: ShmUse | None) -> Facts:
    conditions = cell.conditions
    facts = Facts(asked_shm_size=conditions.shm_size, cpu_quota=conditions.cpus)
    facts.has_shm = conditions.ipc != "none" or conditions.mounts_own_shm
    if conditions.ipc in ("host", "none", "container"):
        facts.shm_owner = f"--ipc {conditions.ipc}"
    if conditions.shm == "read-only":
        facts.shm = Shm(None, read_only=True)
    elif use:
        facts.shm = Shm(use.size, use.least_free)
    if conditions.memory:
        facts.memory = Memory(conditions.memory)
    for limit in conditions.docker.get("ulimits", ()):
        if limit["name"] == "nofile" and limit["soft"] >= 0:
            facts.open_files_limit = limit["soft"]
    if conditions.memfd == "denied":
        facts.memfd_trial = "EPERM"
    return facts


def _explain(
    cell: Cell, seen: Observation, found: Outcome, log: Path, *, killed: bool
) -> list[Finding]:
    facts = _facts_at_peak(cell, seen.use)
    try:
        with log.open("rb") as file:
            logged = logs.explain(file)
    except CannotRunError:  # the output is no text
        logged = []
    ending = list(
        explain_ending(
            facts,
            found.exit_code or 0,
            oom_killed=seen.oom_killed,
            worker_sigbus=found.ending == "SIGBUS",
        )
    )
    told = {finding.cause for finding in (*ending, *logged)}
    was_full = seen.use and seen.use.least_free < seen.use.size / 10
    # A harmful condition is the cause for sure only if the failure itself points to it.
    conditions = [
        dataclasses.replace(finding, confidence="certain" if finding.cause in told else "likely")
        for finding in rules.judge(facts)
        if finding.confidence != "possible" and (was_full or finding.cause != "shm-too-small")
    ]
    logged = beyond_present_size(logged, facts)
    seen_here = list(_seen_here(cell, seen, found, killed=killed))
    findings = combine(seen_here, conditions, ending, logged)
    if any(finding.confidence == "certain" for finding in findings):
        return [finding for finding in findings if finding.confidence != "possible"]
    return findings


def _seen_here(cell: Cell, seen: Observation, found: Outcome, *, killed: bool) -> Iterator[Finding]:
    limit = cell.conditions.memory
    if found.ending == "OOM-killed" and limit and seen.use and seen.use.peak_bytes > limit / 2:
        evidence = f"/dev/shm took {amount(seen.use.peak_bytes)} of a limit of {amount(limit)}"
        yield Finding(
            "shm-memory-limit", "certain", evidence, fix_for("shm-memory-limit", 2 * limit)
        )
    if found.ending == "SIGBUS" and seen.use and seen.use.least_free > _CLEARLY_FREE_BYTES:
        cause = "other-mapping-sigbus"
        evidence = f"/dev/shm never had less than {amount(seen.use.least_free)} free"
        yield Finding(cause, "likely", evidence, fix_for(cause))
    if found.ending == "hang":
        cause = "worker-hang-or-crash"
        if killed:
            evidence = f"it went on waiting after the harness {found.faults[0].detail}"
            yield Finding(cause, "likely", evidence, fix_for(cause))
        else:
            check = "if the command is only slow, a longer --timeout lets it end"
            yield Finding(cause, "possible", "it did not end in time", fix_for(cause), check)
