"""Which lever may be tried now: one at a time, and only while trying has cost the process next to nothing."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import NamedTuple

from ..shared.spool_link import Order

GRACE_S = 1.0  # beyond the budget, for a lever that has already begun
PATIENCE_S = 1.0  # without a call, after which a lever loses its turn or its place in the queue
NOTICE_S = 0.03  # for which a lever waits, so that the others can ask for the turn too
MAX_TAKEOVERS = 2  # a lever may need seconds to find where it applies, but must not keep interrupting the others


class Supply(NamedTuple):
    """A loader's workers deliver in rounds, one batch each, and keep some batches in store."""

    workers: int = 1
    stored: int = 0


class Turns:
    def __init__(self, clock: Callable[[], float], started: float) -> None:
        self.clock, self._started = clock, started
        self.holder: object = None
        self.supply: Callable[[], Supply] = Supply
        self.order: list[object] = []  # of all gates, in which they are tried
        self.most_promising: object = None  # which may begin although a lever before it has lost some time
        self._asked: dict[object, tuple[float, float, int]] = {}  # when it first and last asked; its earlier attempts
        self.lost_s = self.saved_s = 0.0
        self.idle_s = 0.0  # for which a server has waited for requests
        self.one_offs = 0  # checks and set-ups of all levers, so far
        self._seen, self._patience_s = started, PATIENCE_S
        self._holder_rank, self._takeovers = (0, 0), collections.Counter[object]()

    def busy_clock(self) -> float:
        return self.clock() - self.idle_s

    def can_afford(self, order: Order, grace_s: float = GRACE_S) -> bool:
        """What kept levers have saved may be spent again."""
        return self.lost_s <= min(order.budget_s, grace_s + order.share * (self.clock() - self._started) + self.saved_s)

    def _is_next(self, gate: object, attempts: int, now: float) -> bool:
        """Whether this lever is next: of those that are asking, the least tried, and then the first in `order`."""
        since = self._asked[gate][0] if gate in self._asked else now
        self._asked[gate] = since, now, attempts
        asked = self._asked.copy()  # another lever may be called on another thread
        asking = [each for each in self.order if each in asked and now - asked[each][1] < self._patience_s]
        return now - since >= NOTICE_S and min(asking, key=lambda each: asked[each][2], default=None) is gate

    def _rank(self, gate: object, order: Order) -> tuple[int, int]:
        return order.attempts, self.order.index(gate)

    def is_taken(self, gate: object, order: Order) -> bool:
        """Whether another lever has the turn, and will not give way to this one."""
        now = self.clock()
        outranks = self._takeovers[gate] < MAX_TAKEOVERS and self._rank(gate, order) < self._holder_rank
        return self.holder not in (None, gate) and now - self._seen < self._patience_s and not outranks

    def take(self, gate: object, order: Order) -> bool:
        """A holder loses its turn when the program no longer calls it, or when a more promising lever asks."""
        now = self.clock()
        if self.holder is not gate:
            if not self._is_next(gate, order.attempts, now):
                return False
            if self.is_taken(gate, order):
                return False
            is_holder_busy = now - self._seen < self._patience_s
            has_grace = gate is self.most_promising or self._rank(gate, order) < self._holder_rank
            if not self.can_afford(order, GRACE_S if has_grace else 0):
                return False
            self._patience_s *= 2 if self.holder and not is_holder_busy else 1
            self._takeovers[gate] += bool(self.holder and is_holder_busy)
            self.holder, self._holder_rank = gate, self._rank(gate, order)
            del self._asked[gate]
        self._seen = now
        return True

    def release(self, gate: object) -> None:
        self._asked.pop(gate, None)
        if self.holder is gate:
            self.holder = None
