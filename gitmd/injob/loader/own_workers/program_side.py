"""The program's side of a DataLoader that has workers of its own.

It tells them which indices will come and whether the lever is on, and passes their reports to the gate.
"""

from __future__ import annotations

import functools
import math
import os
import sys
import time
import traceback
import weakref
from typing import Any, ClassVar

import torch

from ...gate.live_gate import LiveGate
from ...gate.patch import Patch
from ...shared import resource_limits
from ...torchutil import process_state
from ...torchutil.process_state import PASS
from .. import index_prediction
from ..feed import MAX_MISSES
from ..worker_pool import DEPTH
from . import idle_pools, worker_side
from .board import AHEAD, Board

MAX_OWN_WORKERS, MAX_PREFETCH = 64, 64
TIMED_ROUNDS, MIN_BUSY_SHARE = 4, 0.7  # workers that rest for more of the time are not what the program waits for
REPAYING_BATCHES = 8  # that each worker gets from its helpers, at most, before the first timing
SCREENING_BLOCKS = 12  # that the gate needs for its first result, with those that it discards after a switch
BACKOFF = 4  # each epoch that loses time multiplies the number of epochs that are then skipped by this

_Iterator = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
_START = _Iterator.__init__.__code__
# By queue. A board's slots must stay mapped while the queue may refer to them, even after the lever has closed.
_boards: weakref.WeakKeyDictionary[Any, Board] = weakref.WeakKeyDictionary()


def _hashes_by_identity(cls: Any) -> bool:
    return cls.__hash__ is object.__hash__


class History:
    """What one loader's earlier epochs have shown and left behind."""

    def __init__(self, pools: idle_pools.LoaderPools) -> None:
        self.pools, self.batches, self.busy_s = pools, 0, 0.0  # the time is a mean over the workers
        self._reports: Any = ()  # of the last iterator's workers
        self._pause, self._next_pause, self._had_pools = 0, 1, False

    def follow(self, reports: Any) -> None:
        self._reports = reports

    def is_worth_trying(self, has_pools: bool) -> bool:
        """Call it as each epoch starts. An epoch that lost time causes a pause, unless it left the first pools."""
        reports, self._reports = self._reports, ()
        self.busy_s += sum(report.busy_s / len(reports) for report in reports)
        if (saved_s := sum(report.saved_s for report in reports)) > 0:
            self._pause, self._next_pause = 0, 1
        elif saved_s < 0 and (self._had_pools or not has_pools):
            self._pause, self._next_pause = self._next_pause, BACKOFF * self._next_pause
        self._pause, self._had_pools = self._pause - 1, has_pools
        return self._pause < 0


class Link:
    """Between the gate and the workers of one iterator."""

    def __init__(self, gate: LiveGate, history: History, workers: int, prefetch: int, pins: bool) -> None:
        self.board, self._gate, self._prefetch = Board(workers, prefetch, pins), gate, prefetch
        self.history, self.board.header.earlier_s = history, history.busy_s
        history.follow(self.board.reports)
        self.idle: dict[int, idle_pools.IdlePool] = {}  # for the workers to inherit, by their numbers
        self.has_forked = False
        self._guess: index_prediction.Guess | None = None
        self._written = self._misses = self._served = self._one_offs = self._rounds = 0
        self._asked_at, self._timed, self._was_sped_up = -1, (time.perf_counter(), 0.0), False
        self._trial_batches = SCREENING_BLOCKS * self._block(resource_limits.cpus_each(workers))

    def _block(self, helpers: int) -> int:
        """The batches that are under way at once. The gate times no fewer."""
        return self.board.workers * max(self._prefetch, DEPTH * helpers)

    def forecast(self, sampler: Any, index: Any, number: int) -> None:
        """The sampler has just given `index` for this batch."""
        board = self.board
        if number == 1:
            board.clear()
            self._guess, self._misses = None, 0
        if self._misses > MAX_MISSES:
            return
        if self._guess and self._guess.follows(index):
            self._misses = 0
        else:
            self._misses, self._written = self._misses + 1, number - 1
            try:
                self._guess = index_prediction.Guess(sampler, index)
            except LookupError:
                self._guess = None
        board.header.last = number + self._guess.left if self._guess else 0
        while self._guess and self._written < number + AHEAD * board.workers:
            if not index_prediction.is_plain(coming := self._guess.ahead(self._written + 1 - number)):
                break
            self._written += 1
            board.write(self._written, coming)

    def _is_waited_for(self) -> bool:
        """Whether the workers hold the loop up. Rounds that a lever on trial has sped up do not count: it would be off
        while the loader is timed."""
        self._rounds += 1
        self._was_sped_up |= self._gate.is_sped_up_by_a_trial
        if self._rounds % TIMED_ROUNDS:
            return False
        then, busy_s = self._timed
        self._timed = time.perf_counter(), sum(report.busy_s for report in self.board.reports)
        were_busy = self._timed[1] - busy_s >= MIN_BUSY_SHARE * self.board.workers * (self._timed[0] - then)
        was_sped_up, self._was_sped_up = self._was_sped_up, False
        return were_busy and not was_sped_up

    def _can_reach_a_result(self, received: int) -> bool:
        """The job is expected to go on for the rest of this epoch, and for as long again as it has run."""
        return bool(self.history.batches + max(0, self.board.header.last - received) >= self._trial_batches)

    def ask(self, received: int) -> None:
        """Batches come in rounds, one from each worker, so only whole rounds are timed."""
        gate, board, order = self._gate, self.board, self._gate.order
        if received % board.workers or received == self._asked_at:
            return
        self._asked_at = received
        self.history.batches += board.workers if received else 0
        if not (gate.was_asked or (order and order.proved) or self._is_waited_for()):
            return
        gate.was_asked = True  # or the order would lapse while the attempt waits
        if not ((order and order.proved) or gate.is_kept or gate.holds_turn or self._can_reach_a_result(received)):
            board.header.is_on = False
            return
        self._pass_on(list(board.reports))
        board.header.is_on = gate.is_on(board.workers)
        board.header.can_afford, board.header.any_random = gate.can_afford, bool(order and order.any_random)

    def _pass_on(self, reports: list[Any]) -> None:
        gate = self._gate
        if self._asked_at and not any(report.busy_s for report in reports):
            gate.excuse = "the loader's workers are not forked from the program"
        elif excuse := max(report.excuse for report in reports):
            gate.excuse = excuse.decode(errors="replace")
        if any(report.differs for report in reports):
            gate.checked(self, math.inf)
        if (one_offs := sum(report.one_offs for report in reports)) != self._one_offs:
            with gate.one_off():
                self._one_offs = one_offs
        served = sum(report.served for report in reports)
        # Once told that the lever has acted, the gate switches it off for a baseline. Let the start be repaid first.
        is_repaid = sum(report.saved_s for report in reports) > 0 or served > REPAYING_BATCHES * len(reports)
        if served != self._served and (is_repaid or gate.is_timing or gate.is_kept):
            self._served = served
            gate.least_work = self._block(max(report.least_work for report in reports))
            gate.applied()


class OwnWorkers:
    store: ClassVar = idle_pools.Store()
    links: ClassVar[weakref.WeakKeyDictionary[Any, Link]] = weakref.WeakKeyDictionary()  # by iterator

    def __init__(self, gate: LiveGate) -> None:
        self._gate = gate
        self._histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()
        self.patches = [
            Patch(_Iterator, "__init__", [gate], self._start),
            Patch(_Iterator, "_next_index", [gate], self._next_index),
        ]

    def poll(self) -> None:
        self.store.receive()

    def close(self) -> None:
        self.store.close()
        for link in list(self.links.values()):
            link.board.header.is_on = False
        self.links.clear()

    def _start(self, _: Any, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        if type(iterator) is not _Iterator or len(args) != 1 or not _hashes_by_identity(type(args[0])):
            return PASS
        [loader] = args
        workers, prefetch = loader.num_workers, loader.prefetch_factor
        if not (
            loader._dataset_kind == torch.utils.data._DatasetKind.Map
            and loader.in_order
            and (type(workers), type(prefetch)) == (int, int)
            and 0 < workers <= MAX_OWN_WORKERS
            and 0 < prefetch <= MAX_PREFETCH
            and resource_limits.cpus_each(workers) > 1
        ):
            return PASS
        if not (history := self._histories.get(loader)):
            history = self._histories[loader] = History(self.store.add_loader())
        idle = self.store.take(history.pools)
        if history.is_worth_trying(bool(idle)):
            pins = bool(loader.pin_memory) and torch.cuda.is_available()
            link = self.links[iterator] = Link(self._gate, history, workers, prefetch, pins)
            link.idle = idle
        return PASS

    def _next_index(self, original: Any, iterator: Any) -> Any:
        if type(iterator) is not _Iterator or not (link := self.links.get(iterator)):
            return PASS
        if not link.has_forked:
            link.has_forked, link.idle = True, {}
            _boards[iterator._worker_result_queue] = link.board
        if not self._gate.is_wanted:
            link.board.header.is_on = False
            return PASS
        link.ask(iterator._num_yielded)
        index = process_state.as_program(original, iterator)
        try:  # the sampler has moved on, and must not be asked again
            if index_prediction.is_plain(index):
                link.forecast(iterator._sampler_iter, index, iterator._send_idx + 1)
        except Exception as error:
            if not process_state.is_ours(error):
                raise
            self._gate.refuse("failed", process_state.describe(error))
        return index


def _after_fork() -> None:
    links, idle = dict(OwnWorkers.links), None
    OwnWorkers.links.clear()
    starts = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is _START)
    if links and (frame := next(starts, None)) and (iterator := frame.f_locals["self"]) in links:
        link = links[iterator]
        # A sampler may fork too, before or after the workers.
        if hasattr(iterator, "_workers") and (number := len(iterator._workers)) < link.board.workers:
            idle, leave = (
                link.idle.get(number),
                functools.partial(OwnWorkers.store.send, link.history.pools.number, number),
            )
            worker_side.install(link.board, number, idle, None if iterator._persistent_workers else leave)
    OwnWorkers.store.close_in_child(idle)


os.register_at_fork(after_in_child=_after_fork)
