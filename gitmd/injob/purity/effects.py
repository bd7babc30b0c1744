"""What a call stored and returned, in a form that can be repeated with the next call's arguments and new tensors."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch

from ..torchutil import process_state
from ..torchutil.process_state import Unfit
from ..torchutil.value_kinds import is_bare, kind_of
from .arguments import ATOMS, MAX_OBJECTS, Arguments, items_of
from .watched import MISSING, are_same

_SAME, _ARGUMENT, _PINNED, _TENSOR, _TAGGED, _MADE, _TUPLE, _LIST, _OBJECT, _SLICE, _ADD = range(11)
_CALL = operator.methodcaller("__call__")
Recipe = tuple[Any, ...]  # its kind, and what that needs
_Store = tuple[Callable[[], Any], Any, Callable[[], Any]]  # what reads a place, what that must give, and what writes it


def _content(container: Any) -> list[Any]:
    return list(container) if type(container) is list else [part for item in items_of(container) for part in item]


def _base(cls: type) -> Any:
    return collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict


def _table(value: Any) -> Any:
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None


def _keeps_order(table: dict[Any, Any], was: dict[Any, Any]) -> bool:
    """Whether no key has been removed and then added again."""
    kept = [key for key in was if dict.__contains__(table, key)]
    return are_same(kept, list(dict.keys(table))[: len(kept)])


def _refill(container: Any, content: list[Any]) -> None:
    if type(container) is list:
        container[:] = content
    else:
        base = _base(type(container))
        base.clear(container)
        for key, value in zip(content[::2], content[1::2]):
            base.__setitem__(container, key, value)


def _pairs(content: list[Any]) -> dict[Any, Any]:
    return dict(zip(content[::2], content[1::2]))


def _is_rearranged(container: Any, was: list[Any]) -> bool:
    """Whether an item has moved, or has left a list. No store by key or index can repeat that."""
    if type(container) is not list:
        return not _keeps_order(_pairs(_content(container)), _pairs(was))
    earlier = {id(each) for each in was if each is not None}
    return len(container) < len(was) or any(new is not old and id(new) in earlier for new, old in zip(container, was))


def _store(table: Any, key: Any, found: Any, value: Any) -> _Store:
    """A `value` that is MISSING deletes the entry."""
    base, read = _base(type(table)), functools.partial(dict.get, table, key, MISSING)
    if value is MISSING:
        return read, found, functools.partial(base.__delitem__, table, key)
    return read, found, functools.partial(base.__setitem__, table, key, value)


def _edits(container: Any, was: list[Any], now: list[Any]) -> Iterator[_Store]:
    """From one content to another that is not rearranged."""
    if type(container) is not list:
        old, new = _pairs(was), _pairs(now)
        for key, value in (dict.fromkeys(old, MISSING) | new).items():
            if (found := old.get(key, MISSING)) is not value:
                yield _store(container, key, found, value)
        return
    for index, (found, value) in enumerate(zip(was, now)):
        if found is not value:
            read = functools.partial(next, itertools.islice(container, index, None), MISSING)
            yield read, found, functools.partial(container.__setitem__, index, value)
    yield bool, False, functools.partial(container.extend, now[len(was) :])


class Before:
    """The arguments as a call found them."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self.tables = [dict(dict.items(table)) for table in arguments.tables]
        self.contents = list(map(_content, arguments.containers))
        self._fixed = self._unchangeable()

    def _unchangeable(self) -> list[object]:
        arguments = self.arguments
        tensors = [
            (each.requires_grad, each.grad_fn, each.shape, each.stride(), each.data_ptr(), tuple(each.__dict__))
            for each in arguments.tensors
        ]
        objects = [(type(each), id(_table(each))) for each in arguments.objects]
        return [tensors, objects, *(probe() for probe in arguments.fixed)]

    def is_like(self, other: Before) -> bool:
        ours, theirs = ([*map(_content, each.tables), *each.contents] for each in (self, other))
        return all(map(are_same, ours, theirs))

    def can_restore(self) -> bool:
        return self._unchangeable() == self._fixed

    def restore(self) -> None:
        for table, was in zip(self.arguments.tables, self.tables):
            for key in dict.keys(table) - was.keys():
                _base(type(table)).__delitem__(table, key)
            for key, value in was.items():
                if dict.get(table, key, MISSING) is not value:
                    _base(type(table)).__setitem__(table, key, value)
            if not _keeps_order(table, was):
                _refill(table, _content(was))
        for container, content in zip(self.arguments.containers, self.contents):
            if not are_same(_content(container), content):
                _refill(container, content)


class Effects:
    """`tensors` are the new ones among all that the call stored and returned. `older` has the addresses of the
    long-lived objects that it could reach."""

    def __init__(self, before: Before, result: Any, older: Container[int], counters: Container[str]) -> None:
        arguments = before.arguments
        self.tensors: list[Any] = []
        self._places, self._older = arguments.places, older
        self._pinned = {id(each): place for place, each in enumerate(arguments.pinned)}
        self._known: dict[int, Recipe | None] = {}
        self._tables = set(map(id, arguments.tables))  # of attributes, which only their owners may hold
        self._made = 0
        self._stores: list[tuple[int, Any, Recipe | None]] = []
        for place, (table, was) in enumerate(zip(arguments.tables, before.tables)):
            if not (_keeps_order(table, was) or id(table) in map(id, arguments.containers)):
                raise Unfit("changes the order of a dictionary")
            self._stores += [(place, key, None) for key in was if key not in table]
            for key, value in dict.items(table):
                if (old := was.get(key, MISSING)) is not value:
                    is_count = key in counters and type(old) is type(value) is int
                    self._stores.append((place, key, (_ADD, value - old) if is_count else self._recipe(value)))
        self._refills = [
            (place, list(map(self._recipe, now)))
            for place, (container, was) in enumerate(zip(arguments.containers, before.contents))
            if not are_same(now := _content(container), was)
        ]
        self._result = self._recipe(result)
        self.refills_containers = bool(self._refills)
        self.rearranges = any(_is_rearranged(arguments.containers[at], before.contents[at]) for at, _ in self._refills)
        self.changes_state = bool(self._stores or self._refills)
        del self._places, self._older, self._known, self._pinned, self._tables

    def is_like(self, other: Effects) -> bool:
        return (self._stores, self._refills, self._result) == (other._stores, other._refills, other._result)

    def _recipe(self, value: Any) -> Recipe:
        cls = type(value)
        if id(value) in self._places:
            return _ARGUMENT, self._places[id(value)]
        if id(value) in self._pinned:
            return _PINNED, self._pinned[id(value)]
        if cls in ATOMS or id(value) in self._older or kind_of(cls) == "constant":
            return _SAME, _Same(value)
        if id(value) in self._tables:
            raise Unfit("shares an object's table of attributes")
        if id(value) in self._known:
            if (known := self._known[id(value)]) is None:
                raise Unfit("makes a structure that holds itself")
            return known
        if len(self._known) > MAX_OBJECTS:
            raise Unfit("makes too large a structure")
        self._known[id(value)] = None
        if isinstance(value, torch.Tensor):
            if cls is not torch.Tensor or not process_state.is_ordinary(value):
                raise Unfit("makes a tensor that is not plain")
            self.tensors.append(value)
            self._known[id(value)] = recipe = _TENSOR, len(self.tensors) - 1
            return (_TAGGED, recipe, list(map(self._recipe, self._attributes(value)))) if value.__dict__ else recipe
        made = self._new(value, cls)
        self._known[id(value)], self._made = (_MADE, self._made), self._made + 1
        return made

    def _attributes(self, value: Any) -> list[Any]:
        """Of a new object: its names and their values, in turn."""
        if (table := _table(value)) is None:
            return []
        if any(id(table) in each for each in (self._known, self._older, self._places, self._tables)):
            raise Unfit("shares an object's table of attributes")
        self._tables.add(id(table))
        return _content(table)

    def _new(self, value: Any, cls: type) -> Recipe:
        attributes = self._attributes(value)
        if isinstance(value, tuple) and not attributes:
            return _TUPLE, cls, list(map(self._recipe, value))
        if cls is list or cls is slice:
            items = value if cls is list else (value.start, value.stop, value.step)
            return _LIST if cls is list else _SLICE, cls, list(map(self._recipe, items))
        if not is_bare(cls):
            raise Unfit(f"makes a {cls.__name__}")
        items = _content(value) if isinstance(value, dict) else []
        return _OBJECT, cls, list(map(self._recipe, items)), list(map(self._recipe, attributes))

    def repeat(self, arguments: Arguments, tensors: Sequence[Any]) -> Any:
        """Makes the stores, and returns the result."""
        build = _Builder(arguments, tensors).build
        if arguments.is_shared and self.changes_state and not self.rearranges:
            self._store_at_once(arguments, build)
            return build(self._result)
        for place, key, recipe in self._stores:
            table = arguments.tables[place]
            base = dict if type(table) is dict else _base(type(table))
            if recipe is None:
                base.__delitem__(table, key)
            else:
                base.__setitem__(table, key, table[key] + recipe[1] if recipe[0] == _ADD else build(recipe))
        for place, content in self._refills:
            _refill(arguments.containers[place], list(map(build, content)))
        return build(self._result)

    def _store_at_once(self, arguments: Arguments, build: Callable[[Recipe], Any]) -> None:
        """Other threads see all of the stores or none, since the last line runs no Python. An entry that one of them
        has set since the arguments were read keeps that value, as if it had been set after the call."""
        stores = list[_Store]()
        for place, key, recipe in self._stores:
            table = arguments.tables[place]
            if recipe and recipe[0] == _ADD:
                total = map(operator.add, map(dict.get, [table], [key], [0]), [recipe[1]])
                count: Callable[[], Any] = functools.partial(
                    list, map(_base(type(table)).__setitem__, [table], [key], total)
                )
                stores.append((bool, False, count))
            else:
                found = arguments.found[place].get(key, MISSING)
                stores.append(_store(table, key, found, build(recipe) if recipe else MISSING))
        for place, content in self._refills:
            stores += _edits(arguments.containers[place], arguments.contents[place], list(map(build, content)))
        reads, expected, writes = zip(*stores) if stores else ((), (), ())
        list(map(_CALL, itertools.compress(writes, map(operator.is_, map(_CALL, reads), expected))))


class _Builder:
    def __init__(self, arguments: Arguments, tensors: Sequence[Any]) -> None:
        self._made: list[Any] = []
        self._lists = {_ARGUMENT: arguments.objects, _PINNED: arguments.pinned, _TENSOR: tensors, _MADE: self._made}

    def build(self, recipe: Recipe) -> Any:
        if recipe[0] in self._lists:
            return self._lists[recipe[0]][recipe[1]]
        if recipe[0] == _SAME:
            return recipe[1].value
        if recipe[0] == _TAGGED:
            (tensor := self.build(recipe[1])).__dict__.update(_pairs(list(map(self.build, recipe[2]))))
            return tensor
        self._made.append(value := _make(recipe, self.build))
        return value


def _make(recipe: Recipe, build: Callable[[Recipe], Any]) -> Any:
    kind, cls, items = recipe[0], recipe[1], list(map(build, recipe[2]))
    if kind == _TUPLE:
        return cls(items) if hasattr(cls, "n_fields") else tuple.__new__(cls, items)
    if kind != _OBJECT:
        return items if kind == _LIST else slice(*items)
    value = next(base for base in cls.__mro__ if "__new__" in vars(base) and _is_builtin(base)).__new__(cls)
    if items:
        _refill(value, items)
    if recipe[3]:
        _table(value).update(_pairs(list(map(build, recipe[3]))))
    return value


def _is_builtin(cls: type) -> bool:
    return getattr(vars(cls)["__new__"], "__self__", None) is cls


class _Same:
    """A constant, or an object that is older than the call. Either is handed out itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        is_constant = type(self.value) is type(other.value) and kind_of(type(self.value)) == "constant"
        return self.value is other.value or (is_constant and repr(self.value) == repr(other.value))
