import math

import pytest
from scipy import stats as reference

from gitmd.injob.shared import statistics as stats


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 7, 23, 255])
@pytest.mark.parametrize("probability", [0.0025, 0.025, 0.5, 0.975, 0.995])
def test_quantiles_match_scipy(probability, freedom):
    assert stats.t_quantile(probability, freedom) == pytest.approx(reference.t.ppf(probability, freedom), abs=1e-9)


def test_the_interval_matches_scipy():
    gains = [0.11, 0.19, 0.14, 0.08, 0.16]
    estimate = stats.paired(gains)
    assert (estimate.low, estimate.high) == pytest.approx(reference.ttest_1samp(gains, 0).confidence_interval())


def test_slow_drift_is_not_taken_for_noise():
    assert stats.pair_noise([math.exp(0.001 * run) for run in range(200)]) == pytest.approx(0.001)


def test_more_noise_needs_more_pairs():
    counts = [
        stats.confirming_pairs(stats.Estimate(0.14, 0.01, 10), [1, 1 + noise] * 5, 0.02) for noise in (0.001, 0.05, 0.5)
    ]
    assert stats.MIN_PAIRS == counts[0] < counts[1] < counts[2] == stats.MAX_PAIRS
