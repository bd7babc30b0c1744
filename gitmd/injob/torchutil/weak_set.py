"""A set that keeps no member alive, and runs no Python when one dies."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

Member = TypeVar("Member")


class WeakSet(Generic[Member]):
    """By identity. `weakref.WeakSet` has a callback in Python, in which a signal handler's exception would be lost."""

    def __init__(self) -> None:
        self._references: dict[int, weakref.ref[Member]] = {}

    def add(self, member: Member) -> None:
        self._references[id(member)] = weakref.ref(member, functools.partial(self._references.pop, id(member)))

    def discard(self, member: Member) -> None:
        self._references.pop(id(member), None)

    def clear(self) -> None:
        self._references.clear()

    def __len__(self) -> int:
        return len(self._references)

    def __iter__(self) -> Iterator[Member]:
        return iter([member for each in list(self._references.values()) if (member := each()) is not None])
