"""Older code often warns at every call, as `softmax` without `dim` does, and Python shows that only once.

Such a warning is noted while the call is followed, and each replay raises it again.
"""

from __future__ import annotations

import _thread
import contextlib
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ..torchutil.process_state import is_gitm
from ..torchutil.value_kinds import STAND_INS, TRAMPOLINES
from ..torchutil.warned import Warned

Raised = list[tuple[Warned, dict[str, Any]]]  # each with its module's globals
STOCK = sys.modules["_warnings"].warn


def _frames() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]


@contextlib.contextmanager
def noting(raised: Raised, give_up: Callable[[str], object]) -> Iterator[None]:
    """Meanwhile, a warning's `stacklevel` does not count gitm's frames. It must name a line inside the call, since a
    replay may have another caller."""
    if warnings.warn is not STOCK:
        yield
        return
    outside = next((depth for depth, each in enumerate(_frames()[::-1]) if id(each.f_code) in TRAMPOLINES), 0)
    threads = [_thread.get_ident()]  # none once it is over, since the program may have kept the function

    def warn(message: Any, category: Any = None, stacklevel: int = 1, *rest: Any, **options: Any) -> Any:
        if _thread.get_ident() not in threads:
            return STOCK(message, category, max(stacklevel, 1) + 1, *rest, **options)
        frames = _frames()
        levels = [n for n, each in enumerate(frames) if not (is_gitm(each.f_globals) or id(each.f_code) in TRAMPOLINES)]
        level = levels[min(max(stacklevel, 1), len(levels)) - 1]
        code, line, table = frames[level].f_code, frames[level].f_lineno, frames[level].f_globals
        is_inside = len(frames) - 1 - level > outside
        del frames
        if is_inside and type(message) is type(table.get("__name__")) is str and not (rest or options):
            raised.append((Warned(message, category or UserWarning, code.co_filename, line, table["__name__"]), table))
        else:
            give_up("warns")
        return STOCK(message, category, level + 1, *rest, **options)

    warnings.warn, STAND_INS[id(warn)] = warn, (warn, STOCK)
    try:
        yield
    finally:
        threads.clear()
        del STAND_INS[id(warn)]
        if warnings.warn is warn:
            warnings.warn = STOCK
