"""Ranks that run in lockstep switch levers at agreed steps, since one slow rank hides the others' gain.

A step is the count of collectives so far, which every rank knows. The first rank times, and publishes a plan for each
lever in the process group's store: on, off, or alternating in slots of equal length from a step to come.
"""

from __future__ import annotations

import json
import math
import sys
from typing import Any

KEY = "gitm/plans"
NOTICE_S = 1.0  # four times as long as the other ranks take to hear
SLOT_BLOCKS = 4


def _group() -> Any:
    """The default process group, if it has several ranks."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    group = c10d and c10d.GroupMember.WORLD
    return group if group and group.size() > 1 else None


class Ranks:
    def __init__(self) -> None:
        self.plans: dict[str, Any] = {}
        self.is_follower = self.are_several = False
        self._told, self._last_step = "{}", 0

    def step(self) -> int:
        try:
            return int(_group()._get_sequence_number_for_group()) if self.are_several else 0
        except (AttributeError, RuntimeError):  # the group is gone, or its back end does not count
            return 0

    def exchange(self) -> None:
        """From the runtime's own thread, and only while collectives show that the store's host is alive."""
        group = _group()
        self.are_several |= group is not None
        last, self._last_step = self._last_step, self.step()
        if group is None:
            return
        self.is_follower = group.rank() > 0
        if self._last_step > last:
            store = sys.modules["torch.distributed.distributed_c10d"]._get_default_store()
            if self.is_follower and store.check([KEY]):
                self.plans = json.loads(store.get(KEY))
            elif not self.is_follower and (text := json.dumps(dict(self.plans))) != self._told:
                store.set(KEY, text)
                self._told = text

    def follows(self, lever: str) -> bool:
        return self.is_follower and lever in self.plans

    def announce(self, lever: str, on: bool) -> None:
        if not self.is_follower:
            self.plans[lever] = on

    def alternate(self, lever: str, steps: int, seconds: float) -> None:
        """From what one block took. Ranks with no collectives between them need no agreement."""
        if steps > 0:
            self.plans[lever] = [self.step() + math.ceil(NOTICE_S / seconds) * steps, SLOT_BLOCKS * steps]

    def _slot(self, lever: str) -> float | None:
        plan = self.plans.get(lever)
        return (self.step() - plan[0]) / plan[1] if isinstance(plan, list) else None

    def is_on(self, lever: str) -> bool:
        slot = self._slot(lever)
        return self.plans.get(lever) is True if slot is None else slot >= 0 and int(slot) % 2 == 0

    def begins(self, lever: str, on: bool) -> bool:
        """Whether a block in this state fits in the present slot."""
        slot = self._slot(lever)
        return slot is None or (self.is_on(lever) == on and slot % 1 <= 1.5 / SLOT_BLOCKS)

    def still(self, lever: str, on: bool) -> bool:
        return self._slot(lever) is None or self.is_on(lever) == on
