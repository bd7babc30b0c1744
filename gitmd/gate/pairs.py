"""How many runs are made, and in which order."""

import math
import random
from typing import Protocol

from gitmd.gate.evidence import (
    BASELINE,
    MAX_BASELINE_RUNS,
    MAX_REPEATED,
    Blocked,
    Candidate,
    Census,
    Evidence,
    OutOfBudget,
    Refused,
    Repeat,
    Sample,
    Setup,
)
from gitmd.injob import statistics as stats

CALIBRATION_RUNS = 3
MAX_REPEATS = 2  # of one run
FREE_REPEATS = 4  # in a search, beyond a share of its runs
REPEAT_SHARE = 0.25


class Bench(Protocol):
    work: float | None
    setup: Setup | None

    def time(self, candidate: Candidate) -> Sample:
        """One run, primed if need be, whose work and outputs match the baseline's; else raises Refused."""

    def identical(self, candidate: Candidate) -> bool:
        """Whether all of its runs so far gave the baseline's bytes."""

    def census(self, candidate: Candidate) -> Census | None:
        """From traced runs of both arms; None where nothing can be traced, or the budget has no room."""

    def runs_left(self) -> int: ...


class Gate:
    def __init__(self, bench: Bench, min_gain: float, rng: random.Random) -> None:
        self._bench, self._min_gain, self._rng = bench, min_gain, rng
        self._baseline_s: list[float] = []
        self._repeated: list[Repeat] = []  # since the last evidence
        self._repeats_left = float(FREE_REPEATS)
        self._owed = 0  # runs that the measurement under way still needs
        self._always_disturbed = False

    def _time(self, candidate: Candidate) -> Sample:
        """A disturbance that outlasts its repeats is a condition of both arms: it is marked, and waited out no more."""
        self._owed, self._repeats_left = self._owed - 1, self._repeats_left + REPEAT_SHARE
        sample = self._bench.time(candidate)
        for _ in range(0 if self._always_disturbed else MAX_REPEATS):
            if not sample.disturbed or self._repeats_left < 1 or self._bench.runs_left() <= self._owed:
                break
            self._repeats_left -= 1
            self._repeated.append(("baseline" if candidate == BASELINE else "candidate", sample))
            sample = self._bench.time(candidate)
        self._always_disturbed = bool(sample.disturbed)
        return sample

    def _baseline(self) -> Sample:
        sample = self._time(BASELINE)
        self._baseline_s.append(sample.seconds)
        return sample

    def _calibrate(self) -> None:
        self._owed = CALIBRATION_RUNS + 2 * stats.SCREENING_PAIRS
        while len(self._baseline_s) < CALIBRATION_RUNS:
            self._baseline()

    def _measure(self, start: Evidence, count: int) -> Evidence:
        evidence, self._owed = start, 2 * count
        try:
            for baseline_first in stats.balanced_order(count, self._rng):
                baseline = self._baseline() if baseline_first else None
                sample = self._time(start.candidate)
                evidence = start.model_copy(
                    update={
                        "pairs": (*evidence.pairs, (baseline or self._baseline(), sample)),
                        "baseline_s": tuple(self._baseline_s[-MAX_BASELINE_RUNS:]),
                        "identical": self._bench.identical(start.candidate),
                        "work": self._bench.work,
                    }
                )
                if start.stage == "screen" and self._is_plain(evidence.gain):
                    break
        except Blocked:
            raise
        except Refused as refused:
            evidence = evidence.model_copy(update={"refusal": (refused.verdict, refused.reason), "identical": False})
        repeated, self._repeated = tuple(self._repeated[-MAX_REPEATED:]), []
        return evidence.model_copy(update={"setup": self._bench.setup, "repeated": repeated})

    def _is_plain(self, gain: stats.Estimate | None) -> bool:
        return gain is not None and not gain.bound(0.005) < math.log1p(self._min_gain) < gain.bound(0.995)

    def screen(self, candidate: Candidate) -> Evidence:
        self._calibrate()
        return self._measure(Evidence(candidate=candidate, stage="screen"), stats.SCREENING_PAIRS)

    def confirm(self, screened: Evidence) -> Evidence:
        """Fresh pairs, whose number is fixed before the first of them runs."""
        self._calibrate()
        assert screened.gain is not None
        noise = max(screened.baseline_s, tuple(self._baseline_s), key=len)
        last = len(screened.pairs) if screened.stage == "confirm" else 0
        wanted = stats.confirming_pairs(screened.gain, noise, self._min_gain, last)
        count = min(wanted, self._bench.runs_left() // 2)
        if count < stats.MIN_PAIRS:
            raise OutOfBudget
        return self._measure(Evidence(candidate=screened.candidate, stage="confirm"), count)

    def census(self, evidence: Evidence) -> Evidence | None:
        taken = self._bench.census(evidence.candidate)
        return evidence.model_copy(update={"census": taken}) if taken else None
