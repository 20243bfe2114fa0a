"""Options that several subcommands share."""

import click

as_json = click.option(
    "--json", "as_json", is_flag=True, help="Print only JSON on standard output."
)
