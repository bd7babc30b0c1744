"""Estimates whether another graph will repay the time that it takes to build. It is arithmetic on one region's calls.

A kind of call is an outline, which is all that its arguments show but their tensors' layouts, and those layouts.
"""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass

EARLY_KINDS = 8  # of one outline, which get a graph when they first come
MAX_EARLY_OUTLINES = 2  # new ones in a row
MIN_KINDS_TO_FORESEE = 16
MIN_STREAK = 4  # which shows that the program goes through its kinds again, and has not just met one by chance
MAX_VISITED = 8192
MAX_INVESTMENT_S = 20.0
CHEAP_BUILD_S = 0.4
BACKWARD_COST, FOLLOWING_COST = 2, 6  # roughly, in calls
SAVED_SHARE = 0.5  # of a call's time, which each replay is taken to have saved and may spend again


@dataclass
class _Kinds:
    seen: int = 0
    repeated: int = 0
    streak: int = 0  # visits in a row of kinds that had come before


class Payback:
    def __init__(self) -> None:
        self.calls = 0
        self.first_s = 0.0  # of the first call, which was followed
        self.eager_s, self._eager_calls = 0.0, 0  # of the calls that ran as written
        self.new_outlines = 0  # in a row
        self._build_s = math.inf  # the least that a graph has cost
        self._visits: collections.Counter[int] = collections.Counter()  # of each kind, up to its first replay
        self._kinds: dict[int, _Kinds] = {}  # by outline

    def note_eager_call(self, seconds: float) -> None:
        self.eager_s, self._eager_calls = self.eager_s + seconds, self._eager_calls + 1

    def note_build(self, seconds: float) -> None:
        self._build_s = min(self._build_s, seconds)

    @property
    def _usual_s(self) -> float:
        """Of a call that runs as written."""
        return self.eager_s / self._eager_calls if self._eager_calls else self.first_s / FOLLOWING_COST

    def credit_s(self, replays: int, is_proved: bool) -> float:
        """What the lever may have cost so far. On trial, a region that is called often may cost more before it pays."""
        invested_s = MAX_INVESTMENT_S if is_proved else min(MAX_INVESTMENT_S, 1 + 2 * self._usual_s * self.calls)
        return invested_s + SAVED_SHARE * self._usual_s * replays

    def note_visit(self, outline: int, kind: int) -> None:
        """Of a call that has no graph, or that is its graph's first replay."""
        if len(self._visits) > MAX_VISITED:
            self._visits.clear()
            self._kinds.clear()
        self.new_outlines = 0 if outline in self._kinds else self.new_outlines + 1
        self._visits[kind] += 1
        kinds = self._kinds.setdefault(outline, _Kinds())
        kinds.seen += self._visits[kind] == 1
        kinds.repeated += self._visits[kind] == 2
        kinds.streak = kinds.streak + 1 if self._visits[kind] > 1 else 0

    def visit(self, outline: int, kind: int, has_gradients: bool) -> bool:
        """Notes a call that has no graph, and returns whether to build one now."""
        self.note_visit(outline, kind)
        visits, kinds = self._visits[kind], self._kinds[outline]
        is_early = kinds.seen <= EARLY_KINDS and self.new_outlines <= MAX_EARLY_OUTLINES
        do_most_repeat = MIN_KINDS_TO_FORESEE <= kinds.seen <= 2 * kinds.repeated
        comes_again = visits > 1 and (kinds.seen < MIN_KINDS_TO_FORESEE or kinds.streak >= MIN_STREAK)
        is_likely = is_early or do_most_repeat or comes_again
        return (self._is_cheap and is_likely) or self._has_earned(visits, has_gradients)

    @property
    def _is_cheap(self) -> bool:
        return not CHEAP_BUILD_S < self._build_s < math.inf

    def will_soon_build(self, kind: int) -> bool:
        """Whether this kind has come again, and its graph is cheap."""
        return self._is_cheap and self._visits[kind] > 1

    def _has_earned(self, visits: int, has_gradients: bool) -> bool:
        """Whether a kind has run as written for as long as its graph would take to build. One that waits for this never
        costs much more than twice what it would if the rest of the job were known."""
        build_s = FOLLOWING_COST * self._usual_s if self._build_s == math.inf else self._build_s
        return visits > 1 and visits * self._usual_s * (1 + BACKWARD_COST * has_gradients) >= build_s
