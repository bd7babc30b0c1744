"""Finds the iteration boundary: the moment at which the program is again in one and the same place."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Sequence
from types import FrameType

VISITS = 3
MAX_DEPTH = 64
MAX_PERIOD = 2000  # calls
MIN_ABSENCE = 100
UNEVEN, SHORT_GAP_S = 3.0, 0.015  # a gap this many times the usual one, unless it is shorter than this


def place() -> int:
    """The whole call stack, since one helper may be reached from several lines of a loop."""
    frame: FrameType | None = sys._getframe()
    stack: list[tuple[int, int]] = []
    while frame and len(stack) < MAX_DEPTH:
        stack.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return hash(tuple(stack))


def fitting(sizes: Sequence[int], least: int, tolerance: float) -> int:
    """The work, of at least `least`, that runs of whole iterations will hit within the tolerance wherever they begin.
    `sizes` are the last iterations': either they come round, or each must be a small part of a run."""
    for period in range(1, len(sizes) // 2 + 1):
        if sizes[period:] == sizes[:-period] and (cycle := sum(sizes[-period:])):
            return math.ceil(least / cycle) * cycle
    return max(least, math.ceil(max(sizes) / tolerance))


def boundary(visits: Sequence[tuple[int, float]]) -> tuple[int, int, int] | None:
    """From the places and times of a program's calls: the two places, one after the other, that end an iteration, and
    the most calls between two such ends. That is the commonest pair that comes evenly, or else the rarest."""
    found: dict[tuple[int, int], list[tuple[int, float]]] = {}
    for index, ((before, _), (here, now)) in enumerate(zip(visits, visits[1:])):
        found.setdefault((before, here), []).append((index, now))
    best = None
    for pair, times in found.items():
        if len(times) >= VISITS:
            gaps = sorted(b[1] - a[1] for a, b in zip(times, times[1:]))
            longest_s = max(gaps[-1], times[0][1] - visits[0][1], visits[-1][1] - times[-1][1])
            is_even = longest_s <= max(UNEVEN * gaps[len(gaps) // 2], SHORT_GAP_S)
            calls = max(b[0] - a[0] for a, b in zip(times, times[1:]))
            rank = (is_even, len(times) if is_even else -len(times), pair, calls)
            best = max(best, rank) if best else rank
    return best and (*best[2], best[3])


class Landmark:
    def __init__(self, before: int | None = None, place: int | None = None, period: int = 0) -> None:
        """Without a `place`, it is the first that comes often enough. With `before`, it counts only after that one."""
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
        return is_here
