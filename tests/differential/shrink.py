"""Reruns a finding alone, and drops parts of its program for as long as it remains a finding."""

import time

from tests.differential import source
from tests.differential.pair import Pair


def kind_of(outcome):
    """Shrinking must not trade a difference for a program that is merely broken."""
    return bool(outcome.finding), outcome.finding.startswith("the plain run failed")


def shrink(recipe, outcome, device, runner, seconds):
    """Returns the smallest recipe that was confirmed in fresh processes, its finding, and a note on how it reruns."""
    with Pair(runner) as pair:
        alone = pair.run(source.standalone(recipe, device))
        if alone.plain_digest != outcome.plain_digest:
            return recipe, outcome.finding, "two plain runs of it disagree"
        if not alone.finding:
            return recipe, outcome.finding, "shows only after other programs in the same process, or by chance"
        deadline, smallest, index = time.monotonic() + seconds, recipe, 0
        while time.monotonic() < deadline and index < len(candidates := list(smallest.simpler())):
            if kind_of(pair.run(source.program(candidates[index], device))) == kind_of(alone):
                smallest = candidates[index]
            else:
                index += 1
        pair.stop()
        if smallest is not recipe and (confirmed := pair.run(source.standalone(smallest, device))).finding:
            return smallest, confirmed.finding, "shows alone, shrunk"
    return recipe, alone.finding, "shows alone, not shrunk"
