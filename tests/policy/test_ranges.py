import pytest

from gitmd.policy.document import DocumentError, parse
from gitmd.policy.model import Policy


def knob(text):
    return parse(f"version: 1\nknobs:\n- {{env: N, {text}}}".encode(), "p.yaml", Policy).knobs[0]


@pytest.mark.parametrize(
    ("text", "first", "last", "count"),
    [
        ("range: [1, 4]", ("1", "2"), "4", 4),
        ("range: [1.0, 4]", ("1", "1.02"), "4", 129),
        ("range: [8, 30], step: 8", ("8", "16"), "24", 3),
        ("range: [-0.2, 0.3], step: 0.1", ("-0.2", "-0.1", "0"), "0.3", 6),
        ("range: [0, 1e15]", ("0", "7812500000000"), "1000000000000000", 129),
        ("range: [1e-5, 0.1], scale: LOG", ("0.00001", "0.0000107"), "0.1", 129),
        ("range: [32, 128], step: 32, scale: log", ("32", "64", "96"), "128", 4),
    ],
)
def test_a_range_is_a_short_rising_list_of_plain_numbers(text, first, last, count):
    points = knob(text).points
    assert (points[: len(first)], points[-1], len(points)) == (first, last, count)


def test_a_log_range_between_powers_of_two_has_those_between():
    assert {str(2**power) for power in range(9)} <= set(knob("range: [1, 256], scale: log").points)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("step: 1", "either 'values' or 'range'"),
        ("values: [1], range: [1, 2]", "either 'values' or 'range'"),
        ("values: [1], scale: log", "need a 'range'"),
        ("range: 1-4", "its two ends, as in"),
        ("range: [1, 2, 3]", "its two ends, as in"),
        ("range: [4, 4]", "from low to high"),
        ("range: [1, nan]", "'nan' should be a number"),
        ("range: [1, 1e16]", "within 1e15 of zero"),
        ("range: [1e-13, 1]", "at most 12 decimals"),
        ("range: [1, 4], step: 0", "above 0 and at most 3"),
        ("range: [0, 4], scale: log", "a range above 0"),
    ],
)
def test_a_bad_range_is_named_with_its_line(text, cause):
    with pytest.raises(DocumentError, match=f"p.yaml:3: knobs.*{cause}"):
        knob(text)
