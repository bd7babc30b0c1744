from tests.shape.submissions import TABLES, score


def test_no_false_match_and_nine_in_ten_true_pairs(tmp_path):
    scores = [score(table, tmp_path / "work") for table in TABLES]
    same, missed = sum(each[0] for each in scores), [name for each in scores for name in each[2]]
    assert same >= 40 and sum(each[1] for each in scores) >= 40
    assert [name for each in scores for name in each[3]] == []
    assert len(missed) <= same / 10, missed
