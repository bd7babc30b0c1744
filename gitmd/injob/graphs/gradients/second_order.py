"""Foresees that a program will differentiate twice. A step that did so through a replay could round its sums
differently, so such a program's gradients are left to PyTorch.

The order of those sums cannot be rebuilt afterwards. On a GPU it depends on how many nodes each of autograd's threads
has made, and a replay makes fewer than the program's code.
"""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...torchutil.process_state import is_gitm, is_installed, unheard
from ...torchutil.value_kinds import is_library
from . import loaded_code
from .loaded_code import Function, Origin, with_inner

MAX_UNIMPORTED_FILES = 50
_FUNCTIONS = {"hessian", "hvp", "vhp"}
_KEYWORD = "create_graph"


class _Findings(NamedTuple):
    """In all modules other than PyTorch's and Python's own."""

    takers: set[str]  # the names of the functions and classes that take second derivatives, or lead to one that does
    is_used: bool  # one of the program's own functions spells one of those
    classes: list[type]  # those of the takers that are installed classes


def is_foreseen() -> bool:
    """Whether a function on the stack spells a way to second derivatives, or the program uses a function or a class
    that takes them. That may be its own or installed, and imported already or named by an import statement."""
    running = _running()
    if any(map(_mentions_it, running)):
        return True
    takers, is_used, classes = _search(len(sys.modules), _own_bodies(running))
    is_named = bool(takers) and any(not takers.isdisjoint(each.co_names) for each in with_inner(running))
    return is_used or is_named or _has_instances(classes)


def may_retain_gradients() -> bool:
    """Whether the program spells `retain_grad` in its own code, or in a package that it has imported."""
    return _may_retain(len(sys.modules), _own_bodies(_running()))


def _running() -> dict[types.CodeType, dict[str, Any]]:
    """The code on the stack that is neither gitm's, PyTorch's nor Python's, with its globals."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if not is_gitm(frame.f_globals))
    return {frame.f_code: frame.f_globals for frame in frames if not is_library(frame.f_globals.get("__name__"))}


def _own_bodies(running: dict[types.CodeType, dict[str, Any]]) -> tuple[_Code, ...]:
    own = ((code, table) for code, table in running.items() if not is_installed(code.co_filename))
    return tuple(_body(code, str(table.get("__package__") or "")) for code, table in own)


def _spelt(code: types.CodeType) -> set[str]:
    keywords = (name for each in code.co_consts if type(each) is tuple for name in each if type(name) is str)
    return {*code.co_names, *keywords}


@functools.lru_cache(1024)
def _mentions_it(code: types.CodeType) -> bool:
    return any(_spelt(each) & {_KEYWORD, *_FUNCTIONS} for each in with_inner([code]))


def _asks_for_them(code: types.CodeType) -> bool:
    """Not one that only passes its caller's `create_graph` on, as the loss scalers of many programs do, nor one that
    seems to give False."""
    for constant in code.co_consts:
        if type(constant) is tuple and _KEYWORD in constant:
            flags = {each for each in code.co_consts if type(each) is bool}
            return _KEYWORD not in code.co_varnames and flags != {False}
    return False


def _takes_them(function: Function, table: dict[str, Any] | None = None) -> bool:
    """With an installed module's globals, `hessian` and its kin count only if they are PyTorch's."""
    if function.default(_KEYWORD) is True:
        return True
    for code in with_inner([function.code]):
        if _asks_for_them(code):
            return True
        if not _FUNCTIONS.isdisjoint(code.co_names) and (table is None or _means_pytorchs(code, table)):
            return True
    return False


def _means_pytorchs(code: types.CodeType, table: dict[str, Any]) -> bool:
    imported = [each for name in _FUNCTIONS if type(each := table.get(name)) is types.FunctionType]
    return "autograd" in code.co_names or any(str(each.__module__).startswith("torch.") for each in imported)


class _Code:
    """One module, or the code on the stack."""

    def __init__(self, functions: Callable[[], list[Function]], package: str, table: dict[str, Any]) -> None:
        """`table` has the globals of a loaded module, and is otherwise empty."""
        self._functions, self._package, self.table = functions, package, table
        self.is_installed = is_installed(table.get("__file__", ""))
        self.top = loaded_code.package_of(table.get("__name__"))
        found = functions()
        self.takers = [each for each in found if _takes_them(each, table if self.is_installed else None)]
        self.retains_gradients = any("retain_grad" in code.co_names for code in with_inner(f.code for f in found))

    @functools.cached_property
    def spellings(self) -> list[tuple[Function, set[str]]]:
        return [(f, {name for code in with_inner([f.code]) for name in code.co_names}) for f in self._functions()]

    @functools.cached_property
    def names(self) -> set[str]:
        """With the first names of what it has imported under another."""
        spelt, origins = set[str]().union(*(names for _, names in self.spellings)), loaded_code.origins(self.table)
        return spelt | {origins[name][1] or name for name in spelt & origins.keys()}

    @functools.cached_property
    def packages(self) -> set[str]:
        """Its own, those from which it has imported something, and those that its functions may import."""
        importers = filter(loaded_code.has_imports, with_inner(each.code for each in self._functions()))
        late = {loaded_code.package_of(name) for code in importers for name in code.co_names} & sys.modules.keys()
        return {self.top, *late, *(package for package, _ in loaded_code.origins(self.table).values())}

    @functools.cached_property
    def references(self) -> list[tuple[Function, Origin]]:
        """What each function may get at: its module's globals, and any name in a module that it spells or imports."""
        origins, found = loaded_code.origins(self.table), list[tuple[Function, Origin]]()
        for function, names in self.spellings:
            spelt = {origins[name] for name in names if name in origins}
            packages = {package for package, name in spelt if name is None}
            if any(map(loaded_code.has_imports, with_inner([function.code]))):
                packages |= self.packages
            spelt.update(itertools.product(itertools.filterfalse(is_library, packages), names))
            found += [(function, origin) for origin in spelt if not is_library(origin[0])]
        return found

    @functools.cached_property
    def imports(self) -> list[str]:
        codes = with_inner(each.code for each in self._functions())
        return [name for code in codes for name in loaded_code.imports_of(code, self._package) if not is_library(name)]


_modules: dict[int, tuple[int, _Code | None]] = {}  # by the address of their globals, with how many those were


def _loaded_modules() -> Iterator[_Code]:
    tables = {id(table): table for table in map(loaded_code.table_of, list(sys.modules.values()))}
    for gone in _modules.keys() - tables.keys():
        del _modules[gone]
    for table in tables.values():
        if _modules.get(id(table), (-1,))[0] != len(table):
            file, found = table.get("__file__"), None
            if type(file) is str and not (is_gitm(table) or is_library(table.get("__name__"))):
                functions = functools.partial(loaded_code.functions_in, table)
                found = _Code(functions, str(table.get("__package__") or ""), table)
            _modules[id(table)] = len(table), found
        if code := _modules[id(table)][1]:
            yield code


@functools.lru_cache(256)
def _body(code: types.CodeType, package: str) -> _Code:
    return _Code(lambda: [Function(code, None)], package, {})


@functools.lru_cache(8)
def _own_modules(_module_count: int, running: tuple[_Code, ...]) -> list[_Code]:
    """`running` is the program's own code on the stack."""
    own = [each for each in _loaded_modules() if not each.is_installed]
    return own + _not_yet_imported([*running, *own])


@functools.lru_cache(8)
def _may_retain(module_count: int, running: tuple[_Code, ...]) -> bool:
    return any(each.retains_gradients for each in (*running, *_loaded_modules(), *_own_modules(module_count, running)))


@functools.lru_cache(8)
def _search(module_count: int, running: tuple[_Code, ...]) -> _Findings:
    own = _own_modules(module_count, running)
    takers = {function.code.co_name for each in own for function in each.takers}
    used = {name for name in takers if name == "forward" or name.startswith("__")}  # which are called unnamed
    installed = _installed_takers([each for each in _loaded_modules() if each.is_installed])
    takers.update(str(name) for _, name in installed)
    used.update(*(takers & each.names for each in own if takers))
    return _Findings(takers, bool(used), [each.owner for each in installed.values() if each.owner])


def _name(function: Function) -> str:
    """By which other code gets to an installed function. A method's own name says too little."""
    return str(type.__getattribute__(function.owner, "__name__")) if function.owner else function.code.co_name


def _installed_takers(modules: list[_Code]) -> dict[Origin, Function]:
    """With the installed functions that lead to them. A name counts only where it can mean the taker, since many
    packages have a `select` or a `Residual` of their own."""
    found: dict[Origin, Function] = {(each.top, _name(taker)): taker for each in modules for taker in each.takers}
    pending, callers = list(found), collections.defaultdict[Origin, list["tuple[Origin, Function | None]"]](list)
    unread, packages = modules, set[str]()
    for taker in pending:  # which grows meanwhile
        if taker[0] not in packages:
            packages.add(taker[0])
            for module in (each for each in unread if taker[0] in each.packages):
                for function, origin in module.references:
                    callers[origin].append(((module.top, _name(function)), function))
                for name, origin in loaded_code.origins(module.table).items():
                    callers[origin].append(((module.top, name), None))  # another name for it
            unread = [each for each in unread if taker[0] not in each.packages]
        for origin, caller in callers[taker]:
            if origin not in found:
                found[origin] = caller or found[taker]
                pending.append(origin)
    return found


def _not_yet_imported(importers: list[_Code]) -> list[_Code]:
    """The modules that this code may still import, and those that they would import in turn."""
    pending, tried, found = list(importers), set[str](), list[_Code]()
    for importer in pending:  # which grows meanwhile
        for name in importer.imports:
            if name not in sys.modules and name not in tried and len(found) < MAX_UNIMPORTED_FILES:
                tried.add(name)
                found += (parts := _read(name, len(sys.path)))[:1]
                pending += parts[1:]
    return found


@functools.lru_cache(4096)
def _read(name: str, _folder_count: int) -> list[_Code]:
    """The functions in a module's file, and then its whole body. Of an installed one, only the takers count."""
    if (path := loaded_code.file_of(name)) is None:
        return []
    try:
        with open(path, "rb") as file, unheard():
            source = file.read()
            if is_installed(path) and _KEYWORD.encode() not in source:
                return []
            body = compile(source, path, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []
    functions = list(loaded_code.functions_of_source(body))
    package = name if path.endswith("/__init__.py") else name.rpartition(".")[0]
    if is_installed(path):
        return [_Code(list(filter(_is_a_plain_taker, functions)).copy, package, {})]
    return [_Code(functions.copy, package, {}), _body(body, package)]


def _is_a_plain_taker(function: Function) -> bool:
    """Not a method, whose instance could come only after the import."""
    return function.code.co_varnames[:1] != ("self",) and _takes_them(function, {})


_instances: dict[tuple[int, ...], bool] = {}


def _has_instances(classes: list[type]) -> bool:
    """Of these or their subclasses. Each instance refers to its class, so the search is made again only when the number
    of those references has changed."""
    family = list(classes)
    for each in family:  # which grows meanwhile
        family += type.__subclasses__(each)
    if family and (counts := tuple(map(sys.getrefcount, family))) not in _instances:
        addresses = set(map(id, family))
        _instances[counts] = any(id(type(each)) in addresses for each in gc.get_referrers(*family))
    return bool(family) and _instances[counts]
