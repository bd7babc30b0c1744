"""Runs the weeks, and sums up."""

import collections
import statistics
from pathlib import Path
from typing import Any

from benchmarks.year.population import DRIVER_UPGRADES, Job
from benchmarks.year.site import Site

WEEKS, WEEK_S, START = 52, 7 * 86_400, 1.8e9
COSTS = ("trials", "live", "windows", "checks")


def _cost(seconds: collections.Counter[str]) -> float:
    spent_s = sum(seconds[name] for name in COSTS)
    return round(spent_s / (spent_s + seconds["work"]), 5)


def simulate(folder: Path, shapes: int, seed: int) -> dict[str, Any]:
    jobs = [Job(number, seed) for number in range(shapes)]
    with Site(folder, START) as site:
        for week in range(WEEKS):
            site.driver += week in DRIVER_UPGRADES
            site.card.install(site.driver)
            for job in (job for job in jobs if week not in job.pause):
                site.now = START + week * WEEK_S  # the jobs of a week run side by side
                job.next_week()
                site.run(job)

    def total(chosen: list[Job]) -> collections.Counter[str]:
        return sum((site.seconds[job.name] for job in chosen), collections.Counter[str]())

    each, whole = [_cost(site.seconds[job.name]) for job in jobs], total(jobs)
    return {
        "shapes": shapes,
        "seed": seed,
        "counts": {name: int(count) for name, count in sorted(site.counts.items())},
        "median_replays_until_drift_is_noticed": statistics.median(site.lags) if site.lags else None,
        "hours": {name: round(seconds / 3600, 1) for name, seconds in whole.items()},
        "tuning_share": _cost(whole),
        "tuning_share_with_trials": _cost(total([job for job in jobs if job.has_trials])),
        "tuning_share_live": _cost(total([job for job in jobs if not job.has_trials])),
        "tuning_share_of_the_median_shape": statistics.median(each),
        "tuning_share_of_the_worst_shape": max(each),
        "shapes_over_2_percent": sum(share > 0.02 for share in each),
    }
