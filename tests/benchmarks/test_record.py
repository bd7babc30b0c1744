import pytest

from benchmarks.speed import publish, rows


def test_the_published_figures_are_the_records():
    stale = [path.name for path, text in publish.pages().items() if path.read_text() != text]
    assert not stale, "run `python -m benchmarks.speed.publish`"


@pytest.mark.parametrize(
    ("arm", "digests", "state", "equivalence"),
    [
        ("exact", ("aa", "aa"), "measured", "same bytes"),
        ("exact", ("aa", "ab"), "refuted", "same bytes in 1 of 2"),
        ("exact", ("ab", "cd"), "measured", "other bytes; plain runs differ too"),
        ("tolerant", ("ab", "ab"), "measured", "other bytes"),
    ],
)
def test_other_bytes_refute_an_exact_row(arm, digests, state, equivalence):
    row = rows.blank("lidar", arm)
    for plain, changed in digests:
        rows.add_pair(row, {"seconds": 3, "digest": plain}, {"seconds": 2, "digest": changed})
    assert (row["state"], row["equivalence"], rows.speedup(row)) == (state, equivalence, pytest.approx(1.5))
