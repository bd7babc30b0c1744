import pytest

from gitmd.gate.evidence import Candidate, Evidence, Sample
from gitmd.gate.verdict import assess


def evidence(times, stage="confirm", start_up_s=0):
    pairs = [(Sample(seconds=10, wall_s=12), Sample(seconds=each, wall_s=each + 2 + start_up_s)) for each in times]
    return Evidence(candidate=Candidate(), stage=stage, pairs=pairs, baseline_s=(10, 10.01, 10))


@pytest.mark.parametrize(
    ("times", "stage", "verdict"),
    [
        ((8, 8.1, 7.9, 8), "confirm", "kept"),
        ((8, 8.1, 7.9, 8), "screen", "inconclusive"),
        ((8, 8.1, 7.9), "confirm", "inconclusive"),
        ((5, 13, 6, 9), "confirm", "inconclusive"),
        ((9.9, 9.9, 9.91, 9.9), "confirm", "not-faster"),
        ((12,), "screen", "not-faster"),
    ],
)
def test_only_enough_fresh_pairs_that_clear_min_gain_are_kept(times, stage, verdict):
    assert assess(evidence(times, stage), 0.02).verdict == verdict


def test_a_one_off_cost_is_set_against_the_real_jobs_length():
    costly = evidence((8, 8.1, 7.9, 8), start_up_s=30)
    assert [assess(costly, 0.02, job_s).verdict for job_s in (None, 100, 3600)] == ["not-faster", "not-faster", "kept"]
