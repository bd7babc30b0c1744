"""When a region may spend time on another graph."""

import types

import pytest
import torch

from gitmd.injob.graphs import learning
from gitmd.injob.graphs import region as module
from gitmd.injob.graphs.region import MAX_INVESTMENT_S, Region


def region_that_has_cost(lost_s, usual_s):
    gate = types.SimpleNamespace(hopes=int, is_timing=False, is_kept=True, can_invest=lambda credit: lost_s <= credit)
    context = types.SimpleNamespace(gate=gate, graphs=gate, backward_passes=100, has_room=lambda: True)
    region = Region(context, "forward", ())
    region.eager_s, region.eager_calls = usual_s, 1
    return region


def visits_until_the_next_plan(monkeypatch, builds_s, usual_s):
    """Of a new shape, after plans that took so long to build."""
    region, state, now = region_that_has_cost(0, usual_s), types.SimpleNamespace(plans={}), [0.0]
    monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

    def build(_, state, shape, *__):
        state.plans[shape], now[0] = object(), now[0] + builds_s[shape]

    monkeypatch.setattr(learning, "build", build)
    for shape in range(len(builds_s)):
        region._build(state, shape, None, None, frozenset())
    arguments = types.SimpleNamespace(has_floats=False)
    return next(visit for visit in range(1, 99) if region._is_worth_a_plan(state, ("outline", "new"), arguments))


@pytest.mark.parametrize(
    ("has_gradients", "builds_s", "usual_s", "visits"),
    [(True, [0.05], 0.001, 1), (True, [1.5], 0.1, 3), (False, [0.9], 0.025, 1), (False, [3, 1, 1, 1, 1], 0.125, 4)],
)
def test_only_a_shape_that_is_costly_to_build_must_come_several_times(
    monkeypatch, has_gradients, builds_s, usual_s, visits
):
    with torch.set_grad_enabled(has_gradients):
        assert visits_until_the_next_plan(monkeypatch, builds_s, usual_s) == visits


def test_replays_earn_more_graphs_than_the_first_investment_buys():
    region = region_that_has_cost(MAX_INVESTMENT_S + 10, 0.025)
    region.replays = 700
    assert not region._may_spend()
    region.replays = 900
    assert region._may_spend()
