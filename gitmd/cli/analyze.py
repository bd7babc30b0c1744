"""`gitm analyze` and `gitm diff`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gitmd.cli.common import fail, json_option, print_json, print_lines, write_file

if TYPE_CHECKING:
    from gitmd.diagnosis.diagnose import Analysis
    from gitmd.trace.events import Trace

_INPUT = click.Path(exists=True, path_type=Path)
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def _reuse_freed_memory() -> None:
    """glibc unmaps each freed array of over 32 MiB, so the kernel would fault in and clear every temporary anew."""
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def _read(paths: Sequence[Path]) -> tuple[list["Trace"], "Analysis"]:
    from gitmd.diagnosis.diagnose import analyse
    from gitmd.report.words import say
    from gitmd.trace.load import TraceError, load

    try:
        traces = load(paths)
        _reuse_freed_memory()
        found = analyse(traces)
    except TraceError as error:
        fail(error)
    except MemoryError:
        fail(f"{paths[0]}: it is too large for the memory at hand")
    for warning in found.warnings:
        say(f"warning: {warning}")
    return traces, found


@click.command()
@click.argument("paths", metavar="TRACE...", nargs=-1, required=True, type=_INPUT)
@json_option
@click.option("--html", type=_OUTPUT, help="Also write the report as one page.")
@click.option("--perfetto", type=_OUTPUT, help="Also write the trace for Perfetto.")
def analyze(paths: tuple[Path, ...], as_json: bool, html: Path | None, perfetto: Path | None) -> None:
    """Say what limits a traced job, and by how much.

    Each TRACE is a file or a folder; several are the ranks of one job.
    """
    taken = {path.resolve() for path in paths}
    for output in filter(None, (html, perfetto)):
        if not output.parent.is_dir():
            fail(f"{output}: no such folder", 2)
        if output.resolve() in taken:
            fail(f"{output}: it is named twice, and would be overwritten", 2)
        taken.add(output.resolve())
    traces, found = _read(paths)

    from gitmd.report import findings, screen

    if html:
        from gitmd.report.page import render

        title = ", ".join(path.resolve().name for path in paths[:3]) + (" and more" if len(paths) > 3 else "")
        write_file(html, lambda: html.write_text(render(found, title), encoding="utf-8"))
    if perfetto:
        from gitmd.trace.perfetto import write

        write_file(perfetto, lambda: write(traces, perfetto))
    if as_json:
        print_json(findings.as_json(found))
    else:
        print_lines(screen.analysis(found))


@click.command()
@click.argument("a", type=_INPUT)
@click.argument("b", type=_INPUT)
@json_option
def diff(a: Path, b: Path, as_json: bool) -> None:
    """Compare two traces, kernel by kernel."""
    import dataclasses

    from gitmd.diagnosis.compare import compare
    from gitmd.report import screen

    analyses = [_read([path])[1] for path in (a, b)]
    for path, analysis in zip((a, b), analyses, strict=True):
        if not analysis.whole.kernel_time_ns:
            fail(f"{path}: it holds no kernels to compare")
    found = compare(*analyses)
    if as_json:
        print_json(dataclasses.asdict(found))
    else:
        print_lines(screen.comparison(found))
