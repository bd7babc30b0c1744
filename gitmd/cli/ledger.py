"""`gitm ledger` and `gitm report`."""

from pathlib import Path
from typing import Any

import click

from gitmd.cli.common import json_option, print_json, print_lines, query, write_file
from gitmd.cli.why import why

limit_option = click.option(
    "--limit", type=click.IntRange(1, 10_000), default=1000, help="The newest N (default 1000)."
)
shape_option = click.option("--shape", metavar="ID", help="Only this shape.")


def _table(kind: str, rows: list[Any]) -> list[str]:
    from gitmd.ledger.records import Run, Trial
    from gitmd.report import tables
    from gitmd.report.views import ShapeView

    if kind == "runs":
        return tables.runs([Run(**row) for row in rows])
    if kind == "shapes":
        return tables.shapes([ShapeView(**row) for row in rows])
    return tables.trials([Trial(**row) for row in rows])


def _listing(kind: str, as_json: bool, **filters: object) -> None:
    rows = query(kind, **filters)
    if as_json:
        print_json(rows)
    elif rows:
        print_lines(_table(kind, rows))
    else:
        from gitmd.cli import place
        from gitmd.report.words import say

        say(f"no {kind} in the ledger at {place.daemon_socket() or place.home()}")


def _reports(rows: list[Any]) -> list[str]:
    from gitmd.report import tables
    from gitmd.report.views import RunView

    return [line for row in rows for line in ("", *tables.report(RunView(**row)))][1:]


def _page(rows: list[Any]) -> str:
    from gitmd.diagnosis.result import Diagnosis
    from gitmd.report.page import render
    from gitmd.report.views import RunView

    run = max((RunView(**row) for row in rows), key=lambda run: run.untuned_s or 0)
    diagnosis = run.diagnosis or Diagnosis.unknown("Nothing was traced.")
    return render(diagnosis, f"{run.entry}, job {run.job_id or run.id}", run.verdicts, run.roofline)


@click.group()
def ledger() -> None:
    """Read what gitm remembers. Users see their own records."""


ledger.add_command(why)


@ledger.command()
@shape_option
@click.option("--job", metavar="ID", help="Only this Slurm job.")
@limit_option
@json_option
def runs(as_json: bool, **filters: object) -> None:
    """Each workload, with its settings and exit status."""
    _listing("runs", as_json, **filters)


@ledger.command()
@limit_option
@json_option
def shapes(as_json: bool, **filters: object) -> None:
    """Each kind of job, with its bottleneck and what was kept."""
    _listing("shapes", as_json, **filters)


@ledger.command()
@shape_option
@limit_option
@json_option
def trials(as_json: bool, **filters: object) -> None:
    """Every verdict, failures included."""
    _listing("trials", as_json, **filters)


@ledger.command()
@click.argument("identifier", metavar="ID")
@json_option
def show(identifier: str, as_json: bool) -> None:
    """All about one job, run, shape or trial."""
    found = query("show", id=identifier)
    if as_json:
        print_json(found)
    elif "shape" in found:
        parts = (("shapes", [found["shape"]]), ("runs", found["runs"]), ("trials", found["trials"]))
        print_lines([line for kind, rows in parts if rows for line in ("", *_table(kind, rows))][1:])
    elif "trial" in found:
        from gitmd.ledger.records import Trial
        from gitmd.report import tables

        print_lines(tables.trial(Trial(**found["trial"])))
    else:
        print_lines(_reports(found["runs"]))


@ledger.command()
@click.argument("identifier", metavar="ID")
@json_option
def revoke(identifier: str, as_json: bool) -> None:
    """Stop replaying what a trial or a shape kept; live levers end in running jobs too."""
    from gitmd.report import words

    revoked = query("revoke", id=identifier)
    for kept in revoked:
        words.say(f"revoked {words.label(kept['levers'], kept['settings'])} for shape {kept['shape']}")
    if as_json:
        print_json(revoked)


@click.command()
@click.argument("job", required=False)
@json_option
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write its longest run as one page.")
def report(job: str | None, as_json: bool, html: Path | None) -> None:
    """A job's bottleneck, settings and verdicts (default: the latest job)."""
    rows = query("report", job=job)
    if html:
        write_file(html, lambda: html.write_text(_page(rows), encoding="utf-8"))
    if as_json:
        print_json(rows)
    else:
        print_lines(_reports(rows))
