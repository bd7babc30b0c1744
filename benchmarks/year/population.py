"""The made-up jobs. Every figure here is an assumption, not a measurement."""

import math
import random

from gitmd.diagnosis.result import Fingerprint

DRIVER_UPGRADES = (17, 35)  # weeks
CHANCES = {"script": 6 / 52, "framework": 2 / 52, "drift": 1 / 52, "revoke": 0.002, "stop": 0.05, "fail": 0.01}
VALUES = ("a", "b", "c", "d")
TRIAL_POLICY = f"version: 1\ntrial: {{}}\nknobs: [{{env: HOW, values: [{', '.join(VALUES)}]}}]\nlevers: {{allow: []}}"
LIVE_CHECK_S = 20.0  # for each lever that is tried, within the order's share of the run


class Job:
    def __init__(self, number: int, seed: int) -> None:
        self.name, self.rng = f"./job{number}", (rng := random.Random(f"{seed} {number}"))
        self.has_trials, self.has_graphs = rng.random() < 0.5, rng.random() < 0.3
        self.usual_s, self.trial_s = self._between(600, 8 * 3600), self._between(10, 60)
        self.noise, self.growth = rng.uniform(0.005, 0.03), 1.02 if rng.random() < 0.2 else 1.0
        self.pause = range(start := rng.randrange(2, 20), start + 30) if rng.random() < 0.1 else range(0)
        self.busy, self.size, self.kernels = rng.uniform(15, 90), 1.0, 0
        self.script = self.framework = self.drifts = 0
        self._draw_gains()

    def _between(self, low: float, high: float) -> float:
        return math.exp(self.rng.uniform(math.log(low), math.log(high)))

    def _draw_gains(self) -> None:
        best = self.rng.choice(VALUES if self.has_trials else ("graphs", "loader", "staging"))
        self.gains = {best: self._between(1.1, 2)} if self.rng.random() < 0.7 else {}

    def happens(self, event: str) -> bool:
        return self.rng.random() < CHANCES[event]

    def next_week(self) -> None:
        self.usual_s *= self.growth
        self.size = self.rng.lognormvariate(0, 0.3)
        self.script += self.happens("script")
        self.framework += self.happens("framework")
        if self.happens("drift"):  # in a module that the script imports: the context does not show it
            self.drifts += 1
            self.busy = min(95, max(5, self.busy * self._between(1 / 3, 3)))
            self.kernels += self.rng.random() < 0.7
            self._draw_gains()

    def seconds(self, base_s: float, choices: list[str]) -> float:
        return base_s * self.rng.lognormvariate(0, self.noise) / math.prod(self.gains.get(c, 1) for c in choices)

    def usage(self, length_s: float) -> dict[str, float | None]:
        busy = min(100, self.busy * self.size**0.15 * self.rng.lognormvariate(0, 0.08))
        power_w = (100 + 5 * busy) * self.rng.lognormvariate(0, 0.05)
        return {"working_samples": 2 * length_s, "working_busy_percent": busy, "working_power_w": power_w}

    def fingerprint(self) -> Fingerprint:
        rate = 1e4 * self.rng.lognormvariate(0, 0.1)
        return Fingerprint({"common": 0.5, f"kind {self.kernels}": 0.5}, rate / self.size**0.5, rate * self.size**0.5)
