"""When a region may spend time on another graph."""

import pytest

from gitmd.injob.graphs.payback import EARLY_KINDS, MAX_INVESTMENT_S, Payback


def after(calls, usual_s, build_s=None):
    payback = Payback()
    payback.calls = calls
    payback.note_eager_call(usual_s)
    if build_s:
        payback.note_build(build_s)
    return payback


def visits_until_built(payback, kind, has_gradients=True):
    return next(visit for visit in range(1, 99) if payback.visit(0, kind, has_gradients))


@pytest.mark.parametrize(("build_s", "usual_s", "visits"), [(None, 0.1, 1), (0.05, 0.001, 1), (1.4, 0.1, 5)])
def test_only_a_costly_shape_must_come_several_times(build_s, usual_s, visits):
    assert visits_until_built(after(5000, usual_s, build_s), kind=1) == visits


def test_where_every_call_brings_a_new_shape_a_costly_one_waits():
    payback, built = after(0, 0.1, 2.4), []
    for kind in range(40):
        payback.calls += 1
        built.append(payback.visit(0, kind, True))
    assert not any(built)


def test_new_shapes_are_built_at_once_only_while_they_are_few_or_most_come_again():
    payback = after(1000, 0.025, 0.15)
    assert [payback.visit(0, kind, False) for kind in range(20)] == [True] * EARLY_KINDS + [False] * (20 - EARLY_KINDS)
    assert [payback.visit(0, kind, False) for kind in range(EARLY_KINDS, 20)] == [False] * 3 + [True] * 9
    assert payback.visit(0, 20, False)


def test_a_shape_that_comes_again_by_chance_among_many_must_earn_its_graph():
    payback, built = after(1000, 0.025, 0.15), []
    for kind in range(100, 200):
        built += [payback.visit(0, each, False) for each in (kind, kind + 100, kind + 200, kind - 50)]
    assert not any(built[EARLY_KINDS:])
    payback.visit(0, 0, False)
    assert [payback.visit(0, 0, False) or payback.visit(0, -each, False) for each in range(1, 6)] == [False] * 4 + [
        True
    ]


@pytest.mark.parametrize("build_s", [0.15, 1.5])
def test_only_a_cheap_shape_that_has_come_again_is_expected_to_get_its_graph(build_s):
    payback = after(1000, 0.025, build_s)
    for kind in (1, 2, 1):
        payback.visit(0, kind, False)
    assert [payback.will_soon_build(kind) for kind in (1, 2, 3)] == [build_s < 1, False, False]


def test_shapes_that_were_built_at_once_and_then_replayed_count_as_coming_again():
    payback = after(1000, 0.025, 0.15)
    for kind in [*range(20)] * 2:
        payback.visit(0, kind, False)
    for kind in range(20, 200):
        assert payback.visit(0, kind, False)
        payback.note_visit(0, kind)
    assert sum(payback.visit(0, kind, False) for kind in range(200, 999)) == 200


def test_replays_earn_more_graphs_than_the_first_investment_buys():
    payback = after(1000, 0.025)
    assert payback.credit_s(0, is_proved=True) == MAX_INVESTMENT_S
    assert payback.credit_s(800, is_proved=True) == pytest.approx(MAX_INVESTMENT_S + 10)


def test_a_lever_on_trial_gets_credit_by_how_much_the_region_is_called():
    assert after(40, 0.025).credit_s(0, is_proved=False) == pytest.approx(3)
