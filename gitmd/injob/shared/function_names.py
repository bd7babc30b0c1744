"""Names by which the next run of a program finds the functions that this run replayed.

A nested function cannot be looked up, but its name picks it out of a survey. A name only says where to look first.
The function is followed, guarded and checked like any other.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Collection
from typing import Any

MAX_NAMES, MAX_LENGTH = 32, 256
MAX_WRAPPERS = 8


def find(name: str) -> list[types.FunctionType]:
    """The function called `module:qualified.name`, and those that it wraps. The lookup runs none of the program's
    code."""
    module, _, path = name.partition(":")
    value: Any = sys.modules.get(module)
    for part in path.split("."):
        if issubclass(type(value), type):
            value = type.__getattribute__(value, "__dict__").get(part)
        elif issubclass(type(value), types.ModuleType):
            value = object.__getattribute__(value, "__dict__").get(part)
        else:
            return []
    value = value.__func__ if type(value) in (staticmethod, classmethod) else value
    found: list[types.FunctionType] = []
    while type(value) is types.FunctionType and len(found) < MAX_WRAPPERS:
        found.append(value)
        value = vars(value).get("__wrapped__")
    return found


def of(function: types.FunctionType) -> str:
    return f"{function.__module__}:{function.__qualname__}"


def of_all(functions: Collection[types.FunctionType]) -> list[str]:
    """All their names or none. If one were missing, the next run would not look for that function."""
    names = sorted(set(map(of, functions)))
    return names if len(names) <= MAX_NAMES and all(len(each) <= MAX_LENGTH for each in names) else []
