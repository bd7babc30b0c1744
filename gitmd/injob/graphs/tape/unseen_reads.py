"""Methods of tensors that can read values where no dispatch mode sees it. They are replaced during a recording."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...torchutil.value_kinds import MISSING, STAND_INS

MAX_ITEMS = 16
_C, _Tensor = torch._C, torch.Tensor
_CONVERSIONS = ("__float__", "__int__", "__index__", "__bool__", "__complex__")
_TYPES = (torch.int32, torch.int64, torch.bool)
_Method = Callable[[Any], Any]
_Refuse = Callable[[str], object]


def is_a_short_list(tensor: Any) -> bool:
    """Such as a few sizes or axes, which a tape can assume. Other lists are mostly results, new at each call."""
    is_plain = type(tensor) in (_Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and not tensor.is_nested and tensor.dtype in _TYPES and 0 < tensor.numel() <= MAX_ITEMS


def _items(tensor: Any) -> Any:
    """As `tolist`, with one operator for each item."""
    return list(map(_items, tensor.unbind())) if tensor.dim() else tensor.item()


def _listing(to_list: _Method, refuse: _Refuse) -> _Method:
    def listed(tensor: Any) -> Any:
        if to_list is _C.TensorBase.tolist and is_a_short_list(tensor):
            return _items(tensor)
        refuse("calls Tensor.tolist")
        return to_list(tensor)

    return listed


def _converting(convert: _Method, refuse: _Refuse) -> _Method:
    """`torch.tensor([x, y])` reads its elements with modes switched off."""

    def converted(tensor: Any) -> Any:
        if _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Python):
            refuse("makes a tensor from the values of others")
        return convert(tensor)

    return converted


@contextlib.contextmanager
def watching(refuse: _Refuse) -> Iterator[None]:
    wrappers = {**dict.fromkeys(_CONVERSIONS, _converting), "tolist": _listing}
    own = {name: vars(_Tensor).get(name, MISSING) for name in wrappers}
    for name, wrap in wrappers.items():
        setattr(_Tensor, name, watched := wrap(getattr(_Tensor, name), refuse))
        STAND_INS[id(watched)] = watched, own[name]  # a snapshot may be compared meanwhile
    try:
        yield
    finally:
        for name, method in own.items():
            STAND_INS.pop(id(vars(_Tensor).get(name)), None)
            delattr(_Tensor, name) if method is MISSING else setattr(_Tensor, name, method)
