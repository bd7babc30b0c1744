"""Rounds after a win, on seeded simulated timings."""

import math
import random
import sys

import pytest

from benchmarks.gate import Terrain, compound, listed
from gitmd.gate.evidence import BASELINE, Candidate, OutOfBudget, Refused
from gitmd.gate.pairs import Gate
from gitmd.gate.verdict import assess
from gitmd.policy.model import Knob
from gitmd.tuning.sampler import Sampler
from gitmd.tuning.search import Space, search


def run(space, speedup, earlier=(), limit=10_000):
    stored, bench = [], Terrain(random.Random(0), "none", speedup)
    bench.limit = limit
    try:
        return search(Gate(bench, 0.02, random.Random(0)), space, earlier, 0.02, None, stored.append), stored
    except OutOfBudget:
        return "paused", stored


def steps(stored):
    return [("".join(e.candidate.levers), "".join(e.against.levers), e.stage) for e in stored]


def product(**speedups):
    return lambda settings: math.prod(speedups.get(name, 1) for name in settings)


def moving(diagnosed=None):
    def diagnose(winner):
        (diagnosed if diagnosed is not None else []).append(winner.levers)
        return "memory-bound"

    return Space(lambda found: listed({"host-bound": "AS", "memory-bound": "ASB"}[found]), "host-bound", diagnose)


def test_the_search_goes_on_from_the_winner_and_reports_fresh_pairs_against_the_baseline():
    winner, stored = run(moving(diagnosed := []), product(A=2, B=3, S=0.3))
    assert steps(stored) == [
        ("A", "", "screen"),
        ("S", "", "screen"),
        ("A", "", "confirm"),
        ("AB", "A", "screen"),
        ("AB", "A", "confirm"),
        ("AB", "", "confirm"),
    ]
    assert diagnosed == [("A",), ("A", "B")]
    assert winner == stored[-1] and assess(winner, 0.02).speedup == pytest.approx(6, rel=0.1)
    step = assess(stored[-2], 0.02)
    assert (step.verdict, step.speedup) == ("inconclusive", pytest.approx(3, rel=0.1))
    assert "against the winner so far" in step.reason


def test_a_search_resumes_after_any_verdict_and_repeats_none():
    speedup = product(A=2, B=3, S=0.3)
    _, whole = run(moving(), speedup)
    for done in range(len(whole) + 1):
        winner, rest = run(moving(), speedup, whole[:done])
        assert steps(rest) == steps(whole[done:])
        assert winner.candidate.levers == ("A", "B")


def test_a_lever_that_did_nothing_is_tried_again_only_when_the_bottleneck_has_moved():
    def speedup(settings):
        return (2 if "A" in settings else 1) * (1 if "B" not in settings else 2 if "A" in settings else 0.9)

    for after, levers in (("host-bound", ("A",)), ("unknown", ("A",)), ("sync-bound", ("A", "B"))):
        winner, stored = run(Space(lambda _: listed("AB"), "host-bound", lambda _, after=after: after), speedup)
        assert winner.candidate.levers == levers
        assert any(each.against != BASELINE for each in stored) == (len(levers) == 2)


def test_what_changed_the_output_is_never_tried_in_any_company():
    tried = []

    def speedup(settings):
        if "S" in settings:
            tried.append(settings)
            raise Refused("rolled-back", "differs")
        return product(A=2, B=3)(settings)

    assert run(moving(), speedup)[0].candidate.levers == ("A", "B")
    assert tried == [{"S": "1"}]


def test_a_winner_that_is_refused_in_a_later_run_ends_the_search_with_nothing():
    def speedup(settings):
        if diagnosed and settings == {"A": "1"}:
            raise Refused("rolled-back", "differs")
        return product(A=2, B=3)(settings)

    winner, stored = run(moving(diagnosed := []), speedup)
    assert (winner, steps(stored)[-1], stored[-1].refusal) == (None, ("A", "", "recheck"), ("rolled-back", "differs"))
    assert run(moving(), speedup, stored) == (None, [])


def test_two_gains_of_15_percent_compound_through_noise_and_short_budgets():
    two = compound("two gains, 60 runs a week", 60)
    assert two["mean_gain"] >= 0.9 and two["mean_rider"] <= 0.05 and abs(two["mean_error"]) < 0.01
    assert compound("the bottleneck moves", 60)["mean_gain"] >= 0.9


SIZE = Knob(env="N", range=(1, 1024), scale="log")


def bell(settings):
    if int(settings.get("N", 1)) > 512:
        raise Refused("oom", "ran out of memory")
    return 4 ** math.exp(-((math.log2(int(settings["N"])) - 6) ** 2) / 8) if "N" in settings else 1


def test_a_range_is_searched_silently_and_alike_each_time_and_an_idle_one_is_left_unset(capfd):
    space = Space(lambda _: [], sampler=Sampler([SIZE, Knob(env="IDLE", range=(0, 100))], 7))
    winner, stored = run(space, bell)
    assert list(winner.candidate.settings) == ["N"] and bell(winner.candidate.settings) > 3.5
    assert run(space, bell)[1] == stored
    assert capfd.readouterr() == ("", "")


def test_a_range_resumes_with_new_points_after_the_levers():
    space, stored, weeks = Space(lambda _: listed("A"), sampler=Sampler([SIZE], 7)), [], 0
    winner = "paused"
    while winner == "paused" and weeks < 20:
        winner, more = run(space, lambda given: bell(given) * product(A=2)(given), [*stored], limit=26)
        stored, weeks = stored + more, weeks + 1
    points = [each.candidate.settings["N"] for each in stored if each.sampled]
    assert weeks > 2 and len(points) == len(set(points)) == space.sampler.points
    assert steps(stored)[:2] == [("A", "", "screen"), ("A", "", "confirm")]
    assert winner.candidate.levers == ("A", "N") and winner.against == BASELINE


def test_knobs_that_help_only_together_are_found():
    knobs = [Knob(env=name, values=["1", "2"]) for name in "XY"]
    choices = [(Candidate(levers=(k.name,), settings={k.name: v}), None) for k in knobs for v in k.values]
    together = {"X": "2", "Y": "1"}
    winner, _ = run(Space(lambda _: choices, sampler=Sampler(knobs, 7)), lambda given: 2 if given == together else 1)
    assert winner.candidate.settings == together


def test_without_optuna_the_listed_candidates_work_and_the_range_is_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    winner, stored = run(Space(lambda _: listed("A"), sampler=Sampler([SIZE], 7)), product(A=2))
    assert winner.candidate.levers == ("A",)
    assert stored[-1].refusal[0] == "skipped" and "Optuna is missing or broken" in stored[-1].refusal[1]
