"""What sort of thing a value is, for a snapshot: a constant, something that it can look into, or opaque."""

from __future__ import annotations

import _thread
import collections
import contextvars
import enum
import functools
import logging
import operator
import os
import re
import sys
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

import torch

_CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, range, type(...), type(NotImplemented), re.Pattern),
    *(types.CodeType, types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.ClassMethodDescriptorType, types.GenericAlias),
    getattr(types, "UnionType", types.GenericAlias),  # from Python 3.10
    *(
        torch.dtype,
        torch.device,
        torch.Size,
        torch.layout,
        torch.memory_format,
        torch.finfo,
        torch.iinfo,
        torch.qscheme,
    ),
    *(_thread.LockType, _thread.RLock, type(sys.version_info)),
    *(torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch._ops._OpNamespace, torch._ops._Ops),
)
_HOLDERS = {
    *(object, tuple, frozenset, slice, types.CellType, types.MethodType, types.MethodWrapperType, functools.partial),
    *(types.SimpleNamespace, types.MappingProxyType, property, classmethod, staticmethod, typing.Generic),
    *(operator.itemgetter, vars(collections)["_tuplegetter"], _thread._local),
}
CONTAINERS = {dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque}
TRAMPOLINES: dict[int, tuple[types.CodeType, types.CodeType]] = {}
"""By address: the code that gitm has put into a function of the program's, and the code that it stands for."""
MISSING = object()
STAND_INS: dict[int, tuple[Any, Any]] = {}
"""By address: what gitm has put into a class or module of PyTorch's, and what was there before, or MISSING."""
_ROUTINES = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType)


@functools.lru_cache(4096)
def is_native(cls: type) -> bool:
    """Written in C, so that an instance may hold state that Python cannot see."""
    own = vars(cls)
    routines = (value for name, value in own.items() if name not in ("__dict__", "__weakref__"))
    return getattr(own.get("__new__"), "__self__", None) is cls or any(
        isinstance(value, _ROUTINES) and value.__objclass__ is cls for value in routines
    )


def _kind_of(cls: Any) -> str:
    library = str(cls.__module__).partition(".")[0]
    bases = {base.__name__ for base in cls.__mro__}
    if issubclass(cls, enum.Enum):
        return "constant" if is_library(library) else "adorned"
    is_native_enum = "__members__" in vars(cls) and not issubclass(cls, type)
    if issubclass(cls, _CONSTANTS) or library in ("typing", "typing_extensions") or is_native_enum:
        return "constant" if is_library(library) or is_native(cls) or not cls.__dictoffset__ else "adorned"
    if cls.__name__ in ("instancemethod", "_lru_list_elem", "_abc_data"):  # calls and cached results are followed
        return "constant"
    if library == "numpy" and bases & {"generic", "dtype", "ufunc", "_ArrayFunctionDispatcher", "ndarray"}:
        return "array" if "ndarray" in bases else "record" if "void" in bases else "constant"
    for base, kind in (
        (torch.Tensor, "tensor"),
        (type, "class"),
        (types.ModuleType, "module"),
        (types.FunctionType, "function"),
        (types.BuiltinFunctionType, "builtin"),
        (logging.Logger, "logger"),
        (functools._lru_cache_wrapper, "cache"),
        (weakref.ref, "reference"),
        (operator.attrgetter, "searcher"),
        (operator.methodcaller, "searcher"),
        (contextvars.ContextVar, "variable"),
    ):
        if issubclass(cls, base):
            return kind
    return "object" if set(filter(is_native, cls.__mro__)) <= _HOLDERS | CONTAINERS else "opaque"


kind_of: Callable[[Any], str] = functools.lru_cache(4096)(_kind_of)


@functools.lru_cache(4096)
def has_hidden_parts(cls: type) -> bool:
    """Whether an instance can hold values other than its attributes and, for a dictionary, its items."""
    natives = set(filter(is_native, cls.__mro__)) - {typing.Generic, types.SimpleNamespace, _thread._local}
    slots = {name for base in cls.__mro__ for name in vars(base).get("__slots__", ())} - {"__dict__", "__weakref__"}
    return bool(slots) or not natives <= {object, dict, collections.OrderedDict, collections.defaultdict}


def original_code(code: types.CodeType) -> types.CodeType:
    return TRAMPOLINES[id(code)][1] if id(code) in TRAMPOLINES else code


def code_of(function: types.FunctionType) -> types.CodeType:
    return original_code(function.__code__)


def is_bare(cls: type) -> bool:
    """Whether an instance is no more than its attributes and, for a mapping, its items."""
    is_special = hasattr(cls, "__del__") or issubclass(cls, (collections.defaultdict, _thread._local))
    return kind_of(cls) == "object" and not (is_special or has_hidden_parts(cls))


@functools.cache
def _standard_names() -> frozenset[str]:
    if sys.version_info >= (3, 10):
        return sys.stdlib_module_names
    folder = os.path.dirname(os.__file__)
    files = [name for each in (folder, f"{folder}/lib-dynload") if os.path.isdir(each) for name in os.listdir(each)]
    return frozenset([*sys.builtin_module_names, *(name.partition(".")[0] for name in files)]) - {"test"}


def is_standard(name: object) -> bool:
    """Whether the module of this name comes with Python."""
    return str(name).partition(".")[0] in _standard_names()


def is_library(name: object) -> bool:
    """Whose modules hold no settings of the user's, and so matter only by the names that a function spells out."""
    package = str(name).partition(".")[0]
    return package in ("torch", "numpy", "typing_extensions") or is_standard(name)


def is_only_bytes(array: Any) -> bool:
    """Whether a NumPy array's memory is all of its value. A subclass may hold more, such as a mask or a unit."""
    numpy = sys.modules["numpy"]
    return type(array) in (numpy.ndarray, numpy.memmap, numpy.matrix, numpy.recarray) and not array.dtype.hasobject
