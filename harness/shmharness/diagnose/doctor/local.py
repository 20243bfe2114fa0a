"""Diagnoses the environment that doctor runs in. It is also the entry point of `--script`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from shmharness.diagnose.doctor.facts import Facts
from shmharness.diagnose.doctor.prediction import allowed_by, predict
from shmharness.diagnose.doctor.probe import probe_local
from shmharness.diagnose.doctor.rules import check
from shmharness.diagnose.doctor.summary import summarise
from shmharness.diagnose.findings import (
    CONFIDENCES,
    Confidence,
    Finding,
    as_document,
    as_paragraphs,
    exit_status,
)
from shmharness.diagnose.platforms import PLATFORMS
from shmharness.util.sizes import parse_size
from shmharness.util.text import as_text, terminal_width


class Diagnosis(NamedTuple):
    """Doctor's result: the findings, the facts as text and as JSON, and whether all checks ran."""

    findings: list[Finding]
    summary: str
    details: dict[str, Any]  # for the JSON
    is_complete: bool

    def report(self, fail_on: Confidence, *, as_json: bool) -> int:
        """Print the diagnosis, and return the exit status."""
        if as_json:
            print(json.dumps({**as_document(self.findings), **self.details}, indent=2))
        else:
            parts = [self.summary, as_paragraphs(self.findings, terminal_width())]
            if not self.is_complete:
                parts.append('The check is incomplete: see "not checked" above.')
            elif not self.findings:
                parts.append("No findings.")
            print(as_text("\n\n".join(filter(None, parts))))
        return exit_status(self.findings, fail_on, is_complete=self.is_complete)


def make_diagnosis(
    facts: Facts,
    findings: list[Finding],
    allowed: str,
    rows: Sequence[tuple[str, str]] = (),
    **details: Any,
) -> Diagnosis:
    """Add the predicted transport and the summary. `allowed` is SHMTRANSPORT_TRANSPORTS there.

    The table starts with `rows`, and the JSON with `details`.
    """
    transport = predict([facts], allowed_by(allowed))
    details.update(transport=transport, facts=dataclasses.asdict(facts))
    return Diagnosis(findings, summarise(facts, transport, rows), details, facts.is_complete)


def diagnose_local(need: int | None, platform: str | None = None) -> Diagnosis:
    """Probe this process's environment and diagnose it. `need` is `--need`, in bytes."""
    facts = probe_local()
    facts.platform = platform or facts.platform
    if need:
        facts.require_known_limits()
    return make_diagnosis(facts, check(facts, need), os.environ.get("SHMTRANSPORT_TRANSPORTS", ""))


def main() -> int:
    """Run the standalone script, which cannot use click, and return its exit status."""
    parser = argparse.ArgumentParser("doctor", description="Say what is wrong with shared memory.")
    parser.add_argument(
        "--need", metavar="SIZE", help="check that this much shared memory is available, as in 2g"
    )
    parser.add_argument(
        "--fail-on",
        choices=CONFIDENCES,
        default="likely",
        help="exit with 1 for a finding of this confidence or higher (default: likely)",
    )
    parser.add_argument("--platform", choices=PLATFORMS, help="write the fix for this platform")
    parser.add_argument("--json", action="store_true", help="print only JSON")
    arguments = parser.parse_args()
    try:
        need = None if arguments.need is None else parse_size(arguments.need)
    except ValueError as error:
        parser.error(str(error))
    return diagnose_local(need, arguments.platform).report(
        arguments.fail_on, as_json=arguments.json
    )
