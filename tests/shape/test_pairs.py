from tests.shape.submissions import TABLES, score


def test_nine_in_ten_true_pairs_match_and_no_false_one_but_the_documented(tmp_path):
    scores = [score(table, tmp_path / "work") for table in TABLES]
    same, missed = sum(each[0] for each in scores), [name for each in scores for name in each[2]]
    assert same >= 40 and sum(each[1] for each in scores) >= 40
    assert [name for each in scores for name in each[3]] == ["edited imported module"]  # needs shape.files
    assert len(missed) <= same / 10, missed
