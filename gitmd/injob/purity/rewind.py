"""Puts earlier values back into the program's state, until `undo` brings back the present ones."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from .watched import MISSING, Table, are_same


def field_value(field: Any, owner: Any) -> Any:
    """`field` is the descriptor of a slot, of a cell's content, or of a function's defaults."""
    try:
        return field.__get__(owner)
    except (AttributeError, ValueError):
        return MISSING


def _swap(undo: ExitStack, put: Callable[[Any], object], present: Any, earlier: Any) -> None:
    undo.callback(put, present)
    put(earlier)


def entries(undo: ExitStack, watched: Table, cls: type | None) -> None:
    """The table of a class can be written only through `cls`."""

    def put(key: Any, value: Any) -> None:
        if cls is not None:
            type.__delattr__(cls, key) if value is MISSING else type.__setattr__(cls, key, value)
        else:
            table.pop(key, None) if value is MISSING else table.__setitem__(key, value)

    table = watched.table
    for key in watched.changed_keys():
        _swap(undo, functools.partial(put, key), table.get(key, MISSING), watched.entries.get(key, MISSING))


def field(undo: ExitStack, descriptor: Any, owner: Any, earlier: Any) -> None:
    def put(value: Any) -> None:
        descriptor.__delete__(owner) if value is MISSING else descriptor.__set__(owner, value)

    if (present := field_value(descriptor, owner)) is not earlier:
        _swap(undo, put, present, earlier)


def items(undo: ExitStack, container: Any, earlier: list[Any]) -> None:
    """Of a list, deque or set, or of a dictionary that was empty."""

    def put(content: Any) -> None:
        if type(container) is set:  # whose other items keep their places
            container.symmetric_difference_update(container ^ set(content))
        else:
            container.clear()
            container.update(content) if isinstance(container, dict) else container.extend(content)

    if not are_same(list(container), earlier):
        _swap(undo, put, container.copy(), earlier)


def elements(undo: ExitStack, array: Any, earlier: bytes) -> None:
    """Of a NumPy array."""

    def put(data: bytes) -> None:
        array[...] = sys.modules["numpy"].ndarray(array.shape, array.dtype, data)

    if (present := array.tobytes()) != earlier and len(present) == len(earlier) and array.flags.writeable:
        _swap(undo, put, present, earlier)
