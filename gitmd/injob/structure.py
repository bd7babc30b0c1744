"""Takes arguments and results apart into tensors and a hashable outline, and puts them together again."""

from __future__ import annotations

import collections
import math
from collections.abc import Container, Sequence
from typing import Any

import torch

from . import hooks, state
from .hooks import Unfit

MAX_PARTS = 2000
_ATOMS = {type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size}
_VALUE, _TENSOR, _SEQUENCE, _OBJECT = range(4)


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
        self.outline = self._split(value)

    def _split(self, value: Any) -> Any:
        cls = type(value)
        if cls in _ATOMS:
            return _VALUE, value, cls
        if cls is float:
            return _VALUE, value, math.copysign(1, value)
        if isinstance(value, torch.Tensor):
            if not hooks.is_ordinary(value) or value.__dict__:
                raise Unfit("passes a tensor that is not plain")
            if id(value) not in self._places:
                self._places[id(value)] = len(self.tensors)
                self.tensors.append(value)
            return _TENSOR, self._places[id(value)]
        if self._older is not None and (id(value) in self._older or state.kind_of(cls) == "constant"):
            return _VALUE, _Same(value)
        if isinstance(value, tuple) and not hasattr(value, "__dict__") and len(value) < MAX_PARTS:
            return _SEQUENCE, cls, tuple(map(self._split, value))
        if id(value) in self._places or len(self._places) > MAX_PARTS:
            raise Unfit("passes a structure that is too large, or shares its parts")
        self._places[id(value)] = -1
        if cls is list and len(value) < MAX_PARTS:
            return _SEQUENCE, cls, tuple(map(self._split, value))
        if cls in (dict, collections.OrderedDict) or (self._older is not None and state.is_bare(cls)):
            items = _base(cls).items(value) if isinstance(value, dict) else ()
            tables = items, getattr(value, "__dict__", {}).items()
            return _OBJECT, cls, *(tuple(map(self._split, table)) for table in tables)
        raise Unfit(f"passes a {cls.__name__}")


def join(outline: Any, tensors: Sequence[Any]) -> Any:
    kind, head = outline[:2]
    if kind == _TENSOR:
        return tensors[head]
    if kind == _VALUE:
        return head.value if type(head) is _Same else head
    items = [join(part, tensors) for part in outline[2]]
    if kind == _SEQUENCE:
        return tuple.__new__(head, items) if hasattr(head, "_make") else head(items)
    value = (base := _base(head)).__new__(head)
    for key, item in items:
        base.__setitem__(value, key, item)
    if outline[3]:
        vars(value).update(join(part, tensors) for part in outline[3])
    return value
