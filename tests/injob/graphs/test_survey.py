"""The survey finds the outermost function of a step, and comes again when the program changes its pace."""

import sys
import types

import pytest
import torch

from gitmd.injob.graphs import survey


class Layer(torch.nn.Module):
    def forward(self, x, on_layer):
        on_layer()
        return x.sin().cos()


class Deep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer() for _ in range(50))

    def forward(self, x, on_layer):
        for layer in self.layers:
            x = layer(x, on_layer)
        return x


def update(x):
    return x.tanh()


@pytest.mark.parametrize("first_layer", [0, 3, 49])
def test_a_survey_that_begins_inside_a_long_call_sees_the_whole_step_and_ends(monkeypatch, first_layer):
    monkeypatch.setattr(survey, "MIN_EVENTS", 20)
    monkeypatch.setattr(survey, "MIN_CALL_S", 0)
    monkeypatch.setattr(survey, "MAX_S", 600)
    found, layers, model = [], iter(range(1000)), Deep()
    unsettled = []
    context = types.SimpleNamespace(calls=None, gate=types.SimpleNamespace(unsettled=unsettled.append))
    watching = survey.Survey(found.extend, context)
    for _ in range(3):
        update(model(torch.ones(2), lambda: next(layers) == first_layer and watching.start()))
    has_ended = sys.getprofile() is None
    watching.stop()
    assert has_ended and len(unsettled) == 1
    assert {Deep.forward, Layer.forward, update} <= set(found)


def test_a_survey_is_due_at_once_when_start_up_gives_way_to_the_loop():
    schedule, activity, due = survey.Schedule(), 0, []
    for poll in range(40):
        activity += 300 if poll < 24 else 5000
        due += [poll / 4] * schedule.is_due(poll / 4, activity, must_wait=False)
    assert due == [0, 1, 4, 6, 7]
