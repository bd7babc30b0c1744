"""Which call empties the GPU's queue."""

import re

import numpy as np

from gitmd.diagnosis.causes import Timeline
from gitmd.diagnosis.intervals import Span
from gitmd.diagnosis.lane import Lane
from gitmd.diagnosis.result import Wait

# A trace is the user's own file, and only the name of a vendor's call may reach the ledger.
_CALL = re.compile(r"(?:cu|cuda|hip)[A-Z][A-Za-z0-9]{1,60}")


def costliest(lane: Lane, timeline: Timeline, span: Span, iterations: int | None) -> Wait | None:
    """Each gap's `sync` time goes to the first waiting call that returned in it."""
    calls = lane.trace.calls
    gaps = timeline.busy.clip(span).gaps()
    rows = lane.waits[np.argsort(calls.end_ns[lane.waits], kind="stable")]
    if not len(rows):
        return None
    first = rows[np.minimum(calls.end_ns[rows].searchsorted(gaps.start_ns), len(rows) - 1)]
    held = (calls.end_ns[first] >= gaps.start_ns) & (calls.end_ns[first] <= gaps.end_ns)
    gaps, name = gaps.take(held), calls.name[first[held]]
    lost_ns = np.bincount(name, gaps.overlap_ns(timeline.pieces["sync"]))
    if not lost_ns.any() or not (call := _CALL.match(lane.trace.names[lost_ns.argmax()])):
        return None
    own = name == lost_ns.argmax()
    after_read_back = lane.to_host[lane.start_ns.searchsorted(gaps.end_ns[own]) - 1]
    return Wait(call[0], iterations and round(int(own.sum()) / iterations, 1), bool(after_read_back.mean() > 0.5))
