"""Options that several subcommands share."""

import click

as_json = click.option(
    "--json", "as_json", is_flag=True, help="Print only JSON on standard output."
)
engine = click.option(
    "--engine",
    type=click.Choice(["docker", "namespaces"]),
    help="Use this engine or none. By default: Docker, or namespaces where there is no Docker.",
)
repeat = click.option(
    "--repeat",
    type=click.IntRange(1, 10_000),
    default=1,
    metavar="N",
    help="Run each cell N times, and give its failure rate.",
)
