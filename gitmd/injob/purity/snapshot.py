"""A snapshot of all the Python state that some code could read, and a quick test that none of it has changed."""

from __future__ import annotations

import _thread
import collections
import functools
import gc
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..torchutil import process_state
from ..torchutil.process_state import Unfit
from ..torchutil.value_kinds import CONTAINERS, is_library, is_native, kind_of
from . import call_tracer

MAX_ITEMS = 200_000
MAX_ARRAY_BYTES = 1 << 16

_FUNCTIONS = (types.FunctionType, property, classmethod, staticmethod)
_MISSING = object()
_BOOKKEEPING = {name for name in vars(torch.nn.Module()) if "hook" in name or "persistent" in name}
_version = torch._C._dynamo.guards.dict_version if sys.version_info < (3, 13) else None  # then attributes bypass it


def _is_data(name: object, value: Any) -> bool:
    """What a program might look up under a computed name, and change in place."""
    is_code = kind_of(type(value)) in ("class", "module", "function", "builtin", "cache") or type(value) in _FUNCTIONS
    return not (is_code or str(name).startswith("__"))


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

    def __init__(self, root: Any, seen: call_tracer.Reads) -> None:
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
        for table, names in seen.absences():
            self._pin(table, names)
        for module in seen.searched_modules():
            self._module(module)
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

    def _pin(self, table: dict[str, Any], names: Iterable[str]) -> list[str]:
        """Watches what these names stand for, or that they are missing. Returns those that are new."""
        fresh = [name for name in names if (id(table), name) not in self._named]
        self._named.update((id(table), name) for name in fresh)
        self._tables += [table] * len(fresh)
        self._keys += fresh
        return fresh

    def _spelt(self, values: Iterable[Any]) -> None:
        """Values that a line names. Of a module among them, only the names that lines spell out matter."""
        for value in values:
            if kind_of(type(value)) != "module":
                self._pending.append(value)
            elif not is_library((table := vars(value)).get("__name__")) and (id(table), "") not in self._named:
                self._named.add((id(table), ""))
                self._dicts.append(table)
                self._spelt([table[name] for name in self._names & table.keys()])

    def _follow(self, table: dict[str, Any], names: Iterable[str]) -> None:
        """Through chains such as `torch.nn.functional.relu`."""
        self._spelt([table[name] for name in self._pin(table, [name for name in names if name in table])])
        for name in names:
            value = table.get(name)
            if isinstance(value, types.ModuleType) and (key := (id(value), repr(id(names)))) not in self._named:
                self._named.add(key)
                self._follow(vars(value), names)

    def _module(self, module: Any) -> None:
        """One that is held, as in `self.rng = random`, or searched: any line may have read it, under any name."""
        self._spelt([module])
        self._follow(table := vars(module), self._names)
        if not is_library(table.get("__name__")):
            self._pending += [value for name, value in table.items() if _is_data(name, value) or self._was_run(value)]

    def _class(self, cls: type) -> None:
        if not is_native(cls):
            [table], is_own = gc.get_referents(vars(cls)), not is_library(cls.__module__)
            self._dicts.append(table)
            for name, value in table.items():
                if name in self._names or self._was_run(value) or (is_own and _is_data(name, value)):
                    self._pending.append(value)
            self._pending += [*cls.__bases__, type(cls)]

    def _adorned(self, constant: Any) -> None:
        """Such as a member of an enumeration, or a number with attributes."""
        self._pending += [type(constant), *self._attributes(constant)]

    def _record(self, record: Any) -> None:
        """A view of one row of a NumPy array."""
        self._opaque(record)

    def _logger(self, logger: Any) -> None:
        self._dicts.append(vars(logger))

    def _cache(self, cached: Any) -> None:
        """A hit runs no line, and gives an object that the program may have changed."""
        if not is_library(cached.__module__):
            self._pending += gc.get_referents(cached)

    def _was_run(self, member: Any) -> bool:
        """As special methods are, without being named."""
        function = getattr(member, "fget", getattr(member, "__func__", member)) if type(member) in _FUNCTIONS else None
        return getattr(function, "__code__", None) in self._seen.codes

    def _function(self, function: Any) -> None:
        if process_state.is_gitm(function.__globals__):
            return
        if function.__code__ in self._seen.codes:
            self._holders.append(function)
            self._pending += [function.__closure__, function.__defaults__, function.__kwdefaults__]
            self._pending += self._attributes(function)
        elif function.__dict__ or not is_library(function.__module__):
            self._pending += self._attributes(function)

    def _builtin(self, function: Any) -> None:
        if function.__name__ and not call_tracer.is_pure(function):  # a native class's property has no name
            raise Unfit(f"uses {call_tracer.title(function)}")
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
        if not process_state.is_ordinary(tensor):
            raise Unfit(f"holds a {type(tensor).__name__} that is not plain")
        self.tensors.append(tensor)
        if tensor.device.type not in (process_state.DEVICE, "meta"):
            self._array(tensor)
        self._contents(tensor.__dict__)

    def _contents(self, container: Any) -> None:
        if type(container) in CONTAINERS and not container:
            self._empty.append(container)
        elif isinstance(container, dict):
            self._dicts.append(container)
            self._pending += [*dict.keys(container), *dict.values(container)]
            if isinstance(container, collections.OrderedDict):
                self._views.append(collections.OrderedDict.keys(container))
        elif type(container) in CONTAINERS:
            self._views.append(container)
            self._pending += container

    def _object(self, value: Any) -> None:
        if value is sys.modules:
            self._spelt([value[name] for name in self._pin(value, self._names) if name in value])
            return
        self._contents(value)
        if type(value) not in CONTAINERS:
            self._pending += self._attributes(value)
            if not isinstance(value, _thread._local):
                self._pending += gc.get_referents(value)
                self._holders += [] if type(value) is tuple else [value]

    def _opaque(self, value: Any) -> None:
        raise Unfit(f"holds a {type(value).__name__}, whose state cannot be watched")
