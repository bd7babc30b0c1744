"""Worker processes for a DataLoader that has none. The program's own sampler still says which batch is next."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import sys
import time
import weakref
from typing import Any

import torch

from ..gate.lever import LeverProtocol
from ..gate.live_gate import LiveGate
from ..gate.patch import Patch
from ..torchutil import process_state
from ..torchutil.process_state import PASS, Unfit
from . import index_prediction, random_streams
from .batch_codec import Packed
from .fetch_purity import Reads, Snapshot
from .worker import NEW, Lesson, check_ownership
from .worker_pool import Crew

MAX_LOADERS = 4
MIN_AHEAD = 3  # batches left in the epoch, for set-up to be worth it
MAX_LESSONS = 6
MAX_MISSES = 3  # wrong guesses in a row; two fall at each epoch's end
PATIENCE = 100  # batches in which to learn, and for the workers to start
WEIGHED_BATCHES, MIN_SHARE = 5, 0.2  # of an iteration, for fetching to be tried before anything else
REPAID_BATCHES = 32
REPAYING_S = 0.5  # of fetching, past or foreseen, before a loader other than the first gets workers
MAX_LOSS_S, SLOW_PAUSE = 0.25, 4096

_data = torch.utils.data


class Feed:
    """One loader, across its epochs. Its fetches are followed until one shows nothing new and changes nothing."""

    def __init__(self, gate: LiveGate, fetcher: Any, original: Any, owed_s: float) -> None:
        self.fetcher, self._owed_s = copy.copy(fetcher), owed_s
        self._gate, self._fetch = gate, functools.partial(original, self.fetcher)
        self.crew: Crew | None = None
        self._seen: Reads | None = None
        self._snapshot: Snapshot | None = None
        self._guess: index_prediction.Guess | None = None
        self._draws, self._follows_a_lesson, self._is_uneven = random_streams.Draws(), False, False
        self._kind, self._reason = object(), ""
        self._lessons = self._served = self._pause = self._setbacks = self._misses = 0
        self._fetch_s = self._saved_s = 0.0

    def fetch(self, iterator: Any, index: Any) -> Any:
        follows_a_lesson, self._follows_a_lesson = self._follows_a_lesson, False
        if self._pause:
            self._pause -= 1
            return PASS
        try:
            guess = self._follow(iterator, index)
            batch = self._take(self.crew, index) if self.crew and self.crew.is_ready() else PASS
            if batch is not PASS or self.crew or self._pause or not guess:
                return batch
            if index_prediction.is_plain(guess.ahead(MIN_AHEAD)) and self._gate.can_afford and Reads.can_follow():
                with self._gate.one_off():
                    return self._learn(guess, index, follows_a_lesson and not self._misses)
            return PASS
        except BaseException:  # perhaps a signal handler's, half-way through an exchange
            self.crew = self._snapshot = None
            raise

    def _follow(self, iterator: Any, index: Any) -> index_prediction.Guess | None:
        if self._guess and self._guess.follows(index):
            self._misses = 0
            return self._guess
        self._misses += 1
        try:
            self._guess = index_prediction.Guess(iterator, index)
        except LookupError:
            self._guess = None
        if self._misses > MAX_MISSES:
            self._stand_back("is read in an order that cannot be foreseen")
        return self._guess

    def _stand_back(self, reason: object, least: int = 0) -> None:
        """For twice as many batches each time, or four times if nothing is new, unless the workers had paid."""
        self._gate.excuse = f"the dataset or collate_fn {reason}"
        is_same, self._reason = not self._served and str(reason) == self._reason != NEW, str(reason)
        self._setbacks = 0 if self._served >= REPAID_BATCHES and not least else self._setbacks + 1 + is_same
        is_lesson = str(reason) == NEW and self._setbacks < MAX_LESSONS
        self._pause = 0 if is_lesson else max(least, 1) * 2**self._setbacks // 2
        self.crew = self._snapshot = None
        self._is_uneven |= str(reason) == random_streams.UNEVEN
        self._draws = random_streams.Draws(self._draws.generators if is_lesson else ())
        self._served = self._lessons = self._misses = 0

    def _take(self, crew: Crew, index: Any) -> Any:
        gate, batch, started = self._gate, PASS, time.perf_counter()
        is_due = gate.is_due(self._kind) and crew.has_ordered(index)
        with gate.one_off() if is_due else contextlib.nullcontext():
            try:
                now = end = random_streams.states(crew.draws.generators)
                if not crew.has_ordered(index):
                    crew.restart(now, index if self._guess else None)
                if crew.has_ordered(index):
                    batch, end = crew.take(now)
                if self._guess:
                    crew.order(self._guess)
            except Unfit as reason:
                self._stand_back(reason)
                return PASS
            if batch is not PASS and is_due:
                return self._check(batch, end, index)
        if end != now:
            random_streams.set_states(crew.draws.generators, end)
        self._saved_s += (batch is not PASS) * self._fetch_s - (time.perf_counter() - started)
        if batch is not PASS:
            self._served += 1
            gate.applied()
        if self._saved_s < -MAX_LOSS_S - 10 * self._fetch_s:  # the gate may have timed another loader
            self._stand_back("is fetched no faster by workers", SLOW_PAUSE)
        return batch

    def _check(self, batch: Any, end: random_streams.States, index: Any) -> Any:
        started = time.perf_counter()
        theirs = process_state.as_program(self._fetch, index)
        self._fetch_s, self._saved_s = time.perf_counter() - started, 0.0
        try:
            is_same = Packed(batch).contents() == Packed(theirs).contents()
            is_same &= end == random_streams.states(self._draws.generators)
            self._gate.checked(self._kind, None if is_same else math.inf)
        except Exception as error:
            self._absorb(error)
        return theirs

    def _absorb(self, error: Exception) -> None:
        """Once the program's fetch has run, it must not run again."""
        if not process_state.is_ours(error):
            raise error
        self._stand_back(process_state.describe(error))

    def _learn(self, guess: index_prediction.Guess, index: Any, follows_a_lesson: bool) -> Any:
        shared, start = random_streams.shared_generators(), random_streams.states(self._draws.generators)
        seen, before, started = Reads(self._seen), random_streams.states(shared), time.perf_counter()
        with seen.following():
            batch = process_state.as_program(self._fetch, index)
        fetch_s = time.perf_counter() - started
        try:
            if seen.obstacle:
                raise Unfit(seen.obstacle)
            self._draws.note(start, follows_a_lesson)
            drawn = (each for each, was, now in zip(shared, before, random_streams.states(shared)) if was != now)
            self._draws, self._follows_a_lesson = self._draws.including(drawn), True
            if self._snapshot and not self._snapshot.holds():
                raise Unfit("changes state, or reads state that the program keeps changing")
            owed, self._owed_s = int(self._owed_s / fetch_s), 0.0
            if not index_prediction.is_plain(guess.ahead(owed)):
                self._pause = owed
            elif self._snapshot and self._seen and self._seen.covers(seen):
                if self._draws.is_learnt:
                    self._hire(
                        Lesson(self._fetch, seen, self._snapshot, self._draws), Packed(batch), fetch_s, guess, start
                    )
            elif (lessons := self._lessons + 1) > MAX_LESSONS:
                raise Unfit(NEW)
            else:
                self._snapshot = Snapshot(self.fetcher, seen)
                self._seen, self._lessons = seen, lessons
                self._draws = self._draws.including(self._snapshot.generators)
        except Exception as error:
            self._absorb(error)
        return batch

    def _hire(
        self, lesson: Lesson, batch: Packed, fetch_s: float, guess: index_prediction.Guess, start: random_streams.States
    ) -> None:
        check_ownership(batch, lesson.snapshot)
        if any(isinstance(each, torch.Tensor) and (each.is_pinned() or each.is_shared()) for each in batch.arrays):
            raise Unfit("gives pinned or shared tensors")
        lesson.draws.plan(self._is_uneven and bool(lesson.draws.generators))
        self.crew = Crew(lesson, batch.length + len(batch.text), fetch_s)
        self._kind, self._saved_s = object(), 0.0
        self._gate.least_work = self.crew.count  # batches come in bursts, one from each worker
        self.crew.restart(start)
        self.crew.order(guess)


class Lever(LeverProtocol):
    def __init__(self, gate: LiveGate) -> None:
        self._gate, self._owed_s = gate, 0.0
        self._weighed: list[tuple[float, float]] = []  # when each of the first fetches began and ended
        gate.washes_out, gate.patience = True, PATIENCE
        self._feeds: dict[int, tuple[Feed, object]] = {}  # by sampler, which lives as long as its loader
        self.patches = [Patch(_data._utils.fetch._MapDatasetFetcher, "fetch", [gate], self._fetch)]

    def close(self) -> None:
        self._feeds.clear()

    def _fetch(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        iterator: Any = sys._getframe(2).f_locals.get("self")
        if kwargs or not issubclass(type(iterator), _data.dataloader._SingleProcessDataLoaderIter):
            return PASS
        fetcher, index = args
        if not self._gate.is_on(1):
            for each, _ in list(self._feeds.values()):
                if each.crew:
                    each.crew.rest()
            return PASS
        if not index_prediction.is_plain(index) or not process_state.is_plain() or torch.is_autocast_enabled("cpu"):
            self._gate.excuse = "the indices are not plain integers, or a mode of PyTorch's is at work"
            return PASS
        if not self._gate.is_kept and len(self._weighed) < WEIGHED_BATCHES:
            return self._weigh(original, fetcher, index)
        if not (feed := self._feed(iterator._index_sampler, fetcher, original)):
            return PASS
        process_state.State.is_inside = True  # a loader inside a dataset, and other levers
        try:
            return feed.fetch(iterator._sampler_iter, index)
        finally:
            process_state.State.is_inside = False

    def _weigh(self, original: Any, fetcher: Any, index: Any) -> Any:
        """Forking costs most of what a young job may lose, so it is not spent on a small part of an iteration."""
        started = time.perf_counter()
        batch = process_state.as_program(original, fetcher, index)
        self._weighed.append((started, time.perf_counter()))
        if len(self._weighed) == WEIGHED_BATCHES:
            fetching_s = sum(end - start for start, end in self._weighed[1:])
            if fetching_s < MIN_SHARE * (self._weighed[-1][1] - self._weighed[0][1]):
                self._gate.gives_way()
        return batch

    def _feed(self, sampler: Any, fetcher: Any, original: Any) -> Feed | None:
        feeds, key = self._feeds, id(sampler)
        feed, _ = feeds.get(key, (None, None))
        if feed and list(map(id, vars(feed.fetcher).values())) == list(map(id, vars(fetcher).values())):
            return feed
        if not type(sampler).__weakrefoffset__ or (not feed and len(feeds) >= MAX_LOADERS):
            return None
        feed, self._owed_s = Feed(self._gate, fetcher, original, self._owed_s), REPAYING_S
        feeds[key] = feed, weakref.ref(sampler, lambda _: feeds.pop(key, None))
        return feed
