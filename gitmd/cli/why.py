"""`gitm ledger why`."""

import click

from gitmd.cli.common import json_option, print_json, print_lines, query


@click.command()
@click.argument("job")
@json_option
def why(job: str, as_json: bool) -> None:
    """Why a job or run matched an earlier one or did not, and why kept settings were not replayed."""
    rows = query("why", job=job)
    if as_json:
        print_json(rows)
        return
    from gitmd.report.why import Why, lines

    print_lines([line for row in rows for line in ("", *lines(Why(**row)))][1:])
