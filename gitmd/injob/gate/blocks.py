"""Times one block: whole iterations of the program's, with a lever on or off, that nothing else has disturbed."""

from __future__ import annotations

import collections
from collections.abc import Callable, Generator
from typing import Any, Protocol

from ..shared.spool_link import Link
from . import iteration
from .rank_sync import Ranks
from .scheduler import Supply, Turns

BLOCK_S = 0.1
WORK_TOLERANCE = 0.03
COLD_SHARE = 0.25  # of a block, untimed after a switch: the host's caches still hold the code that ran before it
MAX_SPOILT_BLOCKS = 24
MAX_STALLS = 4  # blocks that are timed again, since one stall would outweigh a screen's two pairs
MAX_UNSETTLED_SHARE = 0.25  # of the time, in calls that the lever is not ready for
MAX_UNREADY_BLOCKS = 12  # with more of that, which are timed again
MAX_UNREADY_IN_A_ROW = 3  # after which the lever prepares again
MAX_RESTARTS = 2
MAX_DRAINS = 6  # timings of one block, while it runs on the batches that a loader has in store
MAX_RESIZES = 3
RECENT_ITERATIONS = 48

Steps = Generator[None, None, Any]
"""Resumed once an iteration."""


class TimedLever(Protocol):
    """What timing needs of a `LiveGate`, where these are explained."""

    lever: str
    was_on: bool
    is_the_loader: bool
    washes_out: bool
    least_work: int
    unsettled_s: float
    functions: Callable[[], list[str]]

    @property
    def counts_iterations(self) -> bool: ...

    @property
    def can_afford(self) -> bool: ...

    @property
    def sameness(self) -> dict[str, bool]: ...


class Refusal(Exception):
    """Ends the lever, with a verdict and a reason."""


class Restart(Exception):
    """The lever must prepare again before it can be timed."""


class WrongSize(Exception):
    """Whole iterations keep overshooting this amount of work."""


class Blocks:
    """It switches the lever by setting its gate's `was_on`."""

    def __init__(self, gate: TimedLever, link: Link, turns: Turns, ranks: Ranks, wait: Callable[[], None]) -> None:
        self._gate, self._link, self._turns, self._ranks, self._wait = gate, link, turns, ranks, wait
        self._clock = turns.busy_clock
        self.applications = 0  # since the present block or warm-up began
        self.settling = 0.0, 0  # the untimed seconds and work between the last switch and its block
        self._timed_applications = self._timed_work = 0  # in the blocks that were timed with the lever on
        self._work = self._spoilt = self._unequal = self._stalls = self._unready = self._restarts = 0
        self.forget_sizes()

    def forget_sizes(self) -> None:
        self.sizes = collections.deque([0], RECENT_ITERATIONS)  # of recent iterations; the last is under way

    def add_work(self, work: int) -> None:
        self._work += work
        self.sizes[-1] += work

    def applications_in(self, work: int) -> float:
        """How often the lever applies in a block of this size, on average."""
        return self._timed_applications * work / max(self._timed_work, 1)

    def _supply(self) -> Supply:
        return Supply() if self._gate.is_the_loader else self._turns.supply()

    def run(self, on: bool, work: float, seconds: float = 0) -> Steps:
        """Runs for at least this work and time. Returns its time and work, or None if it was traced or had set-up."""
        gate = self._gate
        while not self._link.is_untraced():
            gate.was_on = False
            yield
        while not self._ranks.begins(gate.lever, on):
            gate.was_on = self._ranks.is_on(gate.lever)
            yield
        has_switched, gate.was_on, self._work = gate.was_on != on, on, 0
        switched, one_offs = self._clock(), self._turns.one_offs
        workers = self._supply().workers
        round_left = workers if workers > 1 else 0  # a switch moves the loop within the loader's round
        while has_switched and (
            round_left > 0 or self._work < (work if gate.washes_out else work * COLD_SHARE - max(self.sizes))
        ):
            round_left -= 1
            yield
        self._wait()
        self.settling = (self._clock() - switched, self._work) if one_offs == self._turns.one_offs else (0.0, 0)
        for _ in range(MAX_DRAINS):
            stored = self._supply().stored
            result = yield from self._rounds(on, work, seconds)
            if not result or self._supply().stored >= stored or self._ranks.are_several:
                break
        return result

    def _rounds(self, on: bool, work: float, seconds: float) -> Steps:
        """The timed part of a block. The first, which sets the work of all, is whole rounds of a loader's workers."""
        started, self._work, self.applications, one_offs = self._clock(), 0, 0, self._turns.one_offs
        ends, collections_before, workers = [started], iteration.full_collections(), self._supply().workers
        every = workers if seconds else 1
        while len(ends) == 1 or self._work < work or self._clock() - started < seconds or (len(ends) - 1) % every:
            yield
            ends.append(self._clock())
        self._wait()
        result = self._clock() - started, self._work
        is_clean = self._link.is_untraced() and one_offs == self._turns.one_offs
        is_clean = is_clean and self._ranks.still(self._gate.lever, on)
        has_stalled = iteration.has_stalled(ends[::workers]) or iteration.full_collections() > collections_before
        if is_clean and has_stalled and self._can_time_again():
            self._stalls, is_clean = self._stalls + 1, False
        return result if is_clean else None

    def _can_time_again(self) -> bool:
        """Only a lever that counts whole iterations has blocks timed again, and only a few."""
        return self._gate.counts_iterations and self._stalls < MAX_STALLS

    def _was_unready(self, unsettled_s: float, seconds: float) -> bool:
        """Nothing is set up during the timing, so a block of new kinds of input says little of what the lever gives."""
        is_unready = not self.applications or unsettled_s > MAX_UNSETTLED_SHARE * seconds
        return is_unready and self._gate.counts_iterations and self._unready < MAX_UNREADY_BLOCKS

    def seconds_for(self, on: bool, work: int) -> Steps:
        """Runs blocks until one is undisturbed and of the right size, and returns its time for exactly this work."""
        unready = 0
        while True:
            unsettled_s = self._gate.unsettled_s
            block = yield from self.run(on, work)
            if block and on and self._was_unready(self._gate.unsettled_s - unsettled_s, self.settling[0] + block[0]):
                unready, self._unready = unready + 1, self._unready + 1
                if unready == MAX_UNREADY_IN_A_ROW and self._restarts < MAX_RESTARTS and not self._ranks.are_several:
                    self._restarts, self._unready = self._restarts + 1, 0
                    raise Restart
                continue
            if block and block[1] <= work * (1 + WORK_TOLERANCE):
                if on:
                    self._timed_applications += self.applications
                    self._timed_work += block[1]
                return block[0] * work / block[1]
            self._spoilt, self._unequal = self._spoilt + 1, self._unequal + bool(block)
            if block and self._unequal % 2 == 0 and self._unequal <= 2 * MAX_RESIZES:  # one may be an epoch's end
                raise WrongSize(work)
            if self._spoilt > MAX_SPOILT_BLOCKS:
                unequal = ("invalid", "the job's iterations do not do equal work")
                raise Refusal(*(unequal if block else ("skipped", "the job keeps bringing new kinds of input")))

    def better_size(self, work: int) -> Steps:
        """Watches some iterations, and returns an amount of work, of at least this, that whole ones will hit."""
        while len(self.sizes) < RECENT_ITERATIONS // 2:
            yield
        return iteration.fitting(list(self.sizes)[1:-1], work, WORK_TOLERANCE)
