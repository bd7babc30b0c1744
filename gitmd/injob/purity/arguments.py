"""The part of a call's state that is new at each call: its arguments, and the variables of its snapshot."""

from __future__ import annotations

import _thread
import collections
import functools
import gc
import types
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from typing import Any

import torch

from ..torchutil.process_state import State, Unfit
from ..torchutil.value_kinds import code_of, has_hidden_parts, is_library, kind_of
from . import call_tracer, rewind, snapshot
from .variables import Variables
from .watched import MISSING

MAX_OBJECTS = 5000
MAX_ITEMS = 2000  # of one container
ATOMS = frozenset({type(None), bool, int, str, bytes, range, torch.dtype, torch.device, torch.Size, type(...)})
_TENSORS = torch.Tensor, torch.nn.Parameter
_ALWAYS_PINNED = collections.defaultdict, _thread._local
_AGAIN, _COUNTER, _PINNED = "again", "counter", "pinned"


def is_model(value: Any) -> bool:
    """A module that is worth a snapshot. A mere wrapper is often made anew for each use, and counts as an argument."""
    if not isinstance(value, torch.nn.Module):
        return False
    table = vars(value)
    is_wrapper = len(table.get("_modules", ())) == 1 and not (table.get("_parameters") or table.get("_buffers"))
    return not is_wrapper or is_library(type(value).__module__)


class Arguments:
    """Takes values apart, as far as the names that the call uses can reach.

    Two calls with an equal `outline` differ at most in their `tensors`, and in counters.
    What lives long is `pinned`: the outline has only its address, and a snapshot must watch it.
    """

    def __init__(self, seen: call_tracer.Reads, args: Sequence[Any], kwargs: dict[str, Any], staged: Collection[int]):
        """`staged` are the places of the arguments that are only ever made into tensors."""
        self._seen, self._names, self._counters = seen, seen.names, seen.counters
        self.outline: list[Any] = [len(args), *kwargs]
        self.tensors: list[Any] = []
        self.objects: list[Any] = []  # all that has an identity, tensors included
        self.places: dict[int, int] = {}  # of these objects, by address
        self.pinned: list[Any] = []
        self.classes: list[type] = []
        self.tables: list[dict[Any, Any]] = []  # of attributes and variables
        self.containers: list[Any] = []  # lists and dictionaries
        self.is_shared = State.has_others  # if so, what was read from each table and container is kept:
        self.found: list[dict[Any, Any]] = []
        self.contents: list[list[Any]] = []
        self.fixed: list[Callable[[], object]] = []  # what these return must not be changed by the call
        self._parts: list[Any] = []  # kept, so that their addresses in `fixed` are not used again
        self.has_floats = False
        values = [*args, *kwargs.values()]
        for place in staged:
            if place < len(args) and kind_of(type(args[place])) == "array" and _can_wrap(args[place]):
                values[place] = torch.from_numpy(args[place])
                self.outline += "array", place
        self._visit(values)

    def add_variables(self, variables: Variables) -> None:
        taken = {*map(id, self.tables), *map(id, self.containers)} if variables.entries else set()
        for table, keys in variables.entries.values():
            if id(table) not in taken:
                known = len(self.tables), len(self.containers)
                counters = self._counters
                if id(table) in variables.whole:
                    self.outline.append(hash(tuple(dict.keys(table))))  # their order can be seen
                    counters = set()
                self._entries(table, [key for key in keys if dict.__contains__(table, key)], counters)
                taken.update(map(id, self.tables[known[0] :] + self.containers[known[1] :]))
        if variables.lists:
            self._visit(variables.lists.values())

    def add_closure(self, function: Any) -> None:
        """Of the function that is called. No argument or global need lead to it."""
        for cell in function.__closure__ or ():
            self._pin(cell)

    def _visit(self, values: Iterable[Any]) -> None:
        """This runs before every replay, so the commonest values take no call."""
        outline, places, objects = self.outline, self.places, self.objects
        for value in values:
            cls: type = type(value)
            if cls in ATOMS:
                outline += cls, value
            elif id(value) in places:
                outline += _AGAIN, places[id(value)]
            elif cls in _TENSORS and value.layout is torch.strided:
                outline.append(cls)
                places[id(value)] = len(objects)
                objects.append(value)
                self.tensors.append(value)
                if value.__dict__:
                    self._attributes(value)
            else:
                outline.append(cls)
                _visitor(cls)(self, value)

    def _enter(self, value: Any) -> None:
        self.places[id(value)] = len(self.objects)
        self.objects.append(value)
        if len(self.objects) > MAX_OBJECTS:
            raise Unfit("takes too large a structure")

    def _number(self, number: Any) -> None:
        self.has_floats = True
        self.outline.append(repr(number))  # which tells -0.0 from 0.0, and makes NaN equal to itself

    def _pin(self, value: Any) -> None:
        self.pinned.append(value)
        self.outline += _PINNED, id(value)

    def _constant(self, value: Any) -> None:
        is_scalar = type(value).__module__ == "numpy" and hasattr(value, "tobytes")
        self.outline.append((value.dtype, value.tobytes())) if is_scalar else self._pin(value)

    def _items(self, items: Collection[Any]) -> None:
        if len(items) > MAX_ITEMS:
            raise Unfit("takes too large a structure")
        self.outline.append(len(items))
        self._visit(items)

    def _tuple(self, value: Any) -> None:
        self._enter(value)
        self._items(value)

    def _list(self, value: Any) -> None:
        self._enter(value)
        self._content(value, value[: MAX_ITEMS + 1] if self.is_shared else value)

    def _content(self, container: Any, items: list[Any]) -> None:
        self.containers.append(container)
        if self.is_shared:
            self.contents.append(items)
        self._items(items)

    def _dict(self, value: Any) -> None:
        self._enter(value)
        self._mapping(value)

    def _mapping(self, value: Any) -> None:
        self._content(value, [part for item in items_of(value) for part in item])

    def _entries(self, table: dict[Any, Any], keys: list[Any], counters: Set[str]) -> None:
        self.tables.append(table)
        values = [dict.__getitem__(table, key) for key in keys]
        if self.is_shared:
            self.found.append(dict(zip(keys, values)))
        self.outline.append(tuple(keys))
        if counters and not counters.isdisjoint(keys):
            counted = [key for key, value in zip(keys, values) if key in counters and type(value) is int]
            self.outline += _COUNTER, tuple(counted)
            values = [value for key, value in zip(keys, values) if key not in counted]
        self._visit(values)

    def _attributes(self, owner: Any) -> None:
        table, names = object.__getattribute__(owner, "__dict__"), self._names
        if self._seen.is_open(type(owner)):
            self._entries(table, list(dict.keys(table)), set())
        else:
            self._entries(table, [key for key in dict.keys(table) if key in names], self._counters)

    def _object(self, value: Any) -> None:
        cls: type = type(value)
        if is_model(value):
            return self._pin(value)
        self._enter(value)
        self.classes.append(cls)
        if isinstance(value, dict):
            self._mapping(value)
        if cls.__dictoffset__:
            self._attributes(value)
        if has_hidden_parts(cls):
            self._hidden(functools.partial(_hidden_parts, value))
            if isinstance(value, collections.deque):
                self.outline.append(value.maxlen)
        return None

    def _hidden(self, parts: Callable[[], list[Any]]) -> None:
        self.fixed.append(lambda: list(map(id, parts())))
        self._parts.append(found := parts())
        self._items(found)

    def _function(self, function: Any) -> None:
        if "<" not in function.__code__.co_name and "<locals>" not in function.__qualname__:
            return self._pin(function)
        self._enter(function)  # a closure or a lambda, which may be made anew for each call
        self.outline += code_of(function), id(function.__globals__)
        if code_of(function) in self._seen.codes:
            self._hidden(lambda: [function.__closure__, function.__defaults__, function.__kwdefaults__])
        return self._attributes(function)

    def _array(self, array: Any) -> None:
        if array.nbytes > snapshot.MAX_ARRAY_BYTES or array.dtype.hasobject or hasattr(array, "__dict__"):
            raise Unfit("takes a large array in host memory")
        self._enter(array)
        self.has_floats = True
        self.fixed.append(functools.partial(snapshot.contents, array))
        self.outline.append(snapshot.contents(array))

    def _opaque(self, value: Any) -> None:
        raise Unfit(f"takes a {type(value).__name__}, whose state cannot be watched")


def items_of(mapping: Any) -> Any:
    """Not through methods that a subclass may have replaced."""
    return (collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict).items(mapping)


def _hidden_parts(value: Any) -> list[Any]:
    own = type(value), getattr(value, "__dict__", None) if type(value) is not types.MethodType else None
    parts = [part for part in gc.get_referents(value) if part is not own[0] and (part is None or part is not own[1])]
    return [*parts, *(rewind.field_value(slot, value) is MISSING for slot in snapshot.slots_of(own[0]))]


def _can_wrap(array: Any) -> bool:
    is_plain = not hasattr(array, "__dict__") and array.dtype.kind in "biuf" and array.dtype.isnative
    return bool(is_plain and array.flags.writeable and array.flags.c_contiguous and array.itemsize <= 8 and array.size)


@functools.lru_cache(4096)
def _visitor(cls: type) -> Callable[[Arguments, Any], None]:
    special: dict[type, Callable[[Arguments, Any], None]] = {
        **dict.fromkeys(_TENSORS, Arguments._pin),  # a sparse one
        **dict.fromkeys((float, complex), Arguments._number),
        **dict.fromkeys((dict, collections.OrderedDict), Arguments._dict),
        tuple: Arguments._tuple,
        list: Arguments._list,
    }
    kind = kind_of(cls)
    if cls in special:
        return special[cls]
    if kind in ("object", "function", "constant", "array") and not issubclass(cls, _ALWAYS_PINNED):
        return getattr(Arguments, f"_{kind}")  # type: ignore[no-any-return]
    return Arguments._opaque if kind in ("opaque", "tensor", "record") else Arguments._pin
