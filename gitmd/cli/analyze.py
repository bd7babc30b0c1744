"""`gitm analyze` and `gitm diff`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gitmd.cli.common import fail, json_option, print_json, print_lines, write_file

if TYPE_CHECKING:
    from gitmd.diagnosis.diagnose import Analysis
    from gitmd.policy.model import Model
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


def _model(policy: str) -> "Model":
    from gitmd.policy import document, source
    from gitmd.policy.model import Policy

    try:
        model = document.parse(source.read(policy), policy, Policy).model
    except document.DocumentError as error:
        fail(error, 2)
    if not (model and (model.flops or model.bytes)):
        fail(f"{policy}: it gives no model.flops or model.bytes", 2)
    return model


def _with_model(found: "Analysis", model: "Model") -> "Analysis":
    from gitmd.cli.place import home
    from gitmd.diagnosis import roofline
    from gitmd.diagnosis.diagnose import with_roofline
    from gitmd.telemetry.peaks import PeakFile

    gpu = found.pacer.device.model if found.pacer else None
    return with_roofline(found, roofline.estimate(gpu, PeakFile(home()).get(gpu), model, found.steady.iteration_ns))


@click.command()
@click.argument("paths", metavar="TRACE...", nargs=-1, required=True, type=_INPUT)
@json_option
@click.option("--html", type=_OUTPUT, help="Also write the report as one page.")
@click.option("--perfetto", type=_OUTPUT, help="Also write the trace for Perfetto.")
@click.option("--policy", metavar="FILE|NAME", help="A policy whose `model` gives an iteration's FLOPs or bytes.")
def analyze(
    paths: tuple[Path, ...], as_json: bool, html: Path | None, perfetto: Path | None, policy: str | None
) -> None:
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
    model = _model(policy) if policy else None
    traces, found = _read(paths)

    from gitmd.report import findings, screen

    if model:
        found = _with_model(found, model)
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
