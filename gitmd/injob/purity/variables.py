"""The places in long-lived state that have changed, and those that keep changing."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Variables:
    """Long-lived places whose values keep changing. A snapshot leaves them out, and they count as arguments."""

    entries: dict[int, tuple[dict[Any, Any], tuple[Any, ...]]] = field(default_factory=dict)  # tables, with keys
    lists: dict[int, list[Any]] = field(default_factory=dict)
    whole: set[int] = field(default_factory=set)  # the tables that code may read without spelling their keys

    def keys(self, table: object) -> tuple[Any, ...]:
        return self.entries[id(table)][1] if id(table) in self.entries else ()


@dataclass(frozen=True)
class Change:
    """An entry of a dictionary, or a whole list, that is not as a snapshot found it."""

    container: Any
    key: Any = None
    is_new: bool = False
