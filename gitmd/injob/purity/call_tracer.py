"""Follows one call of the program's, line by line, to learn what it names and whether it reaches outside Python."""

from __future__ import annotations

import builtins
import collections
import contextlib
import dis
import functools
import pickle
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ..torchutil.process_state import is_gitm
from ..torchutil.value_kinds import is_library

MAX_EVENTS = 300_000

_PURE_MODULES = {"math", "cmath", "_operator", "_functools", "_abc", "_collections", "_bisect", "_sre", "_weakref"}
_PURE_OWNERS = (
    *(str, bytes, int, float, complex, tuple, list, dict, set, frozenset, range, slice, collections.deque),
    *(types.MappingProxyType, types.GeneratorType, property, torch.Size, torch.dtype),
)
_PURE_OWNER_NAMES = {"Pattern", "Match", "ContextVar", "dict_keys", "_SetGradMode", "_InferenceMode", "RLock", "lock"}
_PURE_OTHERS = {"sys.exc_info", "sys.getrecursionlimit", "sys.intern"}
_IMPURE_BUILTINS = {"print", "input", "open", "exec", "eval", "breakpoint", "globals", "__build_class__"}
_OPERATOR_MODULES = ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special", "torch._ops.aten")
# Questions about PyTorch's own settings, and switches that the caller sees to be back where they were.
_TORCH_SETTINGS = (
    *("is_", "_is_", "get_", "_get_", "_has_", "_are_", "_len_torch", "_log_api", "_infer_size", "_set_grad_enabled"),
    *("set_autocast", "clear_autocast", "autocast_", "_set_sdp", "_cuda_getDevice", "_cuda_isCurrentStreamCapturing"),
    *("_cuda_isInBadFork", "_accelerator_getAccelerator", "_can_use_", "_autocast_supported"),
)
# These read or change what no operator shows.
UNSEEN = frozenset(
    {
        "item",
        "tolist",
        "numpy",
        "data_ptr",
        "storage_offset",
        "untyped_storage",
        "grad",
        "grad_fn",
        "is_leaf",
        "_version",
    }
    | {"_base", "register_hook", "retain_grad", "requires_grad_", "record_stream", "backward", "__dlpack__"}
    | {"__cuda_array_interface__", "apply_", "map_", "from_numpy", "frombuffer", "data ="}
)


def title(function: Any) -> str:
    return ".".join(
        filter(None, (function.__module__, function.__name__ if function.__module__ else function.__qualname__))
    )


def is_pure(function: Any) -> bool:
    """Of a function written in C: whether all that it reads and changes is in a snapshot, or on a tape."""
    owner, name, module = function.__self__, function.__name__, function.__module__ or ""
    is_operator = getattr(torch._C._VariableFunctions, name, None) is function
    if name in UNSEEN:
        return False
    if isinstance(owner, (torch.Tensor, *_PURE_OWNERS)) or type(owner).__name__ in _PURE_OWNER_NAMES:
        return True
    if isinstance(owner, type):
        return issubclass(owner, _PURE_OWNERS) or owner in (object, type) or name in vars(type) or is_operator
    if module == "builtins":
        return name not in _IMPURE_BUILTINS
    if module.startswith("torch"):
        return is_operator or module.startswith(_OPERATOR_MODULES) or name.startswith(_TORCH_SETTINGS)
    return module in _PURE_MODULES or title(function) in _PURE_OTHERS or name in vars(object)


_NAMING = frozenset((*dis.hasname, *dis.hasconst))
_SEARCHING = {"getattr", "vars", "__dict__", "attrgetter"}
_ANY, _GLOBAL, _IMPORTED = range(3)


@functools.lru_cache(4096)
def _lines(code: types.CodeType) -> dict[tuple[int | None, int], set[str]]:
    """For each line: all of its names and strings, its globals, and what it imports."""
    starts, line, found = dict(dis.findlinestarts(code)), None, collections.defaultdict(set)
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset, line)
        if instruction.opcode in _NAMING and isinstance(name := instruction.argval, str):
            found[line, _IMPORTED if instruction.opname == "IMPORT_NAME" else _ANY].add(name)
            if instruction.opname == "STORE_ATTR" and name == "data":
                found[line, _ANY].add("data =")
            if instruction.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS")):
                found[line, _GLOBAL].add(name)
    return found


def _modules(table: dict[str, Any], names: Iterable[str]) -> list[Any]:
    return [table[name] for name in names if isinstance(table.get(name), types.ModuleType)]


def _is_stock(builtin: Any) -> bool:
    return type(builtin) in (type, types.BuiltinFunctionType)


def _imported(name: str, package: str) -> Iterator[dict[str, Any]]:
    """The modules that an import may mean, at any level."""
    parts = package.split(".")
    for full in {name.partition(".")[0], *(".".join(filter(None, (*parts[:n], name))) for n in range(len(parts) + 1))}:
        if isinstance(module := sys.modules.get(full), types.ModuleType):
            yield vars(module)


def _streams() -> object:
    """Python's and NumPy's global random numbers. No call to NumPy's is seen, and a module may come as an argument."""
    numpys = getattr(sys.modules.get("numpy.random"), "get_state", None)
    return random.getstate(), numpys and pickle.dumps(numpys(legacy=False))


class Reads:
    def __init__(self) -> None:
        self.codes: dict[types.CodeType, tuple[dict[str, Any], set[int]]] = {}
        self.obstacle: str | None = None
        self.is_repeatable = True
        self._events = 0

    @staticmethod
    def can_follow() -> bool:
        """Not under a debugger, a profiler or a coverage tool."""
        return sys.gettrace() is None and sys.getprofile() is None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        streams = _streams()
        sys.setprofile(self._on_native)
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            if sys.gettrace() == self._on_call:
                sys.settrace(None)
            if sys.getprofile() == self._on_native:
                sys.setprofile(None)
        if _streams() != streams:
            self._give_up("draws from Python's or NumPy's global random numbers")

    def _give_up(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        sys.settrace(None)
        sys.setprofile(None)

    def _on_native(self, frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and frame.f_code in self.codes and not is_pure(function):
            self._give_up(f"calls {title(function)}")

    def _on_call(self, frame: Any, event: str, _: object) -> Any:
        table = frame.f_globals
        if is_gitm(table) or table is vars(contextlib):
            return None
        self._events += 1
        if table.get("__name__") == "logging" or self._events > MAX_EVENTS:
            return self._give_up("logs" if self._events <= MAX_EVENTS else "runs too much Python to follow")
        known, lines = self.codes.setdefault(frame.f_code, (table, set()))
        if known is not table:
            return self._give_up("runs the same code in two namespaces")
        lines.add(frame.f_lineno)

        def on_line(frame: Any, event: str, _: object) -> Any:
            lines.add(frame.f_lineno)
            return on_line

        return on_line

    def _named(self, code: types.CodeType, part: int) -> set[str]:
        table = _lines(code)
        return {name for line in (*self.codes[code][1], None) for name in table.get((line, part), ())}

    @functools.cached_property
    def names(self) -> set[str]:
        return {name for code in self.codes for name in self._named(code, _ANY)}

    def globals(self) -> list[tuple[dict[str, Any], set[str]]]:
        """Namespaces, each with the names by which a function may have read it."""
        found = []
        for code, (table, _) in self.codes.items():
            spelt, package = self._named(code, _GLOBAL), table.get("__package__") or ""
            modules: list[Any] = list(map(vars, _modules(table, spelt)))
            modules += [module for name in self._named(code, _IMPORTED) for module in _imported(name, package)]
            names = self._named(code, _ANY)
            added = {name for name in spelt - table.keys() if not _is_stock(getattr(builtins, name, type))}
            found += [(table, spelt), (vars(builtins), added), *((module, names) for module in modules)]
        return found

    def _own_codes(self) -> Iterator[tuple[types.CodeType, dict[str, Any]]]:
        return ((code, table) for code, (table, _) in self.codes.items() if not is_library(table.get("__name__")))

    def absences(self) -> Iterator[tuple[dict[str, Any], set[str]]]:
        """Namespaces, each with names that a function has looked for there, perhaps in vain."""
        for code, table in self._own_codes():
            spelt = self._named(code, _GLOBAL)
            yield table, spelt
            for module in _modules(table, spelt) if spelt & {"getattr", "hasattr"} else ():
                yield vars(module), self._named(code, _ANY)

    def searched_modules(self) -> Iterator[Any]:
        """The user's that a line may have read under a computed name."""
        for code, table in self._own_codes():
            for line in self.codes[code][1]:
                if _SEARCHING & _lines(code).get((line, _ANY), set()):
                    found = _modules(table, _lines(code).get((line, _GLOBAL), ()))
                    yield from (each for each in found if not is_library(vars(each).get("__name__")))

    def covers(self, other: Reads) -> bool:
        return all(code in self.codes and lines <= self.codes[code][1] for code, (_, lines) in other.codes.items())
