"""A snapshot of all the Python state that some code could read, and a quick test that none of it has changed."""

from __future__ import annotations

import _thread
import collections
import contextlib
import functools
import gc
import itertools
import operator
import os
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ..torchutil import process_state, releases, tensor_compare
from ..torchutil.process_state import Unfit
from ..torchutil.value_kinds import (
    CONTAINERS,
    code_of,
    has_hidden_parts,
    is_library,
    is_native,
    is_only_bytes,
    kind_of,
    original_code,
)
from . import call_tracer, global_streams, probes, rewind, spelling
from .rewind import field_value
from .variables import Change, Variables
from .watched import MISSING, Table, Tables, are_same, have_same_pointers

MAX_ITEMS = 200_000
MAX_ARRAY_BYTES = 1 << 16

_FUNCTIONS = (types.FunctionType, property, classmethod, staticmethod)
_OWN_NAMES = "__name__", "__qualname__"
_BOOKKEEPING = {name for name in vars(torch.nn.Module()) if "hook" in name or "persistent" in name}
_CODE, _DEFAULTS, _KEYWORDS = map(operator.attrgetter, ("__code__", "__defaults__", "__kwdefaults__"))
_FUNCTION_FIELDS = [vars(types.FunctionType)[name] for name in ("__defaults__", "__kwdefaults__")]
_CELL_FIELDS = [vars(types.CellType)["cell_contents"]]
_OPERATORS = {name for name in dir(torch.Tensor) if name.startswith("__")}
[_TENSOR_METHODS] = gc.get_referents(vars(torch.Tensor))
_CHANGING: tuple[type, ...] = types.GeneratorType, type({}.keys())  # opaque, yet their methods count as pure


def _is_data(name: object, value: Any) -> bool:
    """What a program might look up under a computed name, and change in place."""
    is_code = kind_of(type(value)) in ("class", "module", "function", "builtin", "cache") or type(value) in _FUNCTIONS
    return not (is_code or str(name).startswith("__"))


def slots_of(cls: type) -> list[Any]:
    own = (base for base in cls.__mro__ if not is_library(base.__module__))
    return [each for base in own for each in vars(base).values() if type(each) is types.MemberDescriptorType]


def contents(array: Any) -> tuple[Any, ...]:
    """Of a sparse tensor, only where they lie: the tape compares them."""
    if isinstance(array, torch.Tensor) and array.is_sparse:
        return tensor_compare.whereabouts([array]), array._version, array.requires_grad
    if isinstance(array, torch.Tensor):
        array = array.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy()
    return array.dtype, array.shape, array.strides, array.tobytes()


class Snapshot:
    """Follows the named attributes and all elements of `root` and `others`, and the globals that the lines name.

    It holds no reference to `root` itself, unless that `is_cyclic`. Raises Unfit on anything that it cannot watch.
    """

    is_for_a_tape = False  # which compares the elements of sparse tensors, and reads those on the host anew
    unseen_methods = spelling.UNSEEN_METHODS

    def __init__(
        self, root: Any, seen: call_tracer.Reads, others: Sequence[Any] = (), variables: Variables | None = None
    ) -> None:
        self._seen, self._names, self._variables = seen, seen.names, variables or Variables()
        self._visited: dict[int, Any] = dict(self._variables.lists)
        self._followed: set[tuple[int, object]] = set()
        self._watched: dict[int, tuple[dict[Any, Any], set[str] | None]] = {}
        self._classes: dict[int, type | None] = {}  # by address, tables that must not be written directly
        self._fields: list[tuple[Any, Any, Any]] = []  # descriptors, with their owners and values
        self._views: list[Any] = []
        self._pending: list[Any] = list(others)
        self._empty: list[Any] = []
        self._holders: list[Any] = []
        self._functions: list[Any] = []
        self._probes: list[Callable[[], object]] = []
        self._arrays: list[Any] = []
        self._referents: list[Any] = []  # of weak references
        self._thread: object = None  # the token of the only one that it holds on, if it has thread-local values
        self.tensors: list[Any] = []
        self.sparse: list[Any] = []
        if root is not None:
            self._pending += [type(root), *self._attributes(root)]
        if isinstance(root, torch.nn.Module):
            self._root(root)
        if "_abc_instancecheck" in self._names or "_abc_subclasscheck" in self._names:
            self._probes.append(probes.registrations)
        if "Decimal" in self._names:
            self._probes.append(probes.decimal_context)
        self._pending += filter(self._was_run, self._watch(_TENSOR_METHODS, self._names | _OPERATORS))
        self._classes[id(_TENSOR_METHODS)] = None
        for table, names in seen.globals():
            self._follow(table, names)
        while self._pending:
            value = self._pending.pop()
            if id(value) not in self._visited and (kind := kind_of(type(value))) != "constant":
                self._visited[id(value)] = value
                self._visit(kind, value)
                if len(self._visited) + len(self._pending) > MAX_ITEMS:
                    raise Unfit("reaches too much state to watch")
            elif type(value) is types.MethodDescriptorType:
                self._unbound_method(value.__name__)
            elif type(value).__name__ == "ufunc" and value.__name__.endswith("(vectorized)"):  # around Python code
                self._opaque(value)
        if any(each is not root and id(each) not in self._visited for each in self._referents):
            raise Unfit("follows a weak reference to an object that it would keep alive")
        self._variables.whole.update(k for k in self._variables.entries if self._watched.get(k, (0, 0))[1] is None)
        self.is_cyclic = id(root) in self._visited or any(each is root for each in self._referents)
        self.containers, self._kept = (
            set(self._visited),
            list(self._visited.values()),
        )  # so that the addresses stay theirs
        self._tables = Tables([Table(*each, self._variables.keys(each[0])) for each in self._watched.values()])
        del self._seen, self._visited, self._followed, self._watched, self._referents
        self._sizes, self._values = list(map(len, self._views)), self._current()
        self._codes = list(map(_CODE, self._functions))
        self._bytes = list(map(contents, self._arrays))
        self._addresses = list(map(torch.Tensor.data_ptr, self.tensors))
        self._guards = torch._C._dynamo.guards.TensorGuards(
            *self.tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def _visit(self, kind: str, value: Any) -> None:
        getattr(self, f"_{kind}")(value)

    def _current(self) -> list[Any]:
        values = gc.get_referents(*self._holders)  # by far the most, so they are not copied
        values[:0] = itertools.chain.from_iterable(self._views)
        values += map(_DEFAULTS, self._functions)
        values += map(_KEYWORDS, self._functions)
        values += [probe() for probe in self._probes]
        return values

    def _codes_hold(self) -> bool:
        """gitm itself swaps a function's code for a trampoline, and back."""
        codes = list(map(_CODE, self._functions))
        if not are_same(codes, self._codes):
            known = list(map(original_code, self._codes))
            if not are_same(list(map(original_code, codes)), known):
                return False
            self._codes = codes
        return True

    def are_entries_same(self) -> bool:
        """Of all that Python itself holds, which leaves out the tensors and the thread."""
        return (
            self._tables.hold()
            and not any(self._empty)
            and list(map(len, self._views)) == self._sizes
            and have_same_pointers(self._current(), self._values)
            and self._codes_hold()
            and (not self._arrays or list(map(contents, self._arrays)) == self._bytes)
        )

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[None]:
        """Meanwhile, attributes, globals, closures, defaults, containers and arrays have their earlier values."""
        with contextlib.ExitStack() as undo:
            for each in self._tables:
                if (cls := self._classes.get(id(each.table))) is not None or id(each.table) not in self._classes:
                    rewind.entries(undo, each, cls)
            for field in self._fields:
                rewind.field(undo, *field)
            for view, end, size in zip(self._views, itertools.accumulate(self._sizes), self._sizes):
                if type(view) in CONTAINERS:
                    rewind.items(undo, view, self._values[end - size : end])
            for container in self._empty:
                if id(container) not in self._classes:
                    rewind.items(undo, container, [])
            for array, earlier in zip(self._arrays, self._bytes):
                if not isinstance(array, torch.Tensor):
                    rewind.elements(undo, array, earlier[-1])
            yield

    def are_tensors_in_place(self) -> bool:
        return list(map(torch.Tensor.data_ptr, self.tensors)) == self._addresses

    @property
    def arrays(self) -> Iterator[Any]:
        """Those that are compared by content."""
        return iter(self._arrays)

    @property
    def size(self) -> int:
        """A measure of how long `holds` takes."""
        return len(self._kept)

    def holds(self) -> bool:
        try:
            return (
                (self._thread is None or self._thread is process_state.thread_token())
                and self.are_entries_same()
                and self.are_tensors_in_place()
                and self._guards.check(*self.tensors)
            )
        except RuntimeError:  # another thread has changed a container meanwhile
            return False

    def keeps_the_dead(self) -> bool:
        """Whether the program has replaced a tensor, or something that may hold one."""
        if self.holds():
            return False
        replaced = (each.entries.get(key) for each in self._tables for key in each.changed_keys())
        return (
            any(kind_of(type(each)) != "constant" for each in replaced)
            or not have_same_pointers(self._current(), self._values)
            or not self.are_tensors_in_place()
        )

    def changes(self) -> list[Change]:
        """The changes since the snapshot that could be made `Variables`."""
        found = [
            Change(each.table, key, key not in each.entries)
            for each in self._tables
            if id(each.table) not in self._classes
            for key in each.changed_keys()
        ]
        start = 0
        for view, size in zip(self._views, self._sizes):
            if type(view) is list and not are_same(view, self._values[start : start + size]):
                found.append(Change(view))
            start += size
        for each in (each for each in self._empty if each and id(each) not in self._classes):
            found += [Change(each, key, True) for key in each] if isinstance(each, dict) else []
            found += [Change(each, None, True)] if type(each) is list else []
        return found

    def moves(self, max_bytes: int) -> list[Change]:
        """Places of the tensors that have got other memory, as by `weight.data = ...`, if they are small enough."""
        moved = {id(each): each for each, was in zip(self.tensors, self._addresses) if each.data_ptr() != was}
        if not moved or sum(each.nbytes for each in moved.values()) > max_bytes:
            return []
        tables = (each for each in self._tables if id(each.table) not in self._classes)
        found = [
            Change(each.table, key) for each in tables for key, value in each.entries.items() if id(value) in moved
        ]
        lists = (view for view in self._views if type(view) is list)
        return found + [Change(each) for each in lists if not moved.keys().isdisjoint(map(id, each))]

    def _watch(self, table: dict[Any, Any], names: set[str] | None) -> list[Any]:
        """Watches these entries, or all, and that the missing ones stay so. Returns their values."""
        known = self._watched.get(id(table), (table, names))[1]
        self._watched[id(table)] = table, names if names is known else known and names and known | names
        skipped = self._variables.keys(table)
        keys = dict.keys(table) if names is None else table.keys() & names
        return [dict.__getitem__(table, key) for key in keys if key not in skipped]

    def _attributes(self, owner: Any) -> Iterable[Any]:
        base = _thread._local if isinstance(owner, _thread._local) else object
        if base is not object:
            self._thread = process_state.thread_token()
        try:
            table = base.__getattribute__(owner, "__dict__")
        except AttributeError:
            return ()
        if not isinstance(owner, dict) or table is not owner:
            self._visited[id(table)] = table
        if not self._seen.is_open(type(owner)):
            return self._watch(table, self._names)
        unused = {id(table[name]) for name in _BOOKKEEPING - self._names if name in table}
        if type(owner).__module__ == "contextlib":  # a decorator never starts it, and starting it changes the table
            unused.add(id(table.get("gen")))
        return [value for value in self._watch(table, None) if id(value) not in unused]

    def _note_fields(self, owner: Any, fields: list[Any]) -> None:
        self._fields += [(each, owner, field_value(each, owner)) for each in fields]

    def _root(self, model: Any) -> None:
        reference = weakref.ref(model)
        cls: type = type(model)
        self._probes.append(lambda: getattr(reference(), "__dict__", None))
        self._pending += [model] if has_hidden_parts(cls) else []

    def _follow(self, table: dict[str, Any], names: set[str]) -> None:
        """Watches these names in a namespace, and on through chains of modules such as `torch.nn.functional`."""
        if names and (key := (id(table), frozenset(names))) not in self._followed:
            self._followed.add(key)
            for value in self._watch(table, names):
                self._pending.append(value)
                if isinstance(value, types.ModuleType):
                    self._follow(vars(value), names)

    def _module(self, module: Any) -> None:
        """Any line may have been handed it. Of a library, the functions that were called have been checked already."""
        table = vars(module)
        if module is sys.modules.get("numpy"):
            self._probes.append(probes.numpy_errors)
        if is_library(table.get("__name__")):
            values = self._watch(table, self._names)
            self._pending += [each for each in values if type(each) in CONTAINERS or kind_of(type(each)) == "module"]
            self._pending += [each for each in values if kind_of(type(each)) == "class" and not is_native(each)]
            self._pending += [each for each in values if each is os.environ]
            self._pending += () if self._seen.may_draw else filter(global_streams.is_unseen, values)
        elif self._seen.is_open(type(module)):
            self._watch(table, None)
            self._pending += [v for k, v in table.items() if _is_data(k, v) or k in self._names or self._was_run(v)]
        else:
            self._pending += [each for each in self._watch(table, self._names) if kind_of(type(each)) != "builtin"]

    def _class(self, cls: type) -> None:
        if cls is operator.attrgetter or cls is operator.methodcaller:
            self._searcher(cls)
        if cls is getattr(sys.modules.get("decimal"), "Decimal", None):
            self._probes.append(probes.decimal_context)
        if not is_native(cls):
            [table] = gc.get_referents(vars(cls))
            is_open = self._seen.is_open_class(cls) and not is_library(cls.__module__)
            self._watch(table, None)
            self._classes[id(table)] = cls
            for name, value in table.items():
                if name in self._names or self._was_run(value) or (is_open and _is_data(name, value)):
                    self._pending.append(value)
            self._pending += [*cls.__bases__, type(cls)]
            if not is_library(cls.__module__):
                self._own_class(cls, table)

    def _own_class(self, cls: type, table: dict[str, Any]) -> None:
        """Its names and bases can change, and a special method that is no function runs no line."""
        self._probes += [functools.partial(vars(type)[name].__get__, cls) for name in _OWN_NAMES]
        if cls.__bases__ != (object,):  # Python refuses to replace that one
            self._probes.append(functools.partial(vars(type)["__mro__"].__get__, cls))
        for name, value in table.items():
            is_method = callable(value) or hasattr(type(value), "__get__")
            if str(name).startswith("__") and is_method and type(value) not in (*_FUNCTIONS, type):
                self._pending += [value] if name != "__new__" else []

    def _adorned(self, constant: Any) -> None:
        """A constant that can have attributes, such as a member of an enumeration or a subclass of a number."""
        self._pending += [type(constant), *self._attributes(constant)]

    def _record(self, record: Any) -> None:
        """A view of one row of a NumPy array."""
        self._opaque(record)

    def _logger(self, logger: Any) -> None:
        self._watch(vars(logger), None)

    def _cache(self, cached: Any) -> None:
        """A hit runs no line, and gives an object that the program may have changed. A library's own entries come and
        go with other calls, so only its mutable results are watched."""
        held = gc.get_referents(cached)
        self._classes.update((id(each), None) for each in held if type(each) is dict)
        if is_library(cached.__module__):
            held = [each for table in held if type(table) is dict for each in table.values()] + held
            held = [each for each in held if type(each) in (list, set) or not is_library(type(each).__module__)]
        elif limit := (counts := cached.cache_info()).maxsize:  # a full one uses its entries again for other results
            if 1 < limit < 2 * counts.currsize:  # skipped hits would change which entry goes first
                raise Unfit("uses a cache that is nearly full")
            self._probes.append(lambda: sys.intern(str(cached.cache_info().misses)))
        self._pending += held

    def _was_run(self, member: Any) -> bool:
        """Whether the call ran this member of a class. A special method runs without any line naming it."""
        function = getattr(member, "fget", getattr(member, "__func__", member)) if type(member) in _FUNCTIONS else None
        return type(function) is types.FunctionType and code_of(function) in self._seen.codes

    def _function(self, function: Any) -> None:
        if not is_library(function.__module__):
            self._probes += [functools.partial(getattr, function, name) for name in _OWN_NAMES if name in self._names]
        if process_state.is_gitm(function.__globals__):
            self._pending.append(getattr(function, "__wrapped__", None))
        elif code_of(function) in self._seen.codes or function.__globals__.get("__name__") == "contextlib":
            self._functions.append(function)
            self._note_fields(function, _FUNCTION_FIELDS)
            self._pending += [function.__closure__, function.__defaults__, function.__kwdefaults__]
            self._pending += self._attributes(function)
        elif function.__globals__.get("__name__") in self._seen.trusted:
            return
        elif function.__dict__ or not is_library(function.__module__):
            self._pending += self._attributes(function)

    def _builtin(self, function: Any) -> None:
        if function.__name__ and not call_tracer.is_pure(function):  # a native class's property has no name
            raise Unfit(f"uses {call_tracer.title(function)}")
        if function.__module__ == "builtins" and function.__name__ in call_tracer.SEARCHING_BUILTINS:
            self._searcher(function)
        owner = function.__self__
        if not isinstance(owner, types.ModuleType) and (kind_of(type(owner)) != "opaque" or type(owner) in _CHANGING):
            self._pending.append(owner)

    def _searcher(self, searcher: Any) -> None:
        """Such as an `attrgetter`, which reads attributes under names that no line spells."""
        if not self._seen.reads_any_name:
            self._seen.reads_any_name = True
            raise Unfit("reads attributes through a stored function")
        parts = gc.get_referents(searcher) if kind_of(type(searcher)) == "searcher" else []
        for name in re.findall(r"\w+", repr(searcher)) if parts else ():
            self._unbound_method(name)
            if name in call_tracer.OF_TENSORS:
                raise Unfit(f"uses .{name}")
        self._pending += parts

    def _unbound_method(self, name: str) -> None:
        """Code in C can call it where no tracer sees that."""
        if name in self.unseen_methods:
            raise Unfit(f"holds Tensor.{name}")

    def _reference(self, reference: Any) -> None:
        self._probes.append(reference)
        is_lasting = kind_of(type(referent := releases.claimed(reference()))) in ("constant", "class", "module")
        (self._pending if is_lasting else self._referents).append(referent)

    def _variable(self, variable: Any) -> None:
        """Its default may be a capsule, as that of NumPy's error settings is. No Python code can change one."""
        self._probes.append(functools.partial(variable.get, MISSING))
        defaults = [each for each in gc.get_referents(variable) if type(each).__name__ != "PyCapsule"]
        self._pending += [variable.get(None), *defaults]

    def _array(self, array: Any) -> None:
        if array.nbytes > MAX_ARRAY_BYTES or not (isinstance(array, torch.Tensor) or is_only_bytes(array)):
            raise Unfit("holds a large array in host memory, or one that is not plain")
        self._arrays.append(array)

    def _tensor(self, tensor: Any) -> None:
        if type(tensor) is torch.Tensor and tensor.is_sparse and self.is_for_a_tape:
            self.sparse.append(tensor)
            self._arrays.append(tensor)
            self._pending += self._attributes(tensor)
            return
        if not process_state.is_ordinary(tensor):
            raise Unfit(f"holds a {type(tensor).__name__} that is not plain")
        self.tensors.append(tensor)
        if not self.is_for_a_tape and tensor.device.type not in (process_state.DEVICE, "meta"):
            self._array(tensor)
        self._pending += self._attributes(tensor)

    def _contents(self, container: Any) -> None:
        if type(container) is set and len(container) > 1 and self._seen.has_called(["pop"]):
            raise Unfit("may pop from a set, whose next item cannot be watched")
        if isinstance(container, collections.defaultdict):
            self._probes.append(functools.partial(operator.attrgetter("default_factory"), container))
            self._pending.append(container.default_factory)
        if type(container) in CONTAINERS and not container and id(container) not in self._variables.entries:
            self._empty.append(container)
        elif isinstance(container, dict):
            self._pending += [*dict.keys(container), *self._watch(container, None)]
            if isinstance(container, collections.OrderedDict):
                self._views.append(collections.OrderedDict.keys(container))
        elif isinstance(container, (list, set, collections.deque)):
            self._views += [container] if type(container) in CONTAINERS else []
            self._pending += container if type(container) in CONTAINERS else []

    def _object(self, value: Any) -> None:
        if value is sys.modules:
            self._watch(value, self._names)
            self._pending += [value[name] for name in self._names if not is_library(name) and name in value]
            return
        self._contents(value)
        cls: type = type(value)
        if cls is functools.partial and getattr(value.func, "__name__", "") in call_tracer.HOST_READERS:
            raise Unfit(f"calls {value.func.__name__} unseen")
        if cls not in CONTAINERS:
            self._pending += [cls, *self._attributes(value)]
            if has_hidden_parts(cls):
                self._pending += gc.get_referents(value)
                slots = slots_of(cls)
                self._note_fields(value, _CELL_FIELDS if cls is types.CellType else slots)
                unseen = (each for each in slots if isinstance(value, dict) or field_value(each, value) is MISSING)
                self._probes += [functools.partial(field_value, each, value) for each in unseen]
            if isinstance(value, dict):
                self._probes.append(functools.partial(type, value))
            if cls is not tuple and not isinstance(value, (dict, _thread._local)):
                self._holders.append(value)  # even its class and its table of attributes can be replaced

    def _opaque(self, value: Any) -> None:
        raise Unfit(f"holds a {type(value).__name__}, whose state cannot be watched")
