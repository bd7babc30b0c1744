"""Takes arguments and results apart into tensors and a hashable outline, and puts them together again."""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Container, Sequence
from typing import Any

import torch

from . import process_state, value_kinds
from .process_state import Unfit

MAX_PARTS = 2000
_ATOMS = {type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size}
_VALUE, _TENSOR, _SEQUENCE, _OBJECT, _AGAIN = range(5)


class _Same:
    """An object that is older than the call, and is handed out itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Same) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def _base(cls: type) -> Any:
    return next(base for base in (collections.OrderedDict, dict, object) if issubclass(cls, base))


class Parts:
    """A call's result comes with `older`, the ids of what the call could reach, and may hold new objects."""

    def __init__(self, value: Any, older: Container[int] | None = None) -> None:
        self.tensors: list[Any] = []
        self._older, self._places = older, dict[int, int]()
        self._made: dict[int, int] = {}
        self.outline = self._split(value)

    def _split(self, value: Any) -> Any:
        cls = type(value)
        if cls in _ATOMS or isinstance(value, enum.Enum):
            return _VALUE, value, cls
        if cls is float:
            return _VALUE, value, math.copysign(1, value)
        if isinstance(value, torch.Tensor):
            if not process_state.is_ordinary(value) or value.__dict__:
                raise Unfit("passes a tensor that is not plain")
            if id(value) not in self._places:
                self._places[id(value)] = len(self.tensors)
                self.tensors.append(value)
            return _TENSOR, self._places[id(value)]
        if self._older is not None and (id(value) in self._older or value_kinds.kind_of(cls) == "constant"):
            return _VALUE, _Same(value)
        if isinstance(value, tuple) and not hasattr(value, "__dict__") and len(value) < MAX_PARTS:
            return _SEQUENCE, cls, tuple(map(self._split, value))
        if id(value) in self._made:
            return _AGAIN, self._made[id(value)]
        if id(value) in self._places or len(self._places) > MAX_PARTS:
            raise Unfit("passes a structure that is too large, or holds itself")
        self._places[id(value)] = -1
        outline = self._split_mutable(value, cls)
        self._made[id(value)] = len(self._made)
        return outline

    def _split_mutable(self, value: Any, cls: type) -> Any:
        if cls is list and len(value) < MAX_PARTS:
            return _SEQUENCE, cls, tuple(map(self._split, value))
        if cls in (dict, collections.OrderedDict) or (self._older is not None and value_kinds.is_bare(cls)):
            items = _base(cls).items(value) if isinstance(value, dict) else ()
            tables = items, getattr(value, "__dict__", {}).items()
            return _OBJECT, cls, *(tuple(map(self._split, table)) for table in tables)
        raise Unfit(f"passes a {cls.__name__}")


def join(outline: Any, tensors: Sequence[Any]) -> Any:
    return _join(outline, tensors, [])


def _join(outline: Any, tensors: Sequence[Any], made: list[Any]) -> Any:
    kind, head = outline[:2]
    if kind in (_TENSOR, _AGAIN):
        return tensors[head] if kind == _TENSOR else made[head]
    if kind == _VALUE:
        return head.value if type(head) is _Same else head
    value: Any = [_join(part, tensors, made) for part in outline[2]]
    if kind == _OBJECT:
        items, value = value, (base := _base(head)).__new__(head)
        for key, item in items:
            base.__setitem__(value, key, item)
        if outline[3]:
            vars(value).update([_join(part, tensors, made) for part in outline[3]])
    elif head is not list:
        return tuple.__new__(head, value) if hasattr(head, "_make") else head(value)
    made.append(value)
    return value
