"""What `--container` and `--pod` have in common: the step from facts and a log to findings."""

import dataclasses
import tempfile
from collections.abc import Iterable
from typing import BinaryIO, cast

from shmharness.diagnose import explain
from shmharness.diagnose.doctor.exit_cause import combine
from shmharness.diagnose.doctor.facts import Facts
from shmharness.diagnose.doctor.rules import check
from shmharness.diagnose.findings import Finding

_LOG_BYTES_IN_MEMORY = 32 << 20  # a longer log goes to a temporary file


def all_findings(
    facts: Facts, need: int | None, log: Iterable[bytes], known: list[Finding], *, has_exited: bool
) -> list[Finding]:
    """Return the findings from the facts and the log, merged with those already `known`."""
    if need:
        facts.require_known_limits()
    with tempfile.SpooledTemporaryFile(_LOG_BYTES_IN_MEMORY) as file:
        for part in log:
            file.write(part)
        file.seek(0)
        found, notes = explain.explain_log(cast(BinaryIO, file), facts.situation(need))
    for note in notes:
        facts.mark_incomplete(f"its log: {note}")
    logged = [
        dataclasses.replace(each, evidence=f"in its log: {each.evidence}", line=None)
        for each in found
    ]
    settings = check(facts, need)
    if has_exited and need is None:  # what merely might have gone wrong is then noise
        settings = [finding for finding in settings if finding.confidence != "possible"]
    return combine(known, settings, logged=logged)
