"""The live gate: says at each of a lever's calls whether it is on, from its first checks until it is kept or has ended.

It waits for the lever's turn (`scheduler`), finds the program's iteration (`iteration`), and once an iteration resumes
the `comparison`, which times `blocks`. It runs only inside the lever's own calls, on one thread at a time.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator

from ..shared.spool_link import Link, Order
from ..shared.spool_names import BEGAN, ON
from . import iteration
from .blocks import BLOCK_S, MAX_UNSETTLED_SHARE, Blocks, Refusal, Restart, Steps
from .comparison import Comparison
from .rank_sync import Ranks
from .scheduler import GRACE_S, Turns
from .usage import Usage

WARMING_S = 0.3
STEADY_S = 0.5
MAX_WARMING = 120  # iterations
ABSENCE_S = 0.5
RECHECK_S = 60.0
RECHECK_WHILE_TIMED_S = 600.0  # a check spoils a block, which may last minutes
MAX_KINDS = 4096
MAX_MISSES = 20_000  # calls in a row that are too small; each costs the job some 20 microseconds in a real program


class LiveGate:
    """A lever asks `is_on` at each of its calls, in either state, and says when it has `applied`."""

    def __init__(self, lever: str, link: Link, turns: Turns, ranks: Ranks, wait: Callable[[], None]) -> None:
        """`wait` returns once the device has done all that it was given."""
        self.lever, self._link, self._turns, self._ranks = lever, link, turns, ranks
        self._clock = turns.clock
        turns.order.append(self)
        self.order: Order | None = None  # set from another thread
        self.washes_out = False  # its effect outlasts a switch, so a whole block after each is not timed
        self.is_the_loader = False  # that lever sizes its blocks itself, whatever workers the program has
        self.least_work = 1  # in a block
        self.patience = 12  # iterations in which the lever must apply for the first time, or call `keep_warming`
        self.is_kept = self.has_ended = self.was_on = False
        self.excuse = "found nothing to apply to"  # the reason that is reported if the lever never applies
        self.functions: Callable[[], list[str]] = list  # the names of those that the lever replays
        self.was_asked = False  # by the program, through any call of the lever's
        self.usage = Usage(turns)  # since it was kept
        self._verdict, self._rate = "skipped", 0.0  # to go with the excuse; seconds saved for each second it is on
        self._lost_at: float | None = None  # when the program left the loop that is being timed
        self._absence_s = ABSENCE_S
        self._identical, self._varies, self.is_timing = True, False, False
        self._visits: list[tuple[int, float]] | None = []  # places and times, until the iteration is known
        self.unsettled_s, self._steady_s = 0.0, STEADY_S
        self._passes: set[int] = set()  # those of the places at which a backward pass ends
        self._checked_at: dict[object, float] = {}
        self._landmark, self._steps = iteration.Landmark(), self._try()
        self._misses = self._idle = 0
        self._blocks = Blocks(self, link, turns, ranks, wait)
        self._comparison = Comparison(self, self._blocks, link, turns, ranks)

    @property
    def is_wanted(self) -> bool:
        return self.order is not None and not self.has_ended

    @property
    def tolerance(self) -> float | None:
        """Ranks that gave other bytes at different steps would drift apart, so they get exact levers only."""
        tolerance = order.tolerance if (order := self.order) else None
        return None if tolerance is None or self._ranks.look() else tolerance

    @property
    def counts_iterations(self) -> bool:
        """The lever gives no measure of its calls' work, and the program's iteration has been found."""
        return self._visits is None

    @property
    def sameness(self) -> dict[str, bool]:
        """What the checks have shown, as a field of gate.evidence.Evidence."""
        return {"same_kernels" if self._varies else "identical": self._identical}

    @property
    def can_afford(self) -> bool:
        return self.order is not None and self._turns.can_afford(self.order)

    def lacks_memory(self) -> None:
        """Makes memory the excuse. Unlike the others, it lets a later run try the lever again."""
        self.excuse, self._verdict = "the job leaves too little GPU memory", "oom"

    def keep_warming(self) -> None:
        """Resets the count of idle iterations, so that the warm-up does not give up on this lever yet."""
        self._idle = 0

    def promises_most(self) -> None:
        """The lever usually gains the most, so what those before it have lost must not keep it from being tried."""
        self._turns.most_promising = self

    def gives_way(self) -> None:
        """The lever has seen little to gain, and waits until the others have been tried."""
        self._turns.order.sort(key=lambda gate: gate is self)
        self._turns.release(self)

    def missed(self) -> None:
        """The program made a call that is too small for the lever, which ends if that goes on and it is unproved."""
        self._misses += 1
        if self._misses == MAX_MISSES and (order := self.order) and not (order.proved or self.is_kept):
            self.refuse("skipped", self.excuse)

    def is_on(self, work: int | None) -> bool:
        """`work` is any measure of this call's size. With None, each iteration counts as one; such a lever is first on
        until the program has run for a while with little that is `unsettled`, and the iteration is found meanwhile."""
        order, self.was_asked, self._misses = self.order, True, 0
        if not self.is_kept and self.is_wanted:
            self._ranks.look()  # a trial can be under way before the driver's next poll
        if order is None or self.has_ended:
            self._turns.release(self)
            self._ranks.announce(self.lever, False)
            self.was_on = False
        elif self._ranks.is_follower:
            self._follow_first_rank(order)
        elif self.is_kept:
            self.was_on = True
            self._ranks.announce(self.lever, True)
        elif order.proved:
            self.was_on = self._link.is_untraced()
            if self.was_on:
                self._keep(order.speedup)
        elif work is None and self._visits is not None:
            self._prepare(order, self._visits)
        else:
            self._step(order, work is None)
            self._blocks.add_work(work or 0)
            return self.was_on and self._lost_at is None
        return self.was_on

    def after_backward(self) -> None:
        """The end of a backward pass is a good boundary for iterations."""
        if self.holds_turn:
            self.is_on(None)
            self._passes.update(place for place, _ in (self._visits or [])[-1:])

    def _follow_first_rank(self, order: Order) -> None:
        plan = self._ranks.plans.get(self.lever, order.proved or None)
        self._ranks.hear(is_waiting=not isinstance(plan, bool))
        is_on = plan is True or self._ranks.is_on(self.lever)
        self.was_on = is_on and (self.was_on or self._link.is_untraced())
        self.is_kept, self._rate = plan is True, min(order.speedup - 1, 1)

    def _prepare(self, order: Order, visits: list[tuple[int, float]]) -> None:
        had_turn = self.holds_turn
        self.was_on = self._turns.take(self, order) and (self.was_on or self._link.is_untraced())
        if self.was_on and not had_turn:
            self._link.mark(BEGAN, self.lever)
            self._ranks.announce(self.lever, None)
        now = self._turns.busy_clock()
        span_s = now - visits[0][1] if visits else 0.0
        if not (self.was_on and had_turn) or self.unsettled_s > MAX_UNSETTLED_SHARE * max(span_s, self._steady_s):
            visits.clear()
        if not visits:
            self.unsettled_s, self._steady_s = 0.0, STEADY_S
        visits.append((iteration.place(), now))
        if now - visits[0][1] > self._steady_s:
            if found := iteration.boundary(visits, self._steady_s >= 4 * STEADY_S, self._passes):
                self._landmark, self._visits = found, None
            else:
                self._steady_s *= 2

    def unsettled(self, seconds: float) -> None:
        """The program has spent this long in a call that the lever was not ready for."""
        self.unsettled_s += seconds

    def leave_out(self, seconds: float) -> None:
        """This much of the time since the lever's last call was no part of an iteration."""
        self._turns.idle_s += seconds

    def was_reset(self) -> None:
        """What the lever had prepared no longer fits the program, so timing it now would say nothing."""
        if self.is_timing and not self._ranks.are_several:
            self._start_over()

    @property
    def holds_turn(self) -> bool:
        return self._turns.holder is self

    @property
    def is_sped_up_by_a_trial(self) -> bool:
        """Whether the most promising lever is on trial, and switched on at this moment. The others change the pace too
        little to matter, and their trials can last long."""
        holder = self._turns.holder
        return isinstance(holder, LiveGate) and holder is self._turns.most_promising and holder.was_on

    @property
    def must_wait(self) -> bool:
        """It is not on, and cannot be tried now."""
        order = self.order
        return not (order and (order.proved or self.is_kept or not self._turns.is_taken(self, order))) or self.has_ended

    def can_invest(self, credit_s: float) -> bool:
        """As `can_afford`, for set-up that the lever expects to earn back."""
        return self.order is not None and self._turns.can_afford(self.order, GRACE_S + credit_s)

    def kernels_vary(self) -> None:
        """The program's own kernels give other bytes from run to run, and the lever's results were within that."""
        self._varies = True

    def _step(self, order: Order, counts_iterations: bool = False) -> None:
        had_turn = self._turns.holder is self
        if not self._turns.take(self, order):
            self.was_on = False
        elif not had_turn:
            self._start_over()
        elif self._landmark.is_at(iteration.place()):
            self._lost_at = None
            self._blocks.add_work(counts_iterations)
            self._blocks.sizes.append(0)
            try:
                next(self._steps, None)
            except Refusal as refusal:
                self.refuse(*refusal.args)
            except Restart:
                self._start_over()
            except BaseException:  # a signal handler's, perhaps, and the generator is finished either way
                self._start_over()
                raise
        elif self._landmark.is_lost:
            self._await_return()

    def _await_return(self) -> None:
        """The loop may come back, as after a validation. If not, start over, and wait twice as long next time."""
        if self._lost_at is None:
            self._lost_at, self._turns.one_offs = self._turns.busy_clock(), self._turns.one_offs + 1
        elif self._turns.busy_clock() - self._lost_at > self._absence_s:
            self._absence_s *= 2
            self._start_over()

    def _start_over(self) -> None:
        self._landmark, self._steps, self.was_on, self._lost_at = iteration.Landmark(), self._try(), False, None
        self._blocks.forget_sizes()
        self._visits, self.is_timing = [], False

    def applied(self) -> None:
        self._blocks.applications += 1
        if self.is_kept:
            self._turns.saved_s += min(self.usage.note(), BLOCK_S) * self._rate
            if self.usage.applications == 1:
                self._link.mark(ON, self.lever)

    @contextlib.contextmanager
    def one_off(self) -> Iterator[Callable[[], None]]:
        """Around checks and set-up: their time counts against the budget, and spoils any lever's block. It gives a
        function that stops the clock early."""
        started, ends = self._clock(), list[float]()
        try:
            yield lambda: ends.append(self._clock())
        finally:
            self._turns.one_offs += 1
            self._turns.lost_s += (seconds := (ends[0] if ends else self._clock()) - started)
            self.unsettled(seconds)

    def is_due(self, kind: object) -> bool:
        """Each `kind` of input is checked before it is trusted, and again at intervals."""
        interval_s = RECHECK_S if self.is_kept else RECHECK_WHILE_TIMED_S
        return self._clock() - self._checked_at.get(kind, -math.inf) > interval_s

    def checked(self, kind: object, deviation: float | None) -> bool:
        """`deviation` is None for identical bytes. Returns whether the check passed; if not, the lever has ended."""
        if len(self._checked_at) >= MAX_KINDS:
            self._checked_at.clear()
        self._checked_at[kind] = self._clock()
        if deviation is not None:
            self._identical, tolerance = False, self.tolerance
            if tolerance is None:
                self.refuse("rolled-back", "gave other bytes on the job's own inputs")
            elif not deviation <= tolerance or deviation == math.inf:
                self.refuse("rolled-back", f"moved results by {deviation:.2%} on the job's own inputs")
        return not self.has_ended

    def refuse(self, verdict: str, reason: str) -> None:
        if not self.has_ended:
            self._end()
            self._link.report(self.lever, stage="screen", refusal=[verdict, reason[:500]])

    def _end(self) -> None:
        self.has_ended, self.was_on, self.is_timing = True, False, False
        self._turns.release(self)
        self._ranks.announce(self.lever, False)

    def _keep(self, speedup: float) -> None:
        self.is_kept, self.was_on, self.is_timing = True, True, False
        self._turns.release(self)
        self._rate = min(speedup - 1, 1)
        self._ranks.announce(self.lever, True)

    def _warm(self) -> Steps:
        """On, untimed, until the lever has passed its checks."""
        while not self._link.is_untraced():
            yield
        self.was_on, self._blocks.applications, started, iterations = True, 0, self._clock(), 0
        self.keep_warming()
        while not self._blocks.applications:
            iterations, self._idle = iterations + 1, self._idle + 1
            if (self._idle > self.patience or iterations > MAX_WARMING) and self._clock() - started > WARMING_S:
                if self.can_afford:
                    raise Refusal(self._verdict, self.excuse)
                self._turns.release(self)  # it starts over when it can be afforded
            yield

    def _try(self) -> Steps:
        order = self.order or Order()
        self._link.mark(BEGAN, self.lever)
        self._ranks.announce(self.lever, None)
        yield from self._warm()
        self.is_timing = True
        speedup = yield from self._comparison.run(order)
        self._end() if speedup is None else self._keep(speedup)
