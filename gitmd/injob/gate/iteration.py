"""Finds the iteration boundary: the moment at which the program is again in one and the same place."""

from __future__ import annotations

import gc
import math
import os
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from types import FrameType

VISITS = 3
MAX_DEPTH = 64
MAX_PERIOD = 2000  # calls
MIN_ABSENCE = 100  # calls elsewhere, before a loop counts as left
_ROOT, _TRAMPOLINE = os.path.dirname(os.path.dirname(__file__)), "__gitm_"  # left out: they vary with the levers
STALL, MIN_STALL_S = 5.0, 0.04
MAX_UNEVEN_SHARE = 0.3  # of the time, in long gaps
MAX_PAUSE_SHARE = 0.6  # the same, between long bursts. The lever is on meanwhile, and has shortened only those.
MAX_BURST_S, MIN_SHARE_OF_CALLS = 0.05, 0.75
UNEVEN, SHORT_GAP_S = 3.0, 0.012  # a long gap is this many times the usual one, and at least this long


def place() -> int:
    """The program's whole call stack, since one helper may be reached from several lines of a loop."""
    frame: FrameType | None = sys._getframe()
    stack: list[tuple[int, int]] = []
    while frame and len(stack) < MAX_DEPTH:
        code = frame.f_code
        if not (code.co_filename.startswith(_ROOT) or (code.co_names[:1] and code.co_names[0].startswith(_TRAMPOLINE))):
            stack.append((id(code), frame.f_lineno))
        frame = frame.f_back
    return hash(tuple(stack))


def fitting(sizes: Sequence[int], least: int, tolerance: float) -> int:
    """The work, of at least `least`, that runs of whole iterations will hit within the tolerance wherever they begin.
    `sizes` are the last iterations': either they come round, or each must be a small part of a run."""
    for period in range(1, len(sizes) // 2 + 1):
        if sizes[period:] == sizes[:-period] and (cycle := sum(sizes[-period:])):
            return math.ceil(least / cycle) * cycle
    return max(least, math.ceil(max(sizes) / tolerance))


def has_stalled(ends: Sequence[float]) -> bool:
    """Whether one of the iterations that ended at these times took far longer than the others."""
    gaps = sorted(b - a for a, b in zip(ends, ends[1:]))
    return len(gaps) >= VISITS and gaps[-1] > max(STALL * gaps[len(gaps) // 2], MIN_STALL_S)


def full_collections() -> int:
    """How many full garbage collections there have been. One stops a large program for some tenths of a second."""
    return int(gc.get_stats()[-1]["collections"])


def _are_pauses_minor(places: Sequence[int], in_bursts: Iterable[int], passes: Collection[int]) -> bool:
    """Whether most calls come in the bursts, and so does each backward pass. A lever that speeds the bursts up may pay
    for that in a pass that follows them."""
    inner = [places[index] for index in in_bursts]
    return set(passes).intersection(places) <= set(inner) and len(inner) >= MIN_SHARE_OF_CALLS * len(places)


def boundary(visits: Sequence[tuple[int, float]], must_choose: bool, passes: Collection[int] = ()) -> Landmark | None:
    """From the places and times of a program's calls, finds two places that, one after the other, end an iteration:
    the commonest pair that comes evenly, or else the rarest. If that comes in bursts, a burst is one iteration,
    unless bursts are long and the program does little else. `passes` are the places at which backward passes end.
    None if a longer look may find a better one."""
    found: dict[tuple[int, int], list[tuple[int, float]]] = {}
    for index, ((before, _), (here, now)) in enumerate(zip(visits, visits[1:])):
        found.setdefault((before, here), []).append((index, now))
    ranked, places = [], [place for place, _ in visits]
    for pair, times in found.items():
        if len(times) >= VISITS:
            gaps = [b[1] - a[1] for a, b in zip(times, times[1:])]
            limit_s = max(UNEVEN * sorted(gaps)[len(gaps) // 2], SHORT_GAP_S)
            edges = [times[0][1] - visits[0][1], visits[-1][1] - times[-1][1]]
            long_s = sum(gap for gap in (*gaps, *edges) if gap > limit_s)
            uneven_share = long_s / (visits[-1][1] - visits[0][1])
            ends = [index for index, gap in enumerate(gaps) if gap > limit_s]
            # One burst alone may have been cut short by a hiccup of the host.
            bursts = {b - a for a, b in zip(ends, ends[1:])} if len(ends) >= VISITS else set()
            is_long = len(ends) > 1 and times[ends[1]][1] - times[ends[0]][1] > MAX_BURST_S
            inner = (at + 1 for a, b in zip(times, times[1:]) if b[1] - a[1] <= limit_s for at in range(a[0], b[0]))
            is_main_loop = is_long and uneven_share <= MAX_PAUSE_SHARE and _are_pauses_minor(places, inner, passes)
            is_even = is_main_loop or uneven_share <= MAX_UNEVEN_SHARE
            every = bursts.pop() if len(bursts) == 1 and not is_main_loop else 1
            calls = every * max(b[0] - a[0] for a, b in zip(times, times[1:]))
            ranked.append((is_even, len(times) if is_even else -len(times), *pair, calls, every))
    best = max(ranked, default=None)
    return Landmark(*best[2:]) if best and (best[0] or best[-1] > 1 or must_choose) else None


class Landmark:
    """The place in the program at which an iteration ends."""

    def __init__(self, before: int | None = None, place: int | None = None, period: int = 0, every: int = 1) -> None:
        """Without a `place`, it is the first that comes often enough. With `before`, it counts only after that one.
        `period` is the calls in an iteration, which comes to the place `every` times."""
        self._every, self._count = every, 0
        self._visits: Counter[int] = Counter()
        self._before, self._place, self._last = before, place, 0
        self._absence, self._patience = 0, VISITS * MAX_PERIOD if place is None else MIN_ABSENCE + 10 * period

    @property
    def is_lost(self) -> bool:
        """The loop has ended, or there is none."""
        return self._absence > self._patience

    def is_at(self, here: int) -> bool:
        if self._place is None:
            self._visits[here] += 1
            if self._visits[here] == VISITS:
                self._place, self._patience = here, MIN_ABSENCE + 10 * self._absence
        is_here, self._last = here == self._place and self._before in (None, self._last), here
        self._absence = 0 if is_here else self._absence + 1
        self._count += is_here
        return is_here and self._count % self._every == 0
