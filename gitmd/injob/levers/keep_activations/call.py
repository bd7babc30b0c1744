"""Takes a checkpointed call apart. Programs make a new partial or closure for each, so identity says nothing."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch

from ...torchutil import process_state
from ...torchutil.process_state import Unfit

MAX_PARTS = 500
MAX_DEPTH = 16
_ATOMS = {type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size}


class Call:
    """Equal `outline`s mean the same code, objects and constants, and tensors that differ only in size and values."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.tensors: list[Any] = []
        self.objects: list[Any] = []  # whose attributes are left to a snapshot
        self.repeats: set[int] = set()  # the ids of tensors that come more than once
        self._places: dict[int, int] = {}
        self._parts: list[Any] = []
        self._add((function, args, kwargs), 0)
        self.outline = tuple(self._parts)
        self.layouts = tuple((each.shape, each.stride()) for each in self.tensors)

    def _add(self, values: Any, depth: int) -> None:
        parts = self._parts
        if len(parts) + len(values) > MAX_PARTS or depth > MAX_DEPTH:
            raise Unfit("takes a structure that is too large, or holds itself")
        parts.append(len(values))
        for value in values:
            parts.append(cls := type(value))
            if cls in _ATOMS:
                parts.append(value)
            elif cls is float:
                parts.append(value.hex())
            elif cls is tuple or cls is list:
                self._add(value, depth + 1)
            elif cls is dict:
                self._add((*value, *value.values()), depth + 1)
            elif issubclass(cls, torch.Tensor):
                parts.append(self._tensor(value))
            elif cls is functools.partial:
                self._add((value.func, value.args, value.keywords), depth + 1)
            elif cls is types.MethodType:
                self._add((value.__func__, value.__self__), depth + 1)
            elif cls is types.FunctionType:
                parts += id(value.__globals__), value.__code__
                self._add((value.__defaults__, value.__kwdefaults__, vars(value), *_cells(value)), depth + 1)
            else:
                parts.append(self._object(value, cls))

    def _tensor(self, tensor: Any) -> tuple[Any, ...]:
        if not process_state.is_ordinary(tensor) or tensor.__dict__ or tensor.is_inference():
            raise Unfit("takes a tensor that is not plain")
        place = self._places.setdefault(id(tensor), len(self.tensors))
        if place == len(self.tensors):
            self.tensors.append(tensor)
        else:
            self.repeats.add(id(tensor))
        return place, tensor.dtype, tensor.device, tensor.ndim, tensor.requires_grad

    def _object(self, value: Any, cls: type) -> int:
        if not (cls is types.BuiltinFunctionType and _is_operator(value)):
            self.objects.append(value)
        return id(value)


def _cells(function: Any) -> list[Any]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        raise Unfit("closes over a variable that has no value") from None


def _is_operator(function: Any) -> bool:
    return any(
        getattr(owner, function.__name__, None) is function for owner in (torch._C._VariableFunctions, torch._C._nn)
    )
