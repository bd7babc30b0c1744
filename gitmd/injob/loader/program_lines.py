"""Finds the line of the program's own that a reason for standing back is about, as " (at train.py:12)" or ""."""

from __future__ import annotations

import os
import re
import sys
import traceback
import types
from collections.abc import Collection
from typing import Any

from ..purity import call_tracer, spelling
from ..torchutil import process_state

_PLACE = re.compile(r" \(at .*:\d+\)$")
_FETCHER = "torch.utils.data._utils.fetch"


def _is_own(code: types.CodeType, table: dict[str, Any]) -> bool:
    is_standard = str(table.get("__name__")).partition(".")[0] in sys.stdlib_module_names
    is_generated = code.co_filename.startswith("<")
    return not (is_standard or is_generated or process_state.is_gitm(table) or process_state.is_installed(code.co_filename))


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


def naming(seen: call_tracer.Reads, names: Collection[object]) -> str:
    """Of those that have run, the first that spells one of the names, or else the first of all."""
    lines = [(code, n) for code, (table, run) in seen.codes.items() if _is_own(code, table) for n in sorted(filter(None, run))]
    for code, number in lines:
        if (line := spelling.lines(code).get(number)) and not (line.names | line.counters).isdisjoint(names):
            return _place(code, number)
    return _place(*lines[0]) if lines else ""
