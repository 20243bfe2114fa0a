from typing import BinaryIO

import click

from shmharness.cli import options


@click.command()
@click.argument("log", type=click.File("rb"), default="-")
@options.as_json
def explain(log: BinaryIO, as_json: bool) -> int:
    """Find the cause of a shared-memory failure in a log, and its fix.

    With no LOG, or with -, it reads standard input.
    """
    from shmharness.cli.findings import conclude
    from shmharness.diagnose import logs

    if log.isatty():
        click.echo("Paste the log, then press Ctrl-D twice.", err=True)
    if_none = (
        "No finding: nothing in this log points to shared memory or its look-alikes.\n"
        "Most programs write errors to standard error, so a pipe needs 2>&1. A process that a\n"
        "signal kills may write nothing: `shmharness run -- COMMAND` watches it from outside."
    )
    findings, notes = logs.examine(log)
    status = conclude(findings, if_none, as_json=as_json, notes=notes)
    for note in notes:
        click.echo(f"shmharness: note: {note}", err=True)
    return status
