"""Doctor's answer for the place where it runs. This is also the single file's entry point."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
from typing import Any, NamedTuple

from shmharness.diagnose.doctor.facts import Facts
from shmharness.diagnose.doctor.prediction import allowed_by, predict
from shmharness.diagnose.doctor.probe import look_around
from shmharness.diagnose.doctor.rules import judge
from shmharness.diagnose.doctor.summary import summarise
from shmharness.diagnose.findings import Finding, as_document, as_paragraphs
from shmharness.sizes import parse_size
from shmharness.text import as_text, terminal_width


class Checkup(NamedTuple):
    findings: list[Finding]
    summary: str
    details: dict[str, Any]  # for the JSON

    def report(self, *, as_json: bool) -> int:
        """Print it, and return the exit status."""
        if as_json:
            print(json.dumps({**as_document(self.findings), **self.details}, indent=2))
        else:
            findings = as_paragraphs(self.findings, terminal_width()) or "No findings."
            print(as_text(f"{self.summary}\n\n{findings}"))
        return int(bool(self.findings))


def checkup_of(facts: Facts, findings: list[Finding], allowed: str) -> Checkup:
    """`allowed` is the value of SHMTRANSPORT_TRANSPORTS there."""
    transport = predict([facts], allowed_by(allowed))
    details = {"transport": transport, "facts": dataclasses.asdict(facts)}
    return Checkup(findings, summarise(facts, transport), details)


def check_here(need: int | None) -> Checkup:
    facts = look_around()
    return checkup_of(facts, judge(facts, need), os.environ.get("SHMTRANSPORT_TRANSPORTS", ""))


def main() -> int:
    parser = argparse.ArgumentParser("doctor", description="Say what is wrong with shared memory.")
    parser.add_argument("--need", metavar="SIZE", help="check that this much can be had, as in 2g")
    parser.add_argument("--json", action="store_true", help="print only JSON")
    arguments = parser.parse_args()
    try:
        need = None if arguments.need is None else parse_size(arguments.need)
    except ValueError as error:
        parser.error(str(error))
    return check_here(need).report(as_json=arguments.json)
