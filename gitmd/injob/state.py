"""A snapshot of all the Python state that some code could read, and a quick test that none of it has changed."""

from __future__ import annotations

import _thread
import collections
import contextvars
import enum
import functools
import gc
import itertools
import logging
import operator
import re
import sys
import types
import typing
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import hooks, reads
from .hooks import Unfit

MAX_ITEMS = 200_000
MAX_ARRAY_BYTES = 1 << 16

_CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, range, type(...), type(NotImplemented), re.Pattern, enum.Enum),
    *(types.CodeType, types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
    *(types.MemberDescriptorType, types.ClassMethodDescriptorType, types.GenericAlias, types.UnionType),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(logging.Logger, _thread.LockType, _thread.RLock, functools._lru_cache_wrapper),
    *(torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch._ops._OpNamespace, torch._ops._Ops),
)
_HOLDERS = {
    *(object, tuple, frozenset, slice, types.CellType, types.MethodType, types.MethodWrapperType, functools.partial),
    *(types.SimpleNamespace, types.MappingProxyType, property, classmethod, staticmethod, typing.Generic),
    *(operator.attrgetter, operator.itemgetter, vars(collections)["_tuplegetter"], _thread._local),
}
_CONTAINERS = {dict, collections.OrderedDict, collections.defaultdict, list, set, collections.deque}
_FUNCTIONS = (types.FunctionType, property, classmethod, staticmethod)
_MISSING = object()
_BOOKKEEPING = {name for name in vars(torch.nn.Module()) if "hook" in name or "persistent" in name}
_version = torch._C._dynamo.guards.dict_version if sys.version_info < (3, 13) else None  # then attributes bypass it
_ROUTINES = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType)


@functools.lru_cache(4096)
def _is_native(cls: type) -> bool:
    """Written in C, so that an instance may hold state that Python cannot see."""
    own = vars(cls)
    routines = (value for name, value in own.items() if name not in ("__dict__", "__weakref__"))
    return getattr(own.get("__new__"), "__self__", None) is cls or any(
        isinstance(value, _ROUTINES) and value.__objclass__ is cls for value in routines
    )


def _kind_of(cls: Any) -> str:
    library = str(cls.__module__).partition(".")[0]
    bases = {base.__name__ for base in cls.__mro__}
    if issubclass(cls, _CONSTANTS) or library in ("typing", "typing_extensions") or "__members__" in vars(cls):
        return "constant"
    if cls.__name__ == "instancemethod":  # of a native class, whose calls are followed
        return "constant"
    if library == "numpy" and bases & {"generic", "dtype", "ufunc", "_ArrayFunctionDispatcher", "ndarray"}:
        return "array" if "ndarray" in bases else "constant"
    for base, kind in (
        (torch.Tensor, "tensor"),
        (type, "class"),
        (types.ModuleType, "module"),
        (types.FunctionType, "function"),
        (types.BuiltinFunctionType, "builtin"),
        (weakref.ref, "reference"),
        (contextvars.ContextVar, "variable"),
    ):
        if issubclass(cls, base):
            return kind
    return "object" if set(filter(_is_native, cls.__mro__)) <= _HOLDERS | _CONTAINERS else "opaque"


kind_of: Callable[[Any], str] = functools.lru_cache(4096)(_kind_of)


def is_bare(cls: type) -> bool:
    """Whether an instance is no more than its attributes and, for a mapping, its items."""
    natives = set(filter(_is_native, cls.__mro__)) - {typing.Generic}
    hides = hasattr(cls, "__del__") or any(vars(base).get("__slots__") for base in cls.__mro__)
    return natives <= {object, dict, collections.OrderedDict} and not hides


def _is_library(name: object) -> bool:
    """Whose modules hold no settings of the user's, and so matter only by the names that a function spells out."""
    package = str(name).partition(".")[0]
    return package in ("torch", "numpy") or package in sys.stdlib_module_names


def _unless_library(values: Iterable[Any]) -> list[Any]:
    return [each for each in values if not (type(each) is types.ModuleType and _is_library(vars(each).get("__name__")))]


def _items(tables: list[Any]) -> list[Any]:
    return [*itertools.chain(*map(dict.keys, tables), *map(dict.values, tables))]


def _contents(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        array = array.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy()
    return bytes(array.tobytes())


class Snapshot:
    """Follows every attribute and element of `root`, and the globals that the executed lines name.

    It holds no reference to `root` itself, unless that `is_cyclic`. Raises Unfit on anything that it cannot watch.
    """

    def __init__(self, root: Any, seen: reads.Reads) -> None:
        self._seen, self._names = seen, seen.names
        self._visited: dict[int, Any] = {}
        self._named: set[tuple[int, str]] = set()
        self._views: list[Any] = []
        self._dicts: list[Any] = []
        self._pending: list[Any] = [type(root), *self._attributes(root)]
        self._empty: list[Any] = []
        self._holders: list[Any] = []
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._probes: list[Callable[[], object]] = []
        self._arrays: list[Any] = []
        self.tensors: list[Any] = []
        for table, names in seen.globals():
            self._follow(table, names)
        while self._pending:
            value = self._pending.pop()
            if id(value) not in self._visited and (kind := kind_of(type(value))) != "constant":
                self._visited[id(value)] = value
                getattr(self, f"_{kind}")(value)
                if len(self._visited) + len(self._pending) > MAX_ITEMS:
                    raise Unfit("reaches too much state to watch")
        self.is_cyclic = id(root) in self._visited
        self.containers = set(self._visited)
        del self._seen, self._visited, self._named
        self._sizes, self._values = list(map(len, self._views)), list(self._current())
        self._items, self._versions = _items(self._dicts), list(map(_version, self._dicts)) if _version else None
        self._lengths = list(map(dict.__len__, self._dicts))
        self._bytes = list(map(_contents, self._arrays))
        self._addresses = list(map(torch.Tensor.data_ptr, self.tensors))
        self._guards = torch._C._dynamo.guards.TensorGuards(
            *self.tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def _current(self) -> Iterable[Any]:
        return itertools.chain(
            itertools.chain.from_iterable(self._views),
            gc.get_referents(*self._holders),
            map(dict.get, self._tables, self._keys),
            [probe() for probe in self._probes],
            [_MISSING],
        )

    def _dicts_hold(self) -> bool:
        """A version also moves when a value is stored again, or changed and changed back."""
        versions = list(map(_version, self._dicts)) if _version else None
        if versions is None or versions != self._versions:
            items = _items(self._dicts)
            if list(map(dict.__len__, self._dicts)) != self._lengths or not all(map(operator.is_, items, self._items)):
                return False
            self._versions = versions
        return True

    def holds(self) -> bool:
        try:
            return (
                not any(self._empty)
                and self._dicts_hold()
                and list(map(len, self._views)) == self._sizes
                and all(map(operator.is_, self._current(), self._values))
                and list(map(torch.Tensor.data_ptr, self.tensors)) == self._addresses
                and self._guards.check(*self.tensors)
                and list(map(_contents, self._arrays)) == self._bytes
            )
        except RuntimeError:  # another thread has changed a container meanwhile
            return False

    def _attributes(self, owner: Any) -> Iterable[Any]:
        try:
            table = (_thread._local if isinstance(owner, _thread._local) else object).__getattribute__(
                owner, "__dict__"
            )
        except AttributeError:
            return ()
        self._visited[id(table)] = table
        self._dicts.append(table)
        return [value for name, value in table.items() if name not in _BOOKKEEPING or name in self._names]

    def _follow(self, table: dict[str, Any], names: Iterable[str]) -> None:
        """Through chains such as `torch.nn.functional.relu`."""
        for name in names:
            if (id(table), name) not in self._named and name in table:
                self._named.add((id(table), name))
                self._tables.append(table)
                self._keys.append(name)
                self._pending += _unless_library([table[name]])
        for name in names:
            value = table.get(name)
            if isinstance(value, types.ModuleType) and (key := (id(value), repr(id(names)))) not in self._named:
                self._named.add(key)
                self._follow(vars(value), names)

    def _module(self, module: Any) -> None:
        """A library gets here as a value, as in `self.rng = random`, and so any line may have read it."""
        table = vars(module)
        if _is_library(table.get("__name__")):
            self._follow(table, self._names)
        else:
            self._dicts.append(table)
            self._pending += _unless_library(table[name] for name in self._names & table.keys())

    def _class(self, cls: type) -> None:
        if not _is_native(cls):
            [table] = gc.get_referents(vars(cls))
            self._dicts.append(table)
            self._pending += [v for name, v in table.items() if name in self._names or self._was_run(v)]
            self._pending += cls.__bases__

    def _was_run(self, member: Any) -> bool:
        """As special methods are, without being named."""
        function = getattr(member, "fget", getattr(member, "__func__", member)) if type(member) in _FUNCTIONS else None
        return getattr(function, "__code__", None) in self._seen.codes

    def _function(self, function: Any) -> None:
        if function.__globals__.get("__package__") == __package__:
            return
        if function.__code__ in self._seen.codes:
            self._holders.append(function)
            self._pending += [function.__closure__, function.__defaults__, function.__kwdefaults__]
            self._pending += self._attributes(function)
        elif function.__dict__:
            self._pending += self._attributes(function)

    def _builtin(self, function: Any) -> None:
        if function.__name__ and not reads.is_pure(function):  # a native class's property has no name
            raise Unfit(f"uses {reads.title(function)}")
        if not isinstance(function.__self__, types.ModuleType) and kind_of(type(function.__self__)) != "opaque":
            self._pending.append(function.__self__)

    def _reference(self, reference: Any) -> None:
        self._probes.append(reference)
        self._pending.append(reference())

    def _variable(self, variable: Any) -> None:
        self._probes.append(functools.partial(variable.get, None))
        self._pending.append(variable.get(None))

    def _array(self, array: Any) -> None:
        if array.nbytes > MAX_ARRAY_BYTES or array.dtype == object:
            raise Unfit("holds a large array in host memory")
        self._arrays.append(array)

    def _tensor(self, tensor: Any) -> None:
        if not hooks.is_ordinary(tensor):
            raise Unfit(f"holds a {type(tensor).__name__} that is not plain")
        self.tensors.append(tensor)
        if tensor.device.type not in (hooks.DEVICE, "meta"):
            self._array(tensor)
        self._contents(tensor.__dict__)

    def _contents(self, container: Any) -> None:
        if type(container) in _CONTAINERS and not container:
            self._empty.append(container)
        elif isinstance(container, dict):
            self._dicts.append(container)
            self._pending += [*dict.keys(container), *dict.values(container)]
            if isinstance(container, collections.OrderedDict):
                self._views.append(collections.OrderedDict.keys(container))
        elif type(container) in _CONTAINERS:
            self._views.append(container)
            self._pending += container

    def _object(self, value: Any) -> None:
        if value is sys.modules:
            self._pending += _unless_library(value[name] for name in self._names & value.keys())
            return
        self._contents(value)
        if type(value) not in _CONTAINERS:
            self._pending += self._attributes(value)
            if not isinstance(value, _thread._local):
                self._pending += gc.get_referents(value)
                self._holders += [] if type(value) is tuple else [value]

    def _opaque(self, value: Any) -> None:
        raise Unfit(f"holds a {type(value).__name__}, whose state cannot be watched")
