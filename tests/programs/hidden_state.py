"""Numbers that a call reads by roundabout ways: each with the function that reads it, and one that changes it."""

import builtins
import functools
import logging
import sys
import types

import numpy as np
import torch

KEY = "sizes"  # no reader spells it


class Scale(float):
    pass


class Meta(type):
    factors = [1]  # noqa: RUF012


def module():
    vars(made := types.ModuleType("options")).update({KEY: [1]})
    return made


def grow(owner):
    return lambda: getattr(owner, KEY).insert(0, 2)


def unless_missing():
    try:
        return LATE
    except NameError:
        return 1


def never_called():
    pass


searched, listed, held = module(), module(), module()
Table, Base = (type("Table", (), {KEY: [1]}) for _ in range(2))
instance, Made = Base(), Meta("Made", (), {})
settings = functools.cache(lambda: types.SimpleNamespace(scale=1))
bounded = functools.lru_cache(4)(lambda: [1])
log, scale, row = logging.getLogger("hidden"), Scale(1), np.ones(1, [("a", "f4")])[0]
builtins.SWITCH = scale.factor = 1

WAYS = {
    "cached object": (lambda: settings().scale, lambda: setattr(settings(), "scale", 2)),
    "cached list": (lambda: bounded()[0], lambda: bounded().insert(0, 2)),
    "getattr of a module": (lambda: getattr(searched, KEY)[0], grow(searched)),
    "vars of a module": (lambda: vars(listed)[KEY][0], grow(listed)),
    "held module": (lambda options=held: getattr(options, KEY)[0], grow(held)),
    "held library": (lambda system=sys: len(system.warnoptions) + 1, lambda: sys.warnoptions.append("")),
    "getattr of a class": (lambda: getattr(Table, KEY)[0], grow(Table)),
    "getattr of an instance": (lambda: getattr(instance, KEY)[0], grow(Base)),
    "metaclass": (lambda: Made.factors[0], lambda: Meta.factors.insert(0, 2)),
    "logger": (lambda: 1 + log.level, lambda: log.setLevel(logging.ERROR)),
    "number with attributes": (lambda: scale.factor, lambda: setattr(scale, "factor", 2)),
    "record": (lambda: float(row["a"]), lambda: row.__setitem__("a", 2)),
    "new global": (unless_missing, lambda: globals().update(LATE=2)),
    "shadowed built-in": (lambda: abs(-1), lambda: globals().update(abs=lambda _: 2)),
    "added built-in": (lambda: SWITCH, lambda: setattr(builtins, "SWITCH", 2)),  # noqa: F821
    "new in a library": (lambda: getattr(torch, "ours", 1), lambda: setattr(torch, "ours", 2)),
    "new on a function": (lambda: getattr(never_called, "scale", 1), lambda: setattr(never_called, "scale", 2)),
    "renamed class": (lambda: len(repr(Made)), lambda: setattr(Made, "__qualname__", "Renamed")),
    "renamed function": (lambda: len(never_called.__name__), lambda: setattr(never_called, "__name__", "f")),
    "new import": (lambda: 1 + ("late" in sys.modules), lambda: sys.modules.update(late=module())),
}
