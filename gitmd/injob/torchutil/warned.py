"""A warning that skipped code would have raised. Python then decides, as usual, whether it is due to be shown."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple


class Warned(NamedTuple):
    text: str
    category: type[Warning]
    file: str
    line: int
    module: str

    def repeat(self, table: dict[str, Any]) -> None:
        """`table` has the module's globals."""
        warnings.warn_explicit(*self, table.setdefault("__warningregistry__", {}))
