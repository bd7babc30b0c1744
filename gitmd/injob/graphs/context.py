"""What all regions of one process share: the card, the gates, and the limits on time and memory."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from ..gate.live_gate import LiveGate
from ..purity.arguments import Arguments
from ..threads import hold
from ..torchutil import process_state
from ..torchutil.weak_set import WeakSet
from . import fused_attention
from .capture import capture_pool
from .gradients.accumulators import Accumulators
from .gradients.recomputation import Awaiting

MISSED = object()
"""The program's code must run, and the regions inside it may be replayed."""
FULL_S = 1.0  # before asking a full card again, which would otherwise be done at every call
ROOMY_S = 0.2
MAX_PINNED_SHARE = 0.02  # of the card, for what the allocator cannot take back
HOLD_PAUSE_S = 1.0  # at most, after the other threads could not be held


class Pinning(Protocol):
    pinned_bytes: int


class Context:
    def __init__(self, gates: Sequence[LiveGate]) -> None:
        self.gates, self.graphs = gates, gates[0]
        self.on: list[LiveGate] = []  # for the call that is running
        self.pinning: WeakSet[Pinning] = WeakSet()
        self.backward_passes = self.replays = 0
        self.differentiates_twice = self.has_hooks_on_nodes = False
        self.accumulators = Accumulators()
        self.recomputations = Awaiting()
        self.calls: list[int] | None = None  # of regions and long methods, for as long as a survey wants to know
        self._room, self._room_until = True, 0.0
        self._holds_from, self._failed_holds = 0.0, 0

    @functools.cached_property
    def card(self) -> capture_pool.Card:
        found = capture_pool.Card()
        if any(gate.lever == "fused-attention" and gate.is_wanted for gate in self.gates):
            fused_attention.settle(found.device)
        return found

    @property
    def gate(self) -> LiveGate:
        """The one on whose account time is being spent."""
        return self.on[-1] if self.on else self.graphs

    @contextlib.contextmanager
    def one_off(self) -> Iterator[Callable[[], None]]:
        """As the gate's, and out of a survey's sight."""
        with process_state.unprofiled(), self.gate.one_off() as stop_charging:
            yield stop_charging

    def hold_others(self, arguments: Arguments) -> bool:
        """Before a call is learnt from or checked, until it returns. False if the other threads cannot be held now."""
        if not hold.is_needed():
            return True
        if time.monotonic() < self._holds_from:
            return False
        with self.one_off():
            is_held = hold.begin({*map(id, arguments.tables), *map(id, arguments.containers)})
        self._holds_from = 0.0 if is_held else time.monotonic() + HOLD_PAUSE_S * min(1.0, self._failed_holds / 4)
        self._failed_holds = 0 if is_held else self._failed_holds + 1
        return is_held

    def pinned_share(self) -> float:
        """Of the card, which the allocator cannot take back. In a threaded program, that is all of the graphs' pool."""
        pool_bytes = self.card.shared_bytes if process_state.State.is_threaded else 0
        return float((sum(each.pinned_bytes for each in self.pinning) + pool_bytes) / self.card.total_bytes)

    @property
    def may_skip_recomputation(self) -> bool:
        return bool((order := self.gate.order) and order.keeps_activations)

    def has_room(self) -> bool:
        if (now := time.monotonic()) >= self._room_until:
            limit = MAX_PINNED_SHARE / (2 if process_state.State.is_threaded else 1)  # a pool grows in large steps
            self._room = self.pinned_share() < limit and self.card.has_room()
            self._room_until = now + (ROOMY_S if self._room else FULL_S)
            for gate in () if self._room else self.gates:
                gate.lacks_memory()
        return self._room
