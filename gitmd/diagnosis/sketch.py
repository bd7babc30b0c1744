"""One iteration as a few rows of letters: all that the ledger keeps of a trace's timeline."""

import numpy as np

from gitmd.diagnosis import busy
from gitmd.diagnosis.diagnose import Track
from gitmd.diagnosis.intervals import Intervals, Mask, Span
from gitmd.diagnosis.lane import Lane
from gitmd.diagnosis.names import Family
from gitmd.diagnosis.result import BLANK, LETTERS, Cause, Sketch
from gitmd.trace.events import Kind

COLUMNS = 600


def example(track: Track, origin_ns: int) -> Span:
    """A typical iteration, or all that was judged."""
    iteration = track.device.iteration
    return (origin_ns + iteration.example_ns[0], origin_ns + iteration.example_ns[1]) if iteration else track.span


def activities(lane: Lane, span: Span) -> dict[str, tuple[Cause, Mask]]:
    shown = (lane.end_ns > span[0]) & (lane.start_ns < span[1])
    kernel, collective, moves = lane.kind == Kind.KERNEL, lane.family == Family.COLLECTIVE, busy.moves_memory(lane)
    return {
        "compute kernels": ("compute", shown & kernel & ~collective & ~moves),
        "memory kernels": ("memory", shown & kernel & moves),
        "collectives": ("collective", shown & collective),
        "device copies": ("memory", shown & ~kernel & ~lane.on_link),
        "host copies": ("transfer", shown & lane.on_link),
    }


def draw(track: Track, span: Span, columns: int = COLUMNS) -> Sketch:
    lane, rows = track.lane, {"cause": track.timeline.pieces}
    for row, (cause, chosen) in activities(lane, span).items():
        rows[row] = {cause: Intervals.union(lane.start_ns[chosen], lane.end_ns[chosen])}
    rows["host waits"] = {"sync": lane.waiting, "allocation": lane.allocating}
    drawn = {row: _dominant(pieces, span, columns) for row, pieces in rows.items()}
    return Sketch(span[1] - span[0], {row: letters for row, letters in drawn.items() if letters.strip(BLANK)})


def _dominant(pieces: dict[Cause, Intervals], span: Span, count: int) -> str:
    """Each column takes the cause that covers most of it."""
    edges = span[0] + np.linspace(0, span[1] - span[0], count + 1).astype(np.int64)
    columns, letters = Intervals(edges[:-1], edges[1:]), np.array([LETTERS[cause] for cause in pieces])
    covered = np.array([columns.overlap_ns(part.clip(span)) for part in pieces.values()])
    return "".join(np.where(covered.any(axis=0), letters[covered.argmax(axis=0)], BLANK))
