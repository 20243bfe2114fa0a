"""Explains why a container exited, from its exit code, settings and log. It does no I/O."""

import dataclasses
import signal
from collections.abc import Iterator

from shmharness.diagnose.doctor.facts import Facts
from shmharness.diagnose.doctor.rules import DEFAULT_SIZES
from shmharness.diagnose.findings import CONFIDENCES, Confidence, Finding, best_first
from shmharness.diagnose.fixes import fix_for
from shmharness.util.sizes import amount


def explain_exit(
    facts: Facts, exit_code: int, *, oom_killed: bool, worker_sigbus: bool = False
) -> Iterator[Finding]:
    """Yield the possible causes of an OOM kill, a SIGKILL or a SIGBUS, and none for other exits.

    `worker_sigbus` means that a child process died of SIGBUS, whatever the exit code is.
    """

    def finding(cause: str, confidence: Confidence, evidence: str, check: str | None) -> Finding:
        return Finding(cause, confidence, evidence, fix_for(cause, facts.situation()), check)

    option = "--pod" if facts.platform == "kubernetes" else "--container"
    rerun = f"run it again, and meanwhile run `shmharness doctor {option} NAME`"
    size = facts.shm.size if facts.shm else None
    limit = facts.memory.limit if facts.memory else None
    if oom_killed:
        under = f" under a limit of {amount(limit)}" if limit else ""
        evidence = f"the engine reports an OOM kill{under}"
        yield finding("oom-kill", "certain", evidence, None)
        if limit and facts.has_shm and (size is None or size > limit / 2):
            has = f"may take {amount(size)}" if size else "is not the container's own"
            evidence += f"; /dev/shm {has}, and what is put in it counts against that limit"
            confidence: Confidence = "likely" if size and size >= limit else "possible"
            yield finding("shm-memory-limit", confidence, evidence, rerun)
    elif exit_code == 128 + signal.SIGKILL:
        evidence = "it exited with 137, SIGKILL, though the engine reports no OOM kill"
        check = "look for `Killed process` in dmesg; a kill and a slow stop give 137 too"
        yield finding("oom-kill", "possible", evidence, check)
    if (own_sigbus := exit_code == 128 + signal.SIGBUS) or worker_sigbus:
        evidence = "it exited with 135, SIGBUS" if own_sigbus else "a worker died of SIGBUS"
        if facts.has_shm:
            is_small = bool(size and size <= max(DEFAULT_SIZES))
            yield finding(
                "shm-too-small",
                "likely" if is_small else "possible",
                evidence + (f", and its /dev/shm had {amount(size)}" if size else ""),
                f"{rerun}: does /dev/shm fill?",
            )
        check = "if /dev/shm stays far from full, look at the disks that hold mapped files"
        yield finding("other-mapping-sigbus", "possible", evidence, check)


def combine(*groups: list[Finding], logged: list[Finding]) -> list[Finding]:
    """Merge the findings that have the same cause, and return them best first.

    A merged finding has the highest confidence, all the evidence, and the first one's fix. If
    /dev/shm is the cause, it has the log's fix, since only that knows the program. Findings of one
    group are separate problems, such as leaked files and leaked segments, so each keeps its fix.
    """
    by_cause: dict[str, Finding] = {}
    for group, finding in ((one, each) for one in (*groups, logged) for each in one):
        if known := by_cause.get(finding.cause):
            best = min(known, finding, key=lambda each: CONFIDENCES.index(each.confidence))
            evidence = f"{known.evidence}\n{finding.evidence}"
            fix = known.fix
            if group is logged and finding.cause in ("shm-too-small", "shm-unavailable"):
                fix = finding.fix
            elif finding.fix not in fix and sum(each.cause == known.cause for each in group) > 1:
                fix += f"\n{finding.fix}"
            by_cause[finding.cause] = dataclasses.replace(best, evidence=evidence, fix=fix)
        else:
            by_cause[finding.cause] = finding
    return best_first(by_cause.values())
