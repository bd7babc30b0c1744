"""The functions of a module, found without running any code of the program's, also before it has been imported."""

from __future__ import annotations

import dis
import functools
import inspect
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ...torchutil.value_kinds import code_of

_IMPORT = dis.opmap["IMPORT_NAME"]
_WRAPPERS = {staticmethod: "__func__", classmethod: "__func__", functools.partial: "func"}
_WRAPPERS[functools._lru_cache_wrapper] = "__wrapped__"
Origin = tuple[str, "str | None"]  # a package, and the name of a function or class in it; None for one of its modules


class Function(NamedTuple):
    code: types.CodeType
    owner: type | None  # the class whose method it is, if that exists yet
    defaults: tuple[Any, Any] = None, None  # its `__defaults__` and `__kwdefaults__`, if it exists yet

    def default(self, parameter: str) -> Any:
        if parameter not in self.code.co_varnames:
            return None
        positional = zip(self.code.co_varnames[: self.code.co_argcount][::-1], (self.defaults[0] or ())[::-1])
        return dict(positional, **(self.defaults[1] or {})).get(parameter)


def table_of(module: Any) -> dict[str, Any]:
    """Its globals. Asking a lazy module in the usual way would load it."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}


def package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if type(module_name) is str else ""


def _bare(value: Any) -> Any:
    """The function inside one of Python's own wrappers."""
    inner = _WRAPPERS.get(type(value)) if type(type(value)) is type else None  # or hashing may run its code
    return getattr(value, inner, None) if inner else value


def origins(table: dict[str, Any]) -> dict[str, Origin]:
    """Of a module's globals. Any other object, such as a decorated function, is taken to be the module's own."""
    found, own = dict[str, Origin](), package_of(table.get("__name__"))
    for name, value in list(table.items()):
        if (cls := type(value := _bare(value))) is types.FunctionType:
            found[name] = package_of(value.__module__), value.__name__
        elif issubclass(cls, type):
            members = type.__getattribute__(value, "__dict__")
            found[name] = package_of(members.get("__module__")), type.__getattribute__(value, "__name__")
        elif issubclass(cls, types.ModuleType):
            found[name] = package_of(table_of(value).get("__name__")), None
        else:
            found[name] = own, name
    return found


def with_inner(codes: Iterable[types.CodeType]) -> list[types.CodeType]:
    found = list(codes)
    for code in found:  # which grows meanwhile
        found += [each for each in code.co_consts if type(each) is types.CodeType]
    return found


def functions_in(table: dict[str, Any]) -> list[Function]:
    """Those that the module with these globals defines, through its classes and through decorators."""
    module, found, visited = table.get("__name__"), list[Function](), set[int]()
    pending: list[tuple[Iterable[Any], type | None]] = [(list(table.values()), None)]
    for values, owner in pending:  # which grows meanwhile
        for value in values:
            cls = type(value := _bare(value))
            if (cls is types.FunctionType or issubclass(cls, type)) and id(value) not in visited:
                visited.add(id(value))
                if cls is not types.FunctionType:
                    members = type.__getattribute__(value, "__dict__")
                    pending += [(list(members.values()), value)] if members.get("__module__") == module else []
                elif value.__module__ == module:
                    found.append(Function(code_of(value), owner, (value.__defaults__, value.__kwdefaults__)))
                    pending += [([inner], owner)] if (inner := getattr(value, "__wrapped__", None)) else []
    return found


def functions_of_source(code: types.CodeType) -> Iterator[Function]:
    """Those that this body of a module or a class would define."""
    for each in code.co_consts:
        if type(each) is types.CodeType:
            yield from [Function(each, None)] if each.co_flags & inspect.CO_OPTIMIZED else functions_of_source(each)


def has_imports(code: types.CodeType) -> bool:
    return _IMPORT in code.co_code[::2]


def imports_of(code: types.CodeType, package: str) -> Iterator[str]:
    """The full names of the modules that its import statements may mean."""
    if not has_imports(code):
        return
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:]):
        if step.opcode == _IMPORT and type(level.argval) is int:
            parents = package.split(".")[: package.count(".") + 2 - level.argval] if level.argval else []
            yield (name := ".".join(filter(None, (*parents, step.argval))))
            yield from (f"{name}.{each}" for each in members.argval or ())


def file_of(name: str) -> str | None:
    """Of a module that has not been imported, if it is a plain source file."""
    first, *rest = name.split(".")
    folders = table_of(sys.modules[first]).get("__path__") if first in sys.modules else sys.path
    parts = rest if first in sys.modules else [first, *rest]
    stems = [os.path.join(each, *parts) for each in folders if type(each) is str] if type(folders) is list else []
    return next(
        (path for stem in stems for path in (f"{stem}/__init__.py", f"{stem}.py") if os.path.isfile(path)), None
    )
