"""How often the real search keeps a no-op, and a true 15% gain, on seeded simulated timings."""

import math
import random
from collections.abc import Callable

from benchmarks import record
from gitmd.gate.evidence import Candidate, Sample
from gitmd.gate.pairs import Gate
from gitmd.tuning.search import search

NOISE = 0.05
CANDIDATES = 10
SEARCHES = 5000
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

    def time(self, candidate: Candidate) -> Sample:
        self.runs, self._walk = self.runs + 1, self._walk + self._rng.gauss(0, 0.02)
        seconds = math.exp(self._rng.gauss(0, NOISE) + self._drift(self.runs, self._walk))
        seconds /= math.prod(self._speedups[name] for name in candidate.levers)
        return Sample(seconds=seconds, wall_s=seconds)

    def identical(self, candidate: Candidate) -> bool:
        return True

    def census(self, candidate: Candidate) -> None:
        return None

    def runs_left(self) -> int:
        return 1000


def simulate(drift: str, speedup: float, searches: int, min_gain: float = 0.02) -> dict[str, float]:
    """One of the ten candidates has `speedup`. With 1, anything kept counts; otherwise only that candidate."""
    kept = runs = 0
    for seed in range(searches):
        rng = random.Random(f"{drift} {speedup} {seed}")
        speedups = {f"K{number}": 1.0 for number in range(CANDIDATES)}
        speedups[true := rng.choice(list(speedups))] = speedup
        bench = SimulatedBench(rng, drift, speedups)
        choices = [(Candidate(levers=(name,), settings={name: "1"}), None) for name in speedups]
        winner = search(Gate(bench, min_gain, rng), choices, [], min_gain, None, lambda _: None)
        kept += winner is not None and (speedup == 1 or true in winner.candidate.levers)
        runs += bench.runs
    return {"kept_share": kept / searches, "mean_runs": round(runs / searches, 1)}


def main() -> None:
    rows = {}
    for drift in DRIFTS:
        rows[drift] = {"no_ops": simulate(drift, 1.0, SEARCHES), "true_gain": simulate(drift, 1.15, SEARCHES)}
        print(f"{drift:<24}", *(f"{name} kept {row['kept_share']:.2%}" for name, row in rows[drift].items()), sep="  ")
    record.save("gate", {"searches": SEARCHES, "noise": NOISE, "drifts": rows})


if __name__ == "__main__":
    main()
