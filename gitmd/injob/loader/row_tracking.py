"""Containers too large to compare before each batch. A worker notes which rows it reads, and only those are compared.

While it fetches, each container's type is `Watched`, in place, so every path to it is covered and all other uses fail.
"""

from __future__ import annotations

import ctypes
import operator
import re
from collections.abc import Callable
from typing import Any

import torch

from ..torchutil.memory_spans import span
from .batch_codec import Packed

Keys = dict[int, list[Any]]  # by the container's address

MISUSE = "uses a large container other than by reading plain rows"
SMALL_ROW_BYTES = 4096
_PLAIN = {"ndarray", "bool", *(f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64))}
_SIZE, _DTYPE = operator.attrgetter("nbytes"), operator.attrgetter("dtype")
_LAYOUT = operator.attrgetter("dtype.str", "shape", "strides")
_METADATA = {"shape", "ndim", "dtype", "device", "size", "dim", "numel", "__class__"}
_TYPE_OFFSET, _READABLE = object.__basicsize__ - 8, 0x100
_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def _row(container: Any, key: Any) -> Any:
    return (key in container, container.get(key)) if type(container) is dict else container[key]


def is_sparse(value: Any) -> bool:
    """One of SciPy's matrices of compressed rows."""
    return type(value).__module__ == "scipy.sparse._csr" and value.ndim == 2


def _is_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and type(value).__name__ in ("ndarray", "memmap")


def header(container: Any) -> object:
    if type(container) in (list, tuple, dict):
        return len(container)
    if is_sparse(container):
        return type(container), container.shape, container.dtype, container.indices.dtype
    strides = container.stride() if isinstance(container, torch.Tensor) else container.strides
    return type(container), container.shape, container.dtype, strides, getattr(container, "requires_grad", None)


def _row_bytes(container: Any) -> tuple[memoryview, int]:
    """Its memory and the size of a row, or 0 if that does not lie in one piece."""
    if type(container) is torch.Tensor and container.is_contiguous():
        start = container.data_ptr()
    elif _is_array(container) and container.flags.c_contiguous:
        start = span(container)[0]
    else:
        return memoryview(b""), 0
    return _memory(start, container.nbytes, _READABLE), container.nbytes // len(container)


def _as_one(rows: list[Any]) -> object:
    """Many small NumPy values take far less time to compare as one."""
    are_plain = all(each.__module__ == "numpy" and each.__name__ in _PLAIN for each in set(map(type, rows)))
    if not (rows and are_plain) or max(map(_SIZE, rows)) > SMALL_ROW_BYTES:
        return rows
    if any(each.kind not in "biufc" for each in set(map(_DTYPE, rows))):
        return rows
    firsts: dict[int, int] = {}  # of rows that are one object
    forms = [(firsts.setdefault(id(each), place), each.ndim or type(each).__name__) for place, each in enumerate(rows)]
    return repr((forms, list(map(_LAYOUT, rows)))), b"".join([each.tobytes() for each in rows])


def gather(containers: dict[int, Any], keys: Keys) -> Packed:
    found: list[object] = []
    for address, each in keys.items():
        container = containers[address]
        if type(container) in (list, tuple, dict) or set(map(type, each)) != {int}:
            found.append(_as_one([_row(container, key) for key in each]))
        elif isinstance(container, torch.Tensor):
            found.append(container.index_select(0, torch.tensor(each) % len(container)))
        else:
            found.append(container[each])
    return Packed(found, is_row=True)


def _plain(key: Any) -> Any:
    """An equal key made of built-in values, which can be kept and pickled. Raises LookupError if there is none."""
    if type(key) is tuple:
        return tuple(map(_plain, key))
    if type(key) is slice:
        return slice(*_plain((key.start, key.stop, key.step)))
    if type(key) in (int, str, type(None), type(...)) or (type(key) is list and set(map(type, key)) <= {int}):
        return key[:] if type(key) is list else key
    if type(key).__name__ == "str_":
        return str(key)
    if getattr(key, "ndim", None) in (0, 1) and re.fullmatch(r"(torch\.)?(int\d+|uint(16|32|64))", str(key.dtype)):
        return key.tolist()
    raise LookupError


class Watch:
    """For one fetch in a worker. The garbage collector must be off, since it would misread retyped objects."""

    def __init__(self, containers: dict[int, Any], stop: Callable[[str], Any], pause: Any, resume: Any) -> None:
        """`pause` and `resume` let gitm's own code past the fence."""
        self.keys: Keys = {}
        self.rows: list[tuple[int, Any, Packed, list[bytes]]] = []
        self._containers, self._stop, self._pause, self._resume = containers, stop, pause, resume
        self.types = {address: id(type(each)) for address, each in containers.items()}
        self._slots = {address: ctypes.c_void_p.from_address(address + _TYPE_OFFSET) for address in containers}
        self._bytes = {address: _row_bytes(each) for address, each in containers.items()}
        self._dense_rows: list[tuple[memoryview, bytes]] = []

    def _retype(self, address: int, cls: int) -> None:
        self._slots[address].value = cls

    def __enter__(self) -> Watch:
        Watched.watch = self
        for address in self.types:
            self._retype(address, id(Watched))
        return self

    def __exit__(self, *_: object) -> None:
        for pair in self.types.items():
            self._retype(*pair)

    def use(self, container: Any, action: Callable[[Any], Any], *key: Any) -> Any:
        self._pause()
        self._retype(id(container), self.types[id(container)])
        try:
            if key:
                self.keys.setdefault(id(container), []).append(plain := _plain(*key))
                if not is_sparse(container):  # a sparse row is a copy, so the fetch cannot change the matrix
                    row = Packed(_row(container, plain), is_row=True)
                    self.rows.append((id(container), plain, row, row.contents()))
            return action(container)
        except Exception:
            return self.refuse()
        finally:
            self._retype(id(container), id(Watched))
            self._resume()

    def row(self, container: Any, key: Any) -> Any:
        """The commonest use, made quick: a row of a plain tensor or array, which lies in one piece."""
        address = id(container)
        memory, size = self._bytes[address]
        if not size or type(key) is not int or not 0 <= key * size < len(memory):
            return self.use(container, lambda real: real[key], key)
        row, slot = memory[key * size : (key + 1) * size], self._slots[address]
        self.keys.setdefault(address, []).append(key)
        self._dense_rows.append((row, bytes(row)))
        watched, slot.value = slot.value, self.types[address]
        try:
            return container[key]
        finally:
            slot.value = watched

    def refuse(self) -> Any:
        self._stop(MISUSE)

    def is_intact(self) -> bool:
        return all(bytes(row) == before for row, before in self._dense_rows) and all(
            Packed(_row(self._containers[address], key), is_row=True).contents() == contents
            for address, key, _, contents in self.rows
        )

    def spans(self) -> list[tuple[int, int]]:
        return [span(array) for row in self.rows for array in row[2].arrays]


class _WatchedType(type):
    """Stops the worker at `type(x) == list`, which would be false here and true in the program."""

    def __eq__(cls, other: object) -> bool:
        return Watched.watch.refuse() if id(other) in Watched.watch.types.values() else other is cls

    __hash__ = type.__hash__


class Watched(metaclass=_WatchedType):
    __slots__ = ()
    watch: Watch

    def __getitem__(self, key: Any) -> Any:
        return Watched.watch.row(self, key)

    def __len__(self) -> Any:
        return Watched.watch.use(self, len)

    def __contains__(self, key: Any) -> Any:
        return Watched.watch.use(self, lambda real: dict.__contains__(real, key), key)

    def __getattribute__(self, name: str) -> Any:
        use = Watched.watch.use
        if not use(self, lambda real: hasattr(real, name)):
            raise AttributeError(name)
        if name == "get":
            return lambda key, default=None: use(self, lambda real: dict.get(real, key, default), key)
        if name == "getrow":
            return lambda key: use(self, lambda real: real.getrow(key), key)
        if name not in _METADATA:
            return Watched.watch.refuse()
        value = use(self, lambda real: getattr(real, name))
        return (
            (lambda *args: use(self, lambda real: getattr(real, name)(*args)))
            if name != "__class__" and callable(value)
            else value
        )

    def _refuse(self, *_: object) -> Any:
        return Watched.watch.refuse()

    __iter__ = __eq__ = __ne__ = __repr__ = __setattr__ = __setitem__ = __delitem__ = _refuse
