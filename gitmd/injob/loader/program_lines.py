"""Finds the line of the program's own that a reason for standing back is about, as " (at train.py:12)" or ""."""

from __future__ import annotations

import dis
import functools
import os
import re
import sys
import traceback
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

from ..purity import call_tracer
from ..torchutil import process_state
from ..torchutil.value_kinds import is_standard

_PLACE = re.compile(r" \(at .*:\d+\)$")
_FETCHER = "torch.utils.data._utils.fetch"


def _is_own(code: types.CodeType, table: dict[str, Any]) -> bool:
    is_generated = code.co_filename.startswith("<")
    return not (
        is_standard(table.get("__name__"))
        or is_generated
        or process_state.is_gitm(table)
        or process_state.is_installed(code.co_filename)
    )


def _place(code: types.CodeType, line: int) -> str:
    return f" (at {os.path.basename(code.co_filename)[-60:]}:{line})"


def without_place(reason: object) -> str:
    return _PLACE.sub("", str(reason))


def running() -> str:
    """The innermost one inside the present fetch."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == _FETCHER:
            break
        if _is_own(frame.f_code, frame.f_globals):
            return _place(frame.f_code, line)
    return ""


@functools.lru_cache(1024)
def _spelt(code: types.CodeType) -> list[tuple[int, str]]:
    """Each name that it spells, with its line."""
    found, number, starts = [], None, dict(dis.findlinestarts(code))
    for each in dis.get_instructions(code):
        if (number := starts.get(each.offset, number)) and type(each.argval) is str:
            found.append((number, each.argval))
    return found


def _names(seen: call_tracer.Reads) -> Iterator[tuple[str, tuple[types.CodeType, int]]]:
    for code, (table, run) in seen.codes.items():
        if _is_own(code, table):
            yield from ((name, (code, number)) for number, name in _spelt(code) if number in run)


def naming(seen: call_tracer.Reads, names: Iterable[str]) -> str:
    """Of those that have run, the first that spells the earliest of the names, or else the first of all."""
    spelt = list(_names(seen))
    found = [place for name in names for each, place in spelt if each == name] or [place for _, place in spelt]
    return _place(*found[0]) if found else ""


def taking_the_type(seen: call_tracer.Reads, names: Container[object]) -> str:
    """One that spells both `type` and one of the names."""
    spelt = list(_names(seen))
    typing = {place for name, place in spelt if name == "type"}
    return next((_place(*place) for name, place in spelt if name in names and place in typing), "")
