"""What is known of the libraries that datasets use, beyond PyTorch's operators, NumPy and Pillow's own C."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ...torchutil.value_kinds import is_standard
from ..held_state import Held
from . import files, hdf5, opencv, others, pytorch, tables, text
from .library import Guard, Library

_ALL = (
    *(pytorch.PyTorch(), opencv.OpenCv(), hdf5.Hdf5(), tables.Pandas(), tables.Arrow(), tables.Datasets()),
    *(text.Tokenizers(), text.Transformers(), others.Pillow(), others.SciPy(), others.SoundFile(), others.Geometric()),
    *(others.Patterns(), others.Hub(), files.Files(), files.Csv(), files.Xml()),
)
_BY_PACKAGE = {each.package: each for each in _ALL}
_MISSING = object()


@functools.cache
def trusting(module: object) -> Library | None:
    """The library in whose name this module's lines are not followed."""
    return next((each for each in _ALL if any(f"{module}.".startswith(f"{name}.") for name in each.trusted)), None)


def of(module: object) -> Library | None:
    return trusting(module) or _BY_PACKAGE.get(str(module).partition(".")[0])


def owning(thing: Any) -> Library | None:
    """Of a function or a class. OpenCV's functions name no module."""
    owner = getattr(thing, "__self__", None)
    found = of(thing.__module__) or of(type(owner).__module__)
    return found or (_BY_PACKAGE["cv2"] if opencv.owns(thing) else None)


def is_harmless(thing: Any) -> bool:
    """Of a function or a class in C. What is unpickled, and the files that are opened, are checked in the worker."""
    if thing.__module__ == "_pickle" and thing.__name__ in ("load", "loads"):
        return True
    return bool((library := owning(thing)) and library.is_harmless(thing))


def is_own_call(frame: Any, function: Any) -> bool:
    """One that a library makes itself, or through the standard library."""
    if pytorch.is_loading(frame.f_globals.get("__name__"), function):
        return True
    while frame.f_back and is_standard(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return bool((library := of(frame.f_globals.get("__name__"))) and function.__name__ in library.own_calls)


def watch(value: Any, held: Held) -> bool:
    return bool((library := of(type(value).__module__)) and library.watch(value, held))


@contextlib.contextmanager
def replaced(replacements: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in replacements:
            if (original := vars(owner).get(name, _MISSING)) is _MISSING:
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, original)
            setattr(owner, name, replacement)
        yield


def guards(guard: Guard) -> list[tuple[Any, str, Any]]:
    """For a worker to put in place around each fetch."""
    return [pair for each in _ALL if each.package in sys.modules for pair in each.guards(guard)]
