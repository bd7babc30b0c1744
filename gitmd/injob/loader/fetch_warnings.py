"""Python shows a warning once for each line, until the filters change. Only the program's own process knows whether
it is due, so a worker notes all of a fetch's warnings, and the program raises them again with the batch."""

from __future__ import annotations

import sys
import traceback
import types
import warnings
from typing import Any

from ..torchutil.process_state import is_gitm
from ..torchutil.warned import Warned
from .libraries.library import Guard, Replacement

RESETS = "_filters_mutated", "_filters_mutated_lock_held"  # after which Python shows each warning once more
Raised = list["Warned | None"]  # None stands for a reset


def _forget_those_shown() -> None:
    with warnings.catch_warnings():
        pass


class Listener:
    """Collects the warnings of a worker's fetch, instead of showing them."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self._filters = guard, warnings.filters
        self.raised: Raised = []
        self.guards: list[Replacement] = [
            (warnings, "WarningMessage", lambda *args: guard.unfenced(self._note, *args)),
            (warnings, "_showwarnmsg", lambda _: None),
            *(guard.before(warnings, name, self._note_reset) for name in RESETS if hasattr(warnings, name)),
        ]

    def begin(self) -> None:
        self.raised = []
        _forget_those_shown()

    def _note_reset(self) -> None:
        self.raised += [] if self.raised[-1:] == [None] else [None]

    def _note(self, message: Any, category: type[Warning], file: str, line: int, *_: object) -> None:
        frames = (each for each, at in traceback.walk_stack(None) if (each.f_code.co_filename, at) == (file, line))
        table = next((each.f_globals for each in frames), {})
        module = sys.modules.get(table.get("__name__", ""))
        if warnings.filters is not self._filters or not module or vars(module) is not table or is_gitm(table):
            self._guard.stop("warns")
        if not all(type(each) is types.WrapperDescriptorType for each in (category.__init__, category.__str__)):
            self._guard.stop("raises a warning that cannot be made again from its text")
        self.raised.append(Warned(str(message), category, file, line, table["__name__"]))


def repeat(raised: Raised) -> None:
    for each in raised:
        each.repeat(vars(sys.modules[each.module])) if each else _forget_those_shown()
