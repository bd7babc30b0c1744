"""Runs many recipes in a few pairs of processes, and counts what was replayed."""

import collections
import dataclasses
import math
import re
from concurrent.futures import ThreadPoolExecutor

from tests.differential import source
from tests.differential.pair import UNDER, Pair

PROGRAMS_PER_PAIR = 100  # the stand-in keeps every region, so each collection takes longer than the last
WHOLE_REGION = re.compile(r"\bNet\b|[Rr]egion(\.__call__)?$")  # as `source` names it, in each of its forms
REST_OF_THE_STEP = re.compile(r"optim|\.step$|zero_grad|clip_|GradScaler")


def run_share(recipes, device, runner, on_outcome):
    outcomes = []
    with Pair(runner) as pair:
        for recipe in recipes:
            outcomes.append(pair.run(source.program(recipe, device)))
            on_outcome(recipe, outcomes[-1])
        if ended := pair.stop():
            finding = "\n".join([outcomes[-1].finding, *ended, "(in this program or an earlier one)"]).strip()
            outcomes[-1] = dataclasses.replace(outcomes[-1], finding=finding)
    return outcomes


def run_all(recipes, device, jobs=1, runner=(UNDER,), on_outcome=lambda recipe, outcome: None):
    """Returns an outcome for each recipe, in order."""
    size = math.ceil(len(recipes) / (jobs * math.ceil(len(recipes) / jobs / PROGRAMS_PER_PAIR)))
    shares = [recipes[start : start + size] for start in range(0, len(recipes), size)]
    with ThreadPoolExecutor(jobs) as pool:
        results = pool.map(lambda share: run_share(share, device, runner, on_outcome), shares)
        return [outcome for outcomes in results for outcome in outcomes]


def tally(outcomes):
    """Counts programs. `replayed` counts the generated region or any part of it; `whole` counts only the former."""
    return {
        "programs": len(outcomes),
        "replayed": sum(any(not REST_OF_THE_STEP.search(name) for name in each.replayed) for each in outcomes),
        "whole": sum(any(map(WHOLE_REGION.search, each.replayed)) for each in outcomes),
        "raised": sum(each.has_raised for each in outcomes),
        "void": sum(each.is_void for each in outcomes),
        "findings": sum(bool(each.finding) for each in outcomes),
    }


def tally_by_feature(recipes, outcomes):
    groups = collections.defaultdict(list)
    for recipe, outcome in zip(recipes, outcomes, strict=True):
        for name in (*recipe.feature_names, f"(mode) {recipe.mode}", f"(region) {recipe.options['region']}"):
            groups[name].append(outcome)
    return {name: tally(groups[name]) for name in sorted(groups)}
