"""Python's and NumPy's global random numbers. No tracer sees a call to NumPy's, so their states are compared."""

from __future__ import annotations

import pickle
import random
import sys
import types
from typing import Any

_STATE_METHODS = {"seed", "getstate", "setstate", "get_state", "set_state"}


def states() -> object:
    numpys = getattr(sys.modules.get("numpy.random"), "get_state", None)
    return random.getstate(), numpys and pickle.dumps(numpys(legacy=False))


def _is_theirs(value: Any) -> bool:
    if type(value) not in (types.MethodType, types.BuiltinMethodType) or (owner := value.__self__) is None:
        return False
    return owner is vars(random)["_inst"] or owner is getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)


def is_draw(value: Any) -> bool:
    """Whether it is a function such as `np.random.normal`. A line may spell its name without calling it, as in
    `if self.rate and random() < self.rate`, and a real call shows in the states."""
    return _is_theirs(value) and value.__name__ not in _STATE_METHODS


def is_unseen(value: Any) -> bool:
    """Whether it reads or sets a whole state. A call that sets one and then draws may leave it as it was."""
    is_numpys_seed = value is getattr(sys.modules.get("numpy.random"), "seed", is_unseen)  # which is no method
    return is_numpys_seed or (_is_theirs(value) and value.__name__ in _STATE_METHODS)
