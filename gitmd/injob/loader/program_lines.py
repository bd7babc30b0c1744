"""Finds the line of the program's own that a reason for standing back is about, as " (at train.py:12)" or ""."""

from __future__ import annotations

import dis
import os
import re
import sys
import traceback
import types
from collections.abc import Iterable
from typing import Any

from ..purity import call_tracer
from ..torchutil import process_state

_PLACE = re.compile(r" \(at .*:\d+\)$")
_FETCHER = "torch.utils.data._utils.fetch"


def _is_own(code: types.CodeType, table: dict[str, Any]) -> bool:
    is_standard = str(table.get("__name__")).partition(".")[0] in sys.stdlib_module_names
    is_generated = code.co_filename.startswith("<")
    return not (
        is_standard or is_generated or process_state.is_gitm(table) or process_state.is_installed(code.co_filename)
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


def naming(seen: call_tracer.Reads, names: Iterable[str]) -> str:
    """Of those that have run, the first that spells the earliest of the names, or else the first of all."""
    spelt: dict[object, tuple[types.CodeType, int]] = {}
    for code, (table, run) in seen.codes.items():
        if _is_own(code, table):
            number = None
            starts = dict(dis.findlinestarts(code))
            for each in dis.get_instructions(code):
                if (number := starts.get(each.offset, number)) and number in run and type(each.argval) is str:
                    spelt.setdefault(each.argval, (code, number))
    found = [spelt[name] for name in names if name in spelt] or list(spelt.values())
    return _place(*found[0]) if found else ""
