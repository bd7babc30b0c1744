"""Learns one loader's fetch, forks workers for it, and takes their batches in place of the program's own."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ..purity import program_lines
from ..shared.spool_link import Order
from ..torchutil import process_state
from ..torchutil.process_state import PASS, Unfit
from . import fetch_warnings, random_streams
from .batch_codec import Compared, Packed
from .fence import NEW
from .fetch_purity import Reads, Snapshot
from .index_prediction import UNFORESEEN, Forecast
from .row_tracking import MISUSE
from .snapshot_summary import Summary
from .worker import Lesson, check_ownership
from .worker_pool import CHANGED, Pool, start_pool

MIN_AHEAD = 3  # batches left in the epoch, for set-up to be worth it
MAX_LESSONS = 6  # a lesson is a fetch in this process that is traced line by line
SLOW_LESSON_S = 0.25  # for a slower fetch, a needless fork costs less than tracing a second one
MAX_MISSES = 3  # wrong guesses in a row; each epoch's end causes two
REPAID_BATCHES = 32
MAX_LOSS_S, SLOW_PAUSE = 0.25, 4096


class Gate(Protocol):
    """The part of the live gate that a feed uses."""

    excuse: str
    least_work: int
    order: Order | None

    @property
    def can_afford(self) -> bool: ...
    def one_off(self) -> contextlib.AbstractContextManager[Any]: ...
    def is_due(self, kind: object) -> bool: ...
    def checked(self, kind: object, deviation: float | None) -> bool: ...
    def applied(self) -> None: ...


class Feed:
    """One loader, across its epochs. Its fetches are followed until one shows nothing new and changes nothing."""

    def __init__(
        self, gate: Gate, fetcher: Any, original: Any, min_fetching_s: float = 0, own_workers: int = 0
    ) -> None:
        """Workers are forked once `min_fetching_s` of fetching is past or ahead. Inside one of the loader's own
        workers, `own_workers` is how many of those there are."""
        self.fetcher, self._min_fetching_s, self._own_workers = copy.copy(fetcher), min_fetching_s, own_workers
        self._gate, self._fetch = gate, functools.partial(original, self.fetcher)
        self.pool: Pool | None = None
        self._seen: Reads | None = None
        self.snapshot: Snapshot | None = None
        self._summary: Summary | None = None  # of the snapshot, which is dropped between epochs
        self._guess: Forecast | None = None
        self._draws, self._follows_a_lesson = random_streams.Draws(), False
        self._failed: set[str] = set()  # the reasons for which it has stood back
        self._kind, self._reason = object(), ""
        self._lessons = self._served = self._pause = self._failures = self._misses = 0
        self._fetch_s = self._saved_s = 0.0

    def serves(self, fetcher: Any) -> bool:
        return list(map(id, vars(self.fetcher).values())) == list(map(id, vars(fetcher).values()))

    def rest(self) -> None:
        if self.pool:
            self.pool.rest()

    @property
    def is_at_the_end(self) -> bool:
        return bool(self._guess and not self._guess.reaches(1))

    def release_objects(self) -> None:
        """Drops the references to the program's objects at an epoch's end. Workers that hold its files open end."""
        self.rest()
        if self.snapshot and self.snapshot.held.descriptors:
            self.pool = self._summary = None
        self.snapshot = None

    def _renew_snapshot(self) -> None:
        if self.snapshot or not (self._summary and self._seen):
            return
        started = time.perf_counter()
        try:
            self.snapshot = Snapshot(self.fetcher, self._seen)
            if not self._summary.matches(self.snapshot.summary()):
                raise Unfit(CHANGED)
        except Exception:
            self._absorb()
        self._saved_s -= time.perf_counter() - started

    def fetch(self, index: Any, forecast: Callable[[Any], Forecast]) -> Any:
        """The batch, or PASS. `forecast` raises LookupError if it cannot tell what follows an index."""
        follows_a_lesson, self._follows_a_lesson = self._follows_a_lesson, False
        if self._pause:
            self._pause -= 1
            return PASS
        try:
            guess = self._follow(forecast, index)
            self._renew_snapshot()
            pool, snapshot = self.pool, self.snapshot
            batch = self._take(pool, snapshot, index) if pool and snapshot and pool.is_ready() else PASS
            if batch is not PASS or self.pool or self._pause or not guess:
                return batch
            if guess.reaches(MIN_AHEAD) and self._gate.can_afford and Reads.can_follow():
                with self._gate.one_off():
                    return self._learn(guess, index, follows_a_lesson and not self._misses)
            return PASS
        except BaseException:  # perhaps a signal handler's, half-way through an exchange
            self.pool = self.snapshot = self._summary = None
            raise

    def _follow(self, forecast: Callable[[Any], Forecast], index: Any) -> Forecast | None:
        if self._guess and self._guess.follows(index):
            self._misses = 0
            return self._guess
        self._misses += 1
        try:
            self._guess = forecast(index)
        except LookupError:
            self._guess = None
        if self._misses > MAX_MISSES:
            self._stand_back(UNFORESEEN)
        return self._guess

    def _stand_back(self, reason: object, least: int = 0) -> None:
        """Ends the workers and pauses. The pause doubles each time, or quadruples if the reason is the same, and starts
        afresh if the workers had repaid their start."""
        self._gate.excuse = f"the dataset or collate_fn {reason}"
        reason = program_lines.without_place(reason)
        is_same, self._reason = not self._served and str(reason) == self._reason != NEW, str(reason)
        self._failures = 0 if self._served >= REPAID_BATCHES and not least else self._failures + 1 + is_same
        is_lesson = str(reason) == NEW and self._failures < MAX_LESSONS
        if reason == MISUSE and self._seen and not self._seen.uses_whole:
            self._seen.uses_whole = is_lesson = True
        self._pause = 0 if is_lesson else max(least, 1) * 2**self._failures // 2
        self.pool = self.snapshot = self._summary = None
        self._failed.add(str(reason))
        self._draws = random_streams.Draws(self._draws.generators if is_lesson else ())
        self._served = self._lessons = self._misses = 0

    def _take(self, pool: Pool, snapshot: Snapshot, index: Any) -> Any:
        gate, taken, started = self._gate, None, time.perf_counter()
        is_due = gate.is_due(self._kind)
        try:
            now = random_streams.states(pool.draws.generators)
            if not pool.has_ordered(index):
                pool.restart(now, index if self._guess and (is_due or pool.draws.is_chained) else None)
            is_ordered = pool.has_ordered(index)
            self._order(pool, 0 if is_ordered else 1)
            if is_ordered and not is_due:
                taken = pool.take(now, snapshot)
                self._order(pool, 1)
        except Unfit as reason:
            self._stand_back(reason)
            return PASS
        if is_ordered and is_due:
            with gate.one_off():
                return self._check(pool, snapshot, now, index)
        if taken and taken.start == now != taken.end:
            random_streams.set_states(pool.draws.generators, taken.end)
        self._saved_s += bool(taken) * self._fetch_s - (time.perf_counter() - started)
        if taken:
            self._served += 1
            gate.applied()
            process_state.as_program(fetch_warnings.repeat, taken.warnings)
        if self._saved_s < -MAX_LOSS_S - 10 * self._fetch_s:  # the gate's verdict may be about another loader
            self._stand_back("is fetched no faster by workers", SLOW_PAUSE)
        return taken.batch if taken else PASS

    def _order(self, pool: Pool, oldest: int) -> None:
        if self._guess:
            pool.order(self._guess, oldest)

    def _check(self, pool: Pool, snapshot: Snapshot, now: random_streams.States, index: Any) -> Any:
        """Fetches the batch here while a worker does too, and compares the two. Returns the one from here."""
        started, generators = time.perf_counter(), pool.draws.generators
        with contextlib.ExitStack() as undo:
            if pool.draws.is_free and (start := pool.oldest_start) and start != now:
                undo.callback(random_streams.set_states, generators, now)
                random_streams.set_states(generators, start)
            batch = process_state.as_program(self._fetch, index)
            end = random_streams.states(generators)
        self._fetch_s, self._saved_s = time.perf_counter() - started, 0.0
        try:
            expected = Compared(batch)  # first, since only classes that this process has packed can be unpacked
            if taken := pool.take(now, snapshot):
                is_same = Compared(taken.batch).equals(expected) and taken.end == end
                self._gate.checked(self._kind, None if is_same else math.inf)
            self._order(pool, 1)
        except Exception:
            self._absorb()
        return batch

    def _absorb(self) -> None:
        """Stands back on an error of gitm's own. Raising it would make the caller run the program's fetch twice."""
        self._stand_back(process_state.describe(process_state.own_error()))

    def _learn(self, guess: Forecast, index: Any, follows_a_lesson: bool) -> Any:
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
            if self.snapshot and not self.snapshot.holds():
                raise Unfit(
                    "changes state, or reads state that the program keeps changing" + self.snapshot.changed_at()
                )
            min_batches, self._min_fetching_s = int(self._min_fetching_s / fetch_s), 0.0
            has_learnt_enough = False
            if not guess.reaches(min_batches):
                self._pause = min_batches
            elif self.snapshot and self._seen and self._seen.covers(seen):
                has_learnt_enough = self._draws.is_learnt
            elif (lessons := self._lessons + 1) > MAX_LESSONS:
                raise Unfit(NEW)
            else:
                self.snapshot = Snapshot(self.fetcher, seen)
                self._seen, self._lessons, self._summary = seen, lessons, self.snapshot.summary()
                self._draws = self._draws.including(self.snapshot.generators)
                has_learnt_enough = self._is_one_lesson_enough(seen, fetch_s)
            if has_learnt_enough and self.snapshot:
                self._start_workers(
                    Lesson(self._fetch, seen, self.snapshot, self._draws), Packed(batch), fetch_s, guess, start
                )
        except Exception:
            self._absorb()
        return batch

    def _is_one_lesson_enough(self, seen: Reads, fetch_s: float) -> bool:
        """Workers make every check that a second lesson would. Only random draws need more lessons, unless a scout can
        find them: it is fast enough with Pillow, and in a loader's own worker nothing draws between batches."""
        uses_pillow = any(table.get("__name__") == "PIL.ImageFile" for table, _ in seen.codes.values())
        can_foresee_draws = self._draws.is_learnt or bool(self._own_workers and uses_pillow)
        return can_foresee_draws and fetch_s >= SLOW_LESSON_S and not self._failed

    def _start_workers(
        self, lesson: Lesson, batch: Packed, fetch_s: float, guess: Forecast, start: random_streams.States
    ) -> None:
        check_ownership(batch, lesson.snapshot)
        # A loader's own worker shares every batch anyway, and must not ask CUDA anything.
        tensors = [each for each in batch.arrays if isinstance(each, torch.Tensor) and not self._own_workers]
        if any(each.is_pinned() or each.is_shared() for each in tensors):
            raise Unfit("gives pinned or shared tensors")
        lesson.draws.plan(self._failed, bool(self._gate.order and self._gate.order.any_random))
        pool = start_pool(lesson, batch.length + len(batch.text), fetch_s, self._own_workers)
        self.use(pool, lesson.snapshot)
        pool.restart(start)
        pool.order(guess)

    def use(self, pool: Pool, snapshot: Snapshot) -> None:
        """The workers must hold the same state as this snapshot does."""
        self.pool, self.snapshot, self._draws = pool, snapshot, pool.draws
        self._kind, self._saved_s = object(), 0.0
        self._gate.least_work = pool.count  # batches come in bursts, one from each worker
