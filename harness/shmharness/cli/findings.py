"""How `explain` and `lint` end."""

import json
from collections.abc import Sequence

import click

from shmharness.diagnose.findings import Finding, as_document, as_paragraph
from shmharness.text import as_text


def conclude(findings: Sequence[Finding], if_none: str, *, as_json: bool, **more: object) -> int:
    """Print the findings, and return the exit status. `more` goes into the JSON."""
    if as_json:
        click.echo(json.dumps(as_document(findings) | more, indent=2))
    else:
        click.echo(as_text("\n\n".join(map(as_paragraph, findings)) or if_none))
    return int(bool(findings))
