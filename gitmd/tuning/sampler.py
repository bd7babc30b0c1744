"""Optuna proposes values for ranges, and for several knobs together. It only proposes: the gate decides."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gitmd.policy.model import Knob

MAX_POINTS = 48
POINTS_PER_KNOB = 8
FIRST_POINTS = 6  # drawn at random
DRAWS = 16  # from each of Optuna's samplers, for one point that is new
_UNSET = ""  # no listed value is empty

Scored = tuple[Mapping[str, str], float | None]
"""Settings and their gain; None if they were refused."""


class SamplerError(Exception):
    pass


class Sampler:
    def __init__(self, knobs: Sequence[Knob], seed: int) -> None:
        self._ranges = {knob.name: knob.points for knob in knobs if knob.range}
        self._lists = {knob.name: (_UNSET, *knob.points) for knob in knobs if knob.name not in self._ranges}
        self._seed, self.names = seed, (*self._ranges, *self._lists)
        has_room = self._ranges or len(self._lists) > 1
        self.points = min(MAX_POINTS, FIRST_POINTS + POINTS_PER_KNOB * len(self.names)) if has_room else 0

    @property
    def example(self) -> dict[str, str]:
        """What stands for the whole space in a verdict."""
        ranges = {name: points[0] for name, points in self._ranges.items()}
        return ranges or {name: values[-1] for name, values in self._lists.items()}

    def _parameters(self, settings: Mapping[str, str]) -> dict[str, Any] | None:
        if not all(settings.get(name, _UNSET) in values for name, values in (self._ranges | self._lists).items()):
            return None
        places = {name: points.index(settings[name]) for name, points in self._ranges.items()}
        return places | {name: settings.get(name, _UNSET) for name in self._lists}

    def draw(self, seen: Sequence[Scored]) -> Iterator[dict[str, str]]:
        """The likeliest first. The same history gives the same points, so nothing of Optuna's need be stored."""
        try:
            for attempt in range(2 * DRAWS):
                with warnings.catch_warnings(action="ignore"):
                    if attempt % DRAWS == 0:
                        study, space = self._study(seen, guided=attempt == 0)
                    drawn = study.ask(space).params
                values = {name: self._ranges[name][drawn[name]] for name in self._ranges}
                yield values | {name: drawn[name] for name in self._lists if drawn[name] != _UNSET}
        except Exception as error:  # a broken installation may raise anything
            raise SamplerError(f"Optuna is missing or broken ({type(error).__name__})") from None

    def _study(self, seen: Sequence[Scored], guided: bool) -> tuple[Any, dict[str, Any]]:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.CRITICAL)
        kinds = optuna.distributions
        space: dict[str, Any] = {name: kinds.IntDistribution(0, len(each) - 1) for name, each in self._ranges.items()}
        space |= {name: kinds.CategoricalDistribution(values) for name, values in self._lists.items()}
        seed = (self._seed + len(seen)) % 2**32
        sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
        if guided:
            sampler = optuna.samplers.TPESampler(n_startup_trials=FIRST_POINTS, multivariate=True, seed=seed)
        study = optuna.create_study(study_name="gitm", direction="maximize", sampler=sampler)
        worst = min((score for _, score in seen if score is not None), default=0.0) - 1
        for settings, score in seen:
            if parameters := self._parameters(settings):
                value = worst if score is None else score
                study.add_trial(optuna.trial.create_trial(params=parameters, distributions=space, value=value))
        return study, space
