"""The real search and gate, on seeded simulated timings. benchmarks/gate.py runs many more."""

import random

import pytest

from benchmarks.gate import SimulatedBench, simulate
from gitmd.gate import pairs
from gitmd.gate.evidence import Candidate, Census, Conditions, Moved, OutOfBudget
from gitmd.gate.pairs import Gate
from gitmd.gate.verdict import assess
from gitmd.tuning.search import search


@pytest.mark.parametrize("drift", ["none", "random walk, 2% a run"])
def test_no_ops_are_almost_never_kept_and_a_true_gain_almost_always(drift):
    assert simulate(drift, 1.0, 600)["kept_share"] <= 0.01
    assert simulate(drift, 1.15, 300)["kept_share"] >= 0.9


class Recording(SimulatedBench):
    def __init__(self, speedups, limit=1000):
        super().__init__(random.Random(0), "none", speedups)
        self.order, self.limit = [], limit

    def time(self, candidate):
        self.order.append(candidate.levers)
        return super().time(candidate)


def choices(names):
    return [(Candidate(levers=(name,), settings={name: "1"}), None) for name in names]


def test_the_reported_figure_comes_from_fresh_balanced_pairs():
    bench, stored = Recording({"A": 1.15}), []
    winner = search(Gate(bench, 0.02, random.Random(1)), choices("A"), [], 0.02, None, stored.append)
    screen, confirm = stored
    assert winner == confirm and not set(screen.pairs) & set(confirm.pairs)
    firsts = bench.order[-2 * len(confirm.pairs) :: 2]
    assert abs(firsts.count(()) - firsts.count(("A",))) <= 1
    assert firsts not in (sorted(firsts), sorted(firsts, reverse=True))


def test_a_confirmation_spoiled_by_one_slow_run_is_followed_by_a_larger_one():
    class Disturbed(Recording):
        def time(self, candidate):
            sample = super().time(candidate)
            slowed = candidate.levers and self.order.count(("A",)) == 4
            return sample.model_copy(update={"seconds": sample.seconds * 3}) if slowed else sample

    stored = []
    search(Gate(Disturbed({"A": 3.0}), 0.02, random.Random(0)), choices("A"), [], 0.02, None, stored.append)
    assert [assess(each, 0.02).verdict for each in stored[1:]] == ["inconclusive", "kept"]
    assert len(stored[2].pairs) >= 2 * len(stored[1].pairs)


def test_a_search_cut_short_every_week_keeps_a_clear_gain_early_and_screens_each_candidate_once():
    speedups, stored, winner = {"A": 0.5, "B": 2.0, "C": 0.6, "D": 0.7, "E": 0.4, "F": 0.5}, [], None
    for weeks in range(1, 10):  # noqa: B007
        try:
            winner = search(
                Gate(Recording(speedups, 13), 0.02, random.Random(0)),
                choices(speedups),
                [*stored],
                0.02,
                None,
                stored.append,
            )
            break
        except OutOfBudget:
            continue
    assert weeks > 1
    assert ["".join(each.candidate.levers) for each in stored] == ["A", "B", "B", "BC", "BD", "BE", "BF"]
    assert assess(winner, 0.02).verdict == "kept"


LOADED = Conditions(own_cpus=1, others_cpus=7, held_back_s=None, power_limited=None, disturbed="others used 7 CPUs")


class Loaded(Recording):
    """The runs that `when` picks by their number take three times as long, and say so."""

    def __init__(self, when, limit=1000):
        super().__init__({"A": 1.5}, limit)
        self.when = when

    def time(self, candidate):
        sample = super().time(candidate)
        loaded = sample.model_copy(update={"seconds": 3 * sample.seconds, "conditions": LOADED})
        return loaded if self.when(self.runs) else sample


def stored_by(bench, names="A", earlier=(), min_gain=0.02):
    stored = []
    search(Gate(bench, min_gain, random.Random(0)), choices(names), earlier, min_gain, None, stored.append)
    return stored


def test_a_disturbed_run_is_repeated_and_does_not_count():
    screen, confirm = stored_by(Loaded(lambda run: run in (2, 12)))
    assert (len(screen.repeated), len(confirm.repeated)) == (1, 1)
    assert max(confirm.baseline_s) < 2 and not any(sample.disturbed for pair in confirm.pairs for sample in pair)
    judged = assess(confirm, 0.02)
    assert (judged.verdict, judged.speedup) == ("kept", pytest.approx(1.5, rel=0.1))
    assert "disturbed runs repeated: 1" in judged.reason


def test_a_load_that_never_ends_is_marked_and_not_waited_out():
    stored = stored_by(Loaded(lambda run: True))
    assert sum(len(each.repeated) for each in stored) == pairs.MAX_REPEATS
    assert "runs were disturbed (others used 7 CPUs)" in assess(stored[-1], 0.02).reason


def test_a_load_that_comes_and_goes_adds_a_bounded_share_of_runs():
    bench = Loaded(lambda run: run % 2)
    repeats = sum(len(each.repeated) for each in stored_by(bench))
    assert 0 < repeats <= pairs.FREE_REPEATS + pairs.REPEAT_SHARE * (bench.runs - repeats)


def test_repeats_leave_a_confirmation_the_runs_that_it_needs():
    gate = Gate(bench := Loaded(lambda run: False), 0.02, random.Random(0))
    screen = gate.screen(choices("A")[0][0])
    bench.limit, bench.when = bench.runs + 8, lambda run: run == bench.limit - 5
    confirm = gate.confirm(screen)
    assert not confirm.repeated and any(sample.disturbed for pair in confirm.pairs for sample in pair)


class Counting(Recording):
    def census(self, candidate):
        moved = Moved(kernel="small", pairs_ns=((100, 85), (100, 85)), interval=(-0.16, -0.14), share=0.002)
        return Census(pairs=2, kernels=3, moved=(moved,))


def test_the_census_is_reported_where_wall_time_is_inconclusive_and_keeps_nothing():
    stored = stored_by(Counting({"A": 1.0, "B": 0.3}), "AB", min_gain=0)
    [counted] = [each for each in stored if each.census]
    judged = assess(counted, 0)
    assert (counted.candidate.levers, judged.verdict) == (("A",), "inconclusive")
    assert "census: small changed its time by -15.0% (-16.0% to -14.0%), and was 0.2% of the run" in judged.reason
    assert stored_by(Counting({}), "AB", stored, min_gain=0) == []


def test_a_search_with_a_winner_takes_no_census():
    assert not any(each.census for each in stored_by(Counting({"A": 1.0, "B": 2.0}), "AB"))
