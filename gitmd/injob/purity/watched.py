"""Dictionaries whose entries must stay as they are, and a quick test that they have."""

from __future__ import annotations

import ctypes
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..torchutil.value_kinds import MISSING as MISSING
from ..torchutil.value_kinds import STAND_INS

MAX_SCANNED = 64  # entries of a table that is compared whole, although only some of them matter
# From Python 3.13 on, a store to an attribute can bypass the version.
_version = torch._C._dynamo.guards.dict_version if sys.version_info < (3, 13) else None
_POINTER_BYTES = ctypes.sizeof(ctypes.c_void_p)
_ITEMS_OFFSET = list.__basicsize__ - 2 * _POINTER_BYTES  # CPython's `ob_item`, before `allocated`
_memcmp = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


def _list_items(values: list[Any]) -> ctypes.c_void_p:
    return ctypes.c_void_p.from_address(id(values) + _ITEMS_OFFSET)


def _items(tables: list[Any]) -> list[Any]:
    return [*itertools.chain(*map(dict.keys, tables), *map(dict.values, tables))]


def are_same(ours: list[Any], theirs: list[Any]) -> bool:
    return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))


def have_same_pointers(ours: list[Any], theirs: list[Any]) -> bool:
    """As `are_same`, but visits no object. For lists that no other thread can change."""
    size = len(ours) * _POINTER_BYTES
    return len(ours) == len(theirs) and not (size and _memcmp(_list_items(ours), _list_items(theirs), size))


class Table:
    """The entries of one dictionary that have one of `names`, or all of them, but for those `skipped`."""

    def __init__(self, table: dict[Any, Any], names: set[str] | None, skipped: Iterable[Any]) -> None:
        self.table, self._names, self._skipped = table, names, frozenset(skipped)
        self.entries, self._values = self._current(), [] if _version else list(map(id, dict.values(table)))

    def _current(self) -> dict[Any, Any]:
        """As the program has them, whichever levers come and go."""
        entries = self._watched()
        for name in [name for name, value in entries.items() if id(value) in STAND_INS]:
            while id(entries[name]) in STAND_INS:
                entries[name] = STAND_INS[id(entries[name])][1]
            if entries[name] is MISSING:
                del entries[name]
        return entries

    def _watched(self) -> dict[Any, Any]:
        names, skipped = self._names, self._skipped
        if names is None or len(self.table) <= len(names):
            return {k: v for k, v in dict.items(self.table) if (names is None or k in names) and k not in skipped}
        return {name: self.table[name] for name in names if name in self.table and name not in skipped}

    def holds(self) -> bool:
        now, then = self._current(), self.entries
        if self._names is None:  # the order can be seen
            return are_same([*now, *now.values()], [*then, *then.values()])
        return len(now) == len(then) and all(then.get(name, MISSING) is value for name, value in now.items())

    def has_moved(self) -> bool:
        """Whether any entry has changed, watched or not, on a Python that keeps no versions."""
        return list(map(id, dict.values(self.table))) != self._values

    def changed_keys(self) -> list[Any]:
        now, then = self._current(), self.entries
        return [key for key in {**then, **now} if now.get(key, MISSING) is not then.get(key, MISSING)]


class Tables:
    """Most tables never change, and are tested together. One that changes where it does not matter is tested alone."""

    def __init__(self, tables: list[Table]) -> None:
        self._all = tables
        self._busy = [] if _version else [each for each in tables if len(each.table) > MAX_SCANNED]
        self._stamp()

    def __iter__(self) -> Iterator[Table]:
        return iter(self._all)

    def _stamp(self) -> None:
        busy = set(self._busy)
        self._quiet = [each for each in self._all if each not in busy]
        self._dicts = [each.table for each in self._quiet]
        self._stamps = list(map(_version, self._dicts)) if _version else _items(self._dicts)
        self._lengths = list(map(dict.__len__, self._dicts))

    def _are_items_same(self) -> bool:
        lengths = list(map(dict.__len__, self._dicts))
        return lengths == self._lengths and have_same_pointers(_items(self._dicts), self._stamps)

    def hold(self) -> bool:
        if _version:
            if (versions := list(map(_version, self._dicts))) != self._stamps:
                for each in itertools.compress(self._quiet, map(operator.ne, versions, self._stamps)):
                    if not each.holds():
                        return False
                self._stamps = versions
        elif not self._are_items_same():
            if not all(each.holds() for each in self._quiet):
                return False
            self._busy += [each for each in self._quiet if each.has_moved()]
            self._stamp()
            if not all(each.holds() for each in self._quiet):  # the stamp has caught another thread's change
                self._lengths = []
                return False
        return all(each.holds() for each in self._busy) if self._busy else True
