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


class Landmark:
    def __init__(self) -> None:
        self._visits: Counter[int] = Counter()
        self._place: int | None = None
        self._absence, self._patience = 0, VISITS * MAX_PERIOD

    @property
    def is_lost(self) -> bool:
        """The loop has ended, or there is none."""
        return self._absence > self._patience

    def is_at(self, here: int) -> bool:
        if self._place is None:
            self._visits[here] += 1
            if self._visits[here] == VISITS:
                self._place, self._patience = here, MIN_ABSENCE + 10 * self._absence
        self._absence = 0 if here == self._place else self._absence + 1
        return here == self._place
