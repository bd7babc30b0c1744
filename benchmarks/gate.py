"""How often the real search keeps a no-op or a true gain, and how far it compounds, on seeded simulated timings."""

import math
import random
import statistics
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from benchmarks import record
from gitmd.diagnosis.result import Bottleneck
from gitmd.gate.evidence import Candidate, Evidence, OutOfBudget, Sample
from gitmd.gate.pairs import Gate
from gitmd.levers.lever import Settings
from gitmd.policy.model import Knob
from gitmd.tuning.candidates import Choice
from gitmd.tuning.sampler import Sampler
from gitmd.tuning.search import Space, search

NOISE = 0.05
CANDIDATES = 10
GAIN = 1.15
SEARCHES, CASE_SEARCHES, JOINT_SEARCHES = 5000, 2000, 300
UNLIMITED = 10**6
MAX_WEEKS = 52
DRIFTS: dict[str, Callable[[int, float], float]] = {
    "none": lambda run, walk: 0.0,
    "slowing 0.5% a run": lambda run, walk: 0.005 * run,
    "speeding 0.5% a run": lambda run, walk: -0.005 * run,
    "10% wave over 40 runs": lambda run, walk: 0.1 * math.sin(run * math.tau / 40),
    "random walk, 2% a run": lambda run, walk: walk,
}


class SimulatedBench:
    work: float | None = None
    setup = None

    def __init__(self, rng: random.Random, drift: str, speedups: dict[str, float]) -> None:
        self._rng, self._drift, self._speedups = rng, DRIFTS[drift], speedups
        self._walk, self.runs = 0.0, 0
        self.limit = UNLIMITED

    def speedup(self, candidate: Candidate) -> float:
        return math.prod(self._speedups[name] for name in candidate.levers)

    def time(self, candidate: Candidate) -> Sample:
        if not self.runs_left():
            raise OutOfBudget
        self.runs, self._walk = self.runs + 1, self._walk + self._rng.gauss(0, 0.02)
        seconds = math.exp(self._rng.gauss(0, NOISE) + self._drift(self.runs, self._walk))
        seconds /= self.speedup(candidate)
        return Sample(seconds=seconds, wall_s=seconds)

    def identical(self, candidate: Candidate) -> bool:
        return True

    def census(self, candidate: Candidate) -> None:
        return None

    def runs_left(self) -> int:
        return self.limit - self.runs


class Terrain(SimulatedBench):
    """A job whose speed-up is any function of its settings."""

    def __init__(self, rng: random.Random, drift: str, speedup: Callable[[Settings], float]) -> None:
        super().__init__(rng, drift, {})
        self._of = speedup

    def speedup(self, candidate: Candidate) -> float:
        return self._of(candidate.settings)


def listed(names: Iterable[str]) -> list[Choice]:
    return [(Candidate(levers=(name,), settings={name: "1"}), None) for name in names]


def simulate(drift: str, speedup: float, searches: int, min_gain: float = 0.02) -> dict[str, float]:
    """One of the ten candidates has `speedup`. With 1, anything kept counts; otherwise only that candidate."""
    kept = runs = 0
    for seed in range(searches):
        rng = random.Random(f"{drift} {speedup} {seed}")
        speedups = {f"K{number}": 1.0 for number in range(CANDIDATES)}
        speedups[true := rng.choice(list(speedups))] = speedup
        bench = SimulatedBench(rng, drift, speedups)
        winner = search(Gate(bench, min_gain, rng), listed(speedups), [], min_gain, None, lambda _: None)
        kept += winner is not None and (speedup == 1 or true in winner.candidate.levers)
        runs += bench.runs
    return {"kept_share": kept / searches, "mean_runs": round(runs / searches, 1)}


@dataclass(frozen=True)
class Case:
    space: Space
    speedup: Callable[[Settings], float]
    best: float
    useful: Collection[str] = ()


def _gains(rng: random.Random, count: int, gain: float) -> Case:
    names = [f"K{number}" for number in range(CANDIDATES)]
    true = set(rng.sample(names, count))
    return Case(Space(lambda _: listed(names)), lambda given: gain ** len(true & given.keys()), gain**count, true)


def _moving(rng: random.Random) -> Case:
    """Five levers for each bottleneck. The second gain is proposed only once the first has moved it."""
    names = {each: [f"{each} {number}" for number in range(CANDIDATES // 2)] for each in ("host-bound", "memory-bound")}
    first, second = map(rng.choice, names.values())

    def diagnose(winner: Candidate) -> Bottleneck:
        return "memory-bound" if first in winner.settings else "host-bound"

    space = Space(lambda bottleneck: listed(names[bottleneck]), "host-bound", diagnose)
    return Case(space, lambda given: GAIN ** ((first in given) * (1 + (second in given))), GAIN**2, (first, second))


def _ranges(rng: random.Random, count: int, peak: float, idle: int = 0) -> Case:
    """Five no-op levers, and ranges of 1 to 1,024 whose gain is a bell, two octaves in deviation, somewhere inside."""
    tops = {f"R{number}": rng.uniform(1, 9) for number in range(count)}
    names = [*tops, *(f"IDLE{number}" for number in range(idle))]
    sampler = Sampler([Knob(env=name, range=(1, 1024), scale="log") for name in names], rng.getrandbits(32))

    def speedup(given: Settings) -> float:
        offsets = [math.log2(int(given[name])) - top for name, top in tops.items() if name in given]
        return math.prod(peak ** math.exp(-(offset**2) / 8) for offset in offsets)

    space = Space(lambda _: listed(f"K{number}" for number in range(CANDIDATES // 2)), sampler=sampler)
    return Case(space, speedup, peak**count, tops if peak > 1 else ())


CASES: dict[str, tuple[Callable[[random.Random], Case], int]] = {  # and the runs that a week's budget has
    "one gain": (lambda rng: _gains(rng, 1, GAIN), UNLIMITED),
    "two gains": (lambda rng: _gains(rng, 2, GAIN), UNLIMITED),
    "the bottleneck moves": (_moving, UNLIMITED),
    "no-ops, 60 runs a week": (lambda rng: _gains(rng, 0, GAIN), 60),
    "one gain, 60 runs a week": (lambda rng: _gains(rng, 1, GAIN), 60),
    "two gains, 60 runs a week": (lambda rng: _gains(rng, 2, GAIN), 60),
    "a flat range": (lambda rng: _ranges(rng, 1, 1.0), UNLIMITED),
    "a range with a 15% peak": (lambda rng: _ranges(rng, 1, GAIN), UNLIMITED),
    "two ranges with 50% peaks": (lambda rng: _ranges(rng, 2, 1.5), UNLIMITED),
    "a range with a 50% peak, and a flat one": (lambda rng: _ranges(rng, 1, 1.5, idle=1), UNLIMITED),
}


def _weeks(case: Case, rng: random.Random, runs_a_week: int) -> tuple[Evidence | None, int]:
    stored, runs = list[Evidence](), 0
    for _ in range(MAX_WEEKS):
        bench = Terrain(rng, "random walk, 2% a run", case.speedup)
        bench.limit = runs_a_week
        try:
            return search(Gate(bench, 0.02, rng), case.space, [*stored], 0.02, None, stored.append), runs + bench.runs
        except OutOfBudget:
            runs += bench.runs
    raise RuntimeError(f"a search did not end in {MAX_WEEKS} weeks")


def compound(name: str, searches: int) -> dict[str, float | None]:
    """What is kept, how much of the possible gain that is, and how the reported figure compares with the truth."""
    found: dict[str, list[float]] = {key: [] for key in ("kept", "gain", "rider", "covered", "error", "runs")}
    for seed in range(searches):
        rng = random.Random(f"{name} {seed}")
        case = CASES[name][0](rng)
        winner, runs = _weeks(case, rng, CASES[name][1])
        true = math.log(case.speedup(winner.candidate.settings)) if winner else 0.0
        found["runs"].append(runs)
        found["kept"].append(winner is not None and (true > 0 or case.best == 1))
        if case.best > 1:
            found["gain"].append(true / math.log(case.best))
        if winner and (reported := winner.gain) and true > 0:
            found["rider"].append(any(name not in case.useful for name in winner.candidate.settings))
            found["covered"].append(reported.low <= true <= reported.high)
            found["error"].append(reported.mean - true)
    return {f"mean_{key}": round(statistics.fmean(each), 4) if each else None for key, each in found.items()}


def main() -> None:
    rows, cases = {}, {}
    for drift in DRIFTS:
        rows[drift] = {"no_ops": simulate(drift, 1.0, SEARCHES), "true_gain": simulate(drift, GAIN, SEARCHES)}
        print(f"{drift:<24}", *(f"{name} kept {row['kept_share']:.2%}" for name, row in rows[drift].items()), sep="  ")
    for name in CASES:
        searches = JOINT_SEARCHES if "50%" in name else CASE_SEARCHES
        cases[name] = {"searches": searches, **compound(name, searches)}
        print(f"{name:<28}", *(f"{key} {value}" for key, value in cases[name].items() if value is not None), sep="  ")
    record.save("gate", {"searches": SEARCHES, "noise": NOISE, "drifts": rows, "cases": cases})


if __name__ == "__main__":
    main()
