"""The parts of NumPy that are written in C and compute only from their arguments."""

from __future__ import annotations

import sys
from typing import Any

_OWNERS = {"ndarray", "ufunc", "nditer", "flatiter", "_array_converter"}
_FUNCTIONS = {
    *("array", "asarray", "asanyarray", "ascontiguousarray", "arange", "zeros", "empty", "fromiter"),
    *("c_einsum", "count_nonzero", "interp", "normalize_axis_index", "promote_types", "_unique_hash", "_make_extobj"),
}


def is_pure(function: Any) -> bool:
    owner, name, numpy = function.__self__, function.__name__, sys.modules.get("numpy")
    if numpy is None or name in ("tofile", "dump"):
        return False
    if type(owner).__name__ in _OWNERS or issubclass(type(owner), (numpy.generic, numpy.dtype)):
        return True
    return name in _FUNCTIONS and str(function.__module__).partition(".")[0] == "numpy"
