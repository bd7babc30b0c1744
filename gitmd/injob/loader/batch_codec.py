"""Turns a batch into a pickle and a list of memory spans, and back, running none of the program's code."""

from __future__ import annotations

import collections
import ctypes
import enum
import functools
import io
import json
import math
import pathlib
import pickle
import struct
import sys
import types
import weakref
from typing import Any

import torch

from ..torchutil import process_state, value_kinds
from ..torchutil.memory_spans import Span, span
from ..torchutil.process_state import Unfit

SMALL_BYTES = 4 << 20  # of a batch whose copy takes less time than handing over shared memory

memcmp = ctypes.CDLL(None).memcmp
memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
_UNCOPIED = (type, enum.Enum, types.FunctionType, types.BuiltinFunctionType)
_IMMUTABLE = (str, bytes, tuple, frozenset, pathlib.PurePath, *_UNCOPIED)
_classes: dict[int, type] = {}  # a forked worker has them at the same addresses


def _class(address: int) -> type:
    return _classes[address]


def _member(cls: Any, name: str) -> Any:
    return cls._member_map_[name]


def plain_storage(length: int) -> Any:
    return torch.empty(length, dtype=torch.uint8).untyped_storage()


def _storage(source: int, offset: int, length: int, is_resizable: bool) -> Any:
    if length > SMALL_BYTES and torch.utils.data.get_worker_info():  # it would be copied to shared memory later
        storage = torch.UntypedStorage._new_shared(length)
    elif is_resizable:
        storage = plain_storage(length)
    else:  # a storage that comes from NumPy cannot be resized, like the original
        storage = torch.from_numpy(sys.modules["numpy"].empty(length, "u1")).untyped_storage()
    ctypes.memmove(storage.data_ptr(), source + offset, length)
    return storage


def _tensor(storage: Any, dtype: str, *place: Any) -> Any:
    return torch.empty(0, dtype=getattr(torch, dtype)).set_(storage, *place)


def _array(source: int, offset: int, dtype: str, shape: Any, strides: Any) -> Any:
    array = sys.modules["numpy"].ndarray(shape, dtype, strides=strides)
    ctypes.memmove(span(array)[0], source + offset, array.nbytes)
    return array


def _blank(cls: Any) -> Any:
    return (dict if issubclass(cls, dict) else object).__new__(cls)


def _fill(blank: Any, contents: tuple[dict[str, Any], list[Any]]) -> None:
    object.__getattribute__(blank, "__dict__").update(contents[0])
    base: Any = collections.OrderedDict if isinstance(blank, collections.OrderedDict) else dict
    for pair in contents[1]:
        base.__setitem__(blank, *pair)


def _tuple(cls: Any, items: Any) -> Any:
    return tuple.__new__(cls, items)


def _reference(target: Any) -> Any:
    return weakref.ref(target)


class Packed(pickle.Pickler):
    """Raises Unfit on what it cannot rebuild exactly. With `is_row`, the result is only for comparing, and holds a
    view's own elements instead of its whole storage."""

    def __init__(self, value: Any, is_row: bool = False) -> None:
        super().__init__(file := io.BytesIO(), 4)
        self._is_row, self.length = is_row, 0
        self.spans: list[Span] = []
        self.arrays: list[Any] = []
        self.classes: list[type] = []
        self._copies: list[Any] = []
        self.dump(value)
        self.text = file.getvalue()

    def mutables(self) -> set[int]:
        found = self.memo.copy().items()
        return {key for key, (_, value) in found if not isinstance(value, _IMMUTABLE)}

    def check_round_trip(self) -> None:
        """Refuses values that unpickling would change.

        A set that is rebuilt may have another order, and `in` and `count` know a NaN only by its identity."""
        if any(type(value) in (set, frozenset) and len(value) > 1 for _, value in self.memo.copy().values()):
            raise Unfit("gives batches that hold a set")
        if pickle.BINFLOAT + struct.pack(">d", math.nan) in self.text:
            raise Unfit("gives batches that hold a NaN as a Python float")

    def write(self, address: int) -> None:
        for start, length in self.spans:
            ctypes.memmove(address, start, length)
            address += length

    def is_at(self, address: int) -> bool:
        for start, length in self.spans:
            if memcmp(address, start, length):
                return False
            address += length
        return True

    def contents(self) -> list[bytes]:
        return [self.text, *(ctypes.string_at(*each) for each in self.spans)]

    def _add(self, address: int, length: int) -> int:
        self.spans.append((address, length))
        self.length += length
        return self.length - length

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        kind = value_kinds.kind_of(cls)
        if kind == "tensor" and process_state.is_ordinary(value) and value.is_cpu and not value.requires_grad:
            return self._reduce_tensor(value)
        if cls is torch.UntypedStorage and self.arrays and value is self.arrays[-1].untyped_storage():
            # A loader's own worker moves each storage to shared memory, so there the difference is lost anyway.
            is_resizable = value.resizable() or bool(torch.utils.data.get_worker_info())
            return _storage, (self._add(value.data_ptr(), value.nbytes()), value.nbytes(), is_resizable)
        if kind == "array" and value_kinds.is_only_bytes(value):
            return self._reduce_array(value)
        if kind == "class":
            self.classes.append(_classes.setdefault(id(value), value))
            return _class, (id(value),)
        if issubclass(cls, enum.Enum) and any(value is each for each in cls._member_map_.values()):
            self.classes.append(_classes.setdefault(id(cls), cls))
            return _member, (cls, value._name_)
        if kind == "function" and value.__globals__ is globals():
            return NotImplemented
        if kind in ("constant", "record", "builtin") and (
            cls in (range, complex, torch.Size)
            or str(value.__module__ if callable(value) else cls.__module__)[:5] == "numpy"
        ):
            return NotImplemented
        if cls.__name__ == "Encoding" and cls.__module__ == "tokenizers":
            state = value.__getstate__()  # JSON, in which a pair's two texts come in either order
            return cls, (), json.dumps(json.loads(state), sort_keys=True).encode() if value.n_sequences > 1 else state
        if cls is weakref.ref and value() is not None:
            return _reference, (value(),)
        if isinstance(value, pathlib.PurePath) and cls.__module__.startswith("pathlib"):
            return cls, (str(value),)
        if kind == "object" and isinstance(value, tuple) and not cls.__dictoffset__:
            return _tuple, (cls, tuple.__getitem__(value, slice(None)))
        if kind == "object" and cls.__dictoffset__ and value_kinds.is_bare(cls):
            base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            items = list(base.items(value)) if isinstance(value, dict) else []
            return _blank, (cls,), (object.__getattribute__(value, "__dict__"), items), None, None, _fill
        raise Unfit(f"handles a {cls.__name__} that a worker cannot pass on")

    def _reduce_tensor(self, tensor: Any) -> Any:
        if type(tensor) is not torch.Tensor or tensor.__dict__:
            raise Unfit("handles a tensor with attributes")
        self.arrays.append(tensor)
        layout = str(tensor.dtype)[6:], tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        if not self._is_row:
            return _tensor, (tensor.untyped_storage(), *layout)
        self._copies.append(dense := tensor.contiguous())
        return _tensor, (self._add(dense.data_ptr(), dense.nbytes), *layout)

    def _reduce_array(self, array: Any) -> Any:
        self.arrays.append(dense := array)
        if not (array.flags.c_contiguous or array.flags.f_contiguous):
            self._copies.append(dense := array.copy())
        is_plain = type(array).__name__ == "ndarray" and array.flags.writeable
        is_plain = is_plain and not array.dtype.metadata and array.dtype == array.dtype.str
        if not self._is_row and (dense is not array or not is_plain):
            raise Unfit("gives a NumPy array that is not plain")
        return _array, (self._add(*span(dense)), array.dtype.str, array.shape, array.strides)


class Compared(Packed):
    """Its text does not depend on which equal strings are one object, which unpickling changes."""

    def persistent_id(self, value: Any) -> str | None:
        return repr(value) if type(value) in (str, bytes) else None

    def equals(self, other: Compared) -> bool:
        return (
            self.text == other.text
            and [length for _, length in self.spans] == [length for _, length in other.spans]
            and not any(memcmp(ours, theirs, length) for (ours, length), (theirs, _) in zip(self.spans, other.spans))
        )


class _Unpacker(pickle.Unpickler):
    source: int  # the address of the spans

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(found, self.source) if found in (_storage, _array) else found


def unpack(text: bytes, address: int) -> Any:
    """Raises KeyError on a class that this process has not packed."""
    unpacker = _Unpacker(io.BytesIO(text))
    unpacker.source = address
    return unpacker.load()
