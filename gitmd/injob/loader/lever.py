"""Stands in front of a DataLoader's fetches. The program's own sampler still says which batch is next."""

from __future__ import annotations

import functools
import sys
import threading
import time
import weakref
from typing import Any

import torch

from ..gate.lever import LeverProtocol
from ..gate.live_gate import LiveGate
from ..gate.patch import Patch
from ..shared.resource_limits import MAX_LOADERS
from ..torchutil import process_state
from ..torchutil.process_state import PASS
from . import index_prediction
from .feed import Feed
from .own_workers.program_side import OwnWorkers

PATIENCE = 100  # batches in which to learn, and for the workers to start
TIMED_BATCHES = 5
MIN_SHARE = 0.2  # of an iteration that fetching must take, for this lever to be tried first
REPAYING_S = 0.5  # of fetching, past or foreseen, before a loader other than the first gets workers

_data = torch.utils.data


def _end_epoch(reference: weakref.ref[Feed], _: object) -> None:
    is_safe = threading.current_thread() is threading.main_thread() and not process_state.State.is_inside
    if is_safe and (feed := reference()):
        feed.release_objects()


class Lever(LeverProtocol):
    def __init__(self, gate: LiveGate) -> None:
        self._gate, self._min_fetching_s = gate, 0.0
        self._timed: list[tuple[float, float]] = []  # when each of the first fetches began and ended
        gate.washes_out, gate.is_the_loader, gate.patience = True, True, PATIENCE
        self._feeds: dict[int, tuple[Feed, object]] = {}  # by sampler, which lives as long as its loader
        self._epochs: dict[int, object] = {}  # by sampler: a weak reference to its iterator, which reports its end
        self._own = OwnWorkers(gate)
        self.patches = [Patch(_data._utils.fetch._MapDatasetFetcher, "fetch", [gate], self._fetch), *self._own.patches]

    def poll(self) -> None:
        self._own.poll()

    def close(self) -> None:
        self._feeds.clear()
        self._epochs.clear()
        self._own.close()

    def _fetch(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._gate.is_wanted:
            return PASS
        iterator: Any = sys._getframe(2).f_locals.get("self")
        if kwargs or not issubclass(type(iterator), _data.dataloader._SingleProcessDataLoaderIter):
            return PASS
        fetcher, index = args
        if not self._gate.is_on(1):
            for each, _ in list(self._feeds.values()):
                each.rest()
            return PASS
        if not index_prediction.is_plain(index) or not process_state.is_plain() or torch.is_autocast_enabled("cpu"):
            self._gate.excuse = index_prediction.NOT_PLAIN
            return PASS
        if not self._gate.is_kept and len(self._timed) < TIMED_BATCHES:
            return self._time_fetch(original, fetcher, index)
        if not (feed := self._feed(iterator._index_sampler, fetcher, original)):
            return PASS
        self._epochs[id(iterator._index_sampler)] = weakref.ref(
            iterator, functools.partial(_end_epoch, weakref.ref(feed))
        )
        process_state.State.is_inside = True  # other levers, and this one for a loader inside the dataset, stay out
        try:
            batch = feed.fetch(index, functools.partial(index_prediction.Guess, iterator._sampler_iter))
            if feed.is_at_the_end:
                feed.release_objects()
            return batch
        finally:
            process_state.State.is_inside = False

    def _time_fetch(self, original: Any, fetcher: Any, index: Any) -> Any:
        """Forking uses up most of the time that a young job may lose to trials. So other levers go first if fetching
        is a small part of an iteration."""
        started = time.perf_counter()
        batch = process_state.as_program(original, fetcher, index)
        self._timed.append((started, time.perf_counter()))
        if len(self._timed) == TIMED_BATCHES:
            fetching_s = sum(end - start for start, end in self._timed[1:])
            if fetching_s < MIN_SHARE * (self._timed[-1][1] - self._timed[0][1]):
                self._gate.gives_way()
        return batch

    def _feed(self, sampler: Any, fetcher: Any, original: Any) -> Feed | None:
        feeds, epochs, key = self._feeds, self._epochs, id(sampler)
        feed, _ = feeds.get(key, (None, None))
        if feed and feed.serves(fetcher):
            return feed
        if not type(sampler).__weakrefoffset__ or (not feed and len(feeds) >= MAX_LOADERS):
            return None
        feed, self._min_fetching_s = Feed(self._gate, fetcher, original, self._min_fetching_s), REPAYING_S
        feeds[key] = feed, weakref.ref(sampler, lambda _: (feeds.pop(key, None), epochs.pop(key, None)))
        return feed
