"""From a spool to a diagnosis."""

from dataclasses import replace
from pathlib import Path

from gitmd.diagnosis import sketch
from gitmd.diagnosis.diagnose import analyse
from gitmd.diagnosis.result import Diagnosis
from gitmd.diagnosis.trim import without_edges, without_start_and_end
from gitmd.trace.native import TraceError, read_window
from gitmd.trace.spool import read_statuses

MIN_COVERAGE = 0.25
MAX_WARNING = 200


def diagnose_window(spool: Path, window_id: int, whole_run: bool = False) -> Diagnosis:
    """Diagnose one window; missing or bad data gives `unknown`. With `whole_run`, it spans CUDA's start to exit."""
    try:
        trace = read_window(spool, window_id)
        found = analyse([trace], without_start_and_end if whole_run else without_edges)
        result = found.steady
        if found.pacer and result.bottleneck != "unknown":
            result = replace(result, sketch=sketch.draw(found.pacer, sketch.example(found.pacer, found.origin_ns)))
    except TraceError as error:
        return _not_traced(spool, window_id, str(error))
    except MemoryError:
        return Diagnosis.unknown("The trace is too large for the memory allowed to its analysis.")
    except Exception as error:  # the job's user writes these files, and no file may fail the job
        return Diagnosis.unknown(f"The analysis failed ({type(error).__name__}).")
    if not len(trace.activities):
        return _not_traced(spool, window_id, "no GPU work was recorded in the window")

    coverage = (result.span_ns or 0) / trace.recorded_ns if trace.recorded_ns else 1
    if not whole_run and result.bottleneck != "unknown" and coverage < MIN_COVERAGE:
        # The rest may be idle time or work queued before the window; the trace cannot tell which.
        reason = f"The recorded GPU work spans only {coverage:.0%} of the window, too little to stand for the job."
        result = replace(result, bottleneck="unknown", reason=reason, ceiling_speedup=None, headroom=None)
        result = replace(result, ceiling=None, wait=None, sketch=None)
    if trace.warnings:
        result = replace(result, reason=f"{result.reason.removesuffix('.')} ({trace.warnings[0][:MAX_WARNING]}).")
    return result


def _not_traced(spool: Path, window_id: int, fallback: str) -> Diagnosis:
    statuses = read_statuses(spool)
    reasons = [status.reason for status in statuses if status.reason and status.finished_window == window_id]
    result = Diagnosis.unknown(f"Not traced: {reasons[0] if reasons else fallback}.")
    return replace(result, graphs=True) if any(status.graphs for status in statuses) else result
