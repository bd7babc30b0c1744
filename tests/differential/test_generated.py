"""A seeded share of the generated programs. `python -m tests.differential` runs more, and shrinks what it finds."""

import pytest

from tests.differential import campaign
from tests.differential.recipe import draw_recipes
from tests.injob.runtime import DEVICES

PROGRAMS = 100


@pytest.mark.parametrize("device", DEVICES)
def test_generated_programs_observe_the_same_under_the_levers_and_most_are_replayed(device):
    recipes = draw_recipes(PROGRAMS, seed=0)
    outcomes = campaign.run_all(recipes, device)
    findings = [
        f"program {recipe.seed} ({', '.join(recipe.feature_names)}): {outcome.finding}"
        for recipe, outcome in zip(recipes, outcomes, strict=True)
        if outcome.finding
    ]
    rerun = f"To shrink them: python -m tests.differential --programs {PROGRAMS} --device {device}"
    assert not findings, "\n".join([*findings, rerun])
    assert campaign.tally(outcomes)["replayed"] > PROGRAMS / 2
