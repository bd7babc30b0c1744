"""Follows one call of the program's, line by line, to learn what it names and whether it reaches outside Python."""

from __future__ import annotations

import builtins
import collections
import contextlib
import ctypes
import functools
import gc
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ..torchutil import process_state, releases
from ..torchutil.value_kinds import TRAMPOLINES, code_of, has_hidden_parts, is_library, kind_of
from . import global_streams, numpy_calls, spelling

MAX_CALLS = 300_000
TOO_LONG = "runs too much Python to follow"
SHOWS_ADDRESS = "text of a function or a bare object"  # stands among the computed names
TAKES_A_LOCK = "taking a lock"  # and so does this

_PURE_MODULES = {"math", "cmath", "_operator", "_functools", "_abc", "_collections", "_bisect", "_sre", "_weakref"}
_PURE_OWNERS = (
    *(str, bytes, int, float, complex, tuple, list, dict, set, frozenset, range, slice, collections.deque),
    *(types.MappingProxyType, types.GeneratorType, property, itertools.chain, torch.Size, torch.dtype),
)
_PURE_OWNER_NAMES = {
    "Pattern",
    "Match",
    "ContextVar",
    "dict_keys",
    "_SetGradMode",
    "_InferenceMode",
    "_DisableAutocast",
}
_PURE_OTHERS = {"sys.exc_info", "sys.getrecursionlimit", "sys.intern", "torch.from_numpy"}
_PURE_OTHERS |= {"torch._C._functorch.unwrap_if_dead", "torch._C._disabled_torch_function_impl"}
_PURE_OTHERS |= {"torch._C._c10d_init"}  # which `distributed.is_available` only looks for
_IMPURE_BUILTINS = {"print", "input", "open", "exec", "eval", "breakpoint", "globals", "__build_class__"}
_OPERATOR_MODULES = (*(f"torch._C._{each}" for each in ("nn", "linalg", "fft", "special", "sparse")), "torch._ops.aten")
# Questions about PyTorch's own settings, and switches that the caller sees to be back where they were.
_TORCH_SETTINGS = (
    *("is_", "_is_", "get_", "_get_", "_has_", "_are_", "_len_torch", "_log_api", "_infer_size", "_set_grad_enabled"),
    *("set_autocast", "clear_autocast", "autocast_", "_set_sdp", "_cuda_getDevice", "_cuda_isCurrentStreamCapturing"),
    *("_cuda_isInBadFork", "_accelerator_getAccelerator", "_can_use_", "_autocast_supported", "_dispatch_tls_is"),
)
# These choose another algorithm while their operators are recorded.
_UNRECORDABLE = (
    *("linalg_svdvals", "linalg_eigvals", "linalg_cond", "linalg_matrix_rank", "linalg_matrix_norm", "nuclear_norm"),
    "ctc_loss",  # on a GPU, its other algorithm raises an error if the lengths are on the host
)
# These read lengths or places from a tensor on the host, with no operator to show it. RNNs do for packed sequences.
HOST_READERS = frozenset({"_pack_padded_sequence", "_pad_packed_sequence", "tensor_split"})
RNNS = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
OF_TENSORS = {"grad", "grad_fn", "is_leaf", "_version", "_base", "retains_grad", "data ="}
_UNSEEN_NAMES = frozenset(
    {"__cuda_array_interface__"}
    | {"set_materialize_grads", "output_nr", "__subclasses__", "exc_info", "import_module", "__import__"}
    | {"FileIO", "mmap"}  # classes in C whose instances read outside state without a call
    | spelling.UNFOLLOWABLE
)
SEARCHING_BUILTINS = frozenset({"getattr", "hasattr", "setattr", "delattr", "vars", "dir"})
_MODULE = vars(torch.nn.modules.module)  # its attribute methods look up only the name that they are given
_MACHINERY = ("contextlib", "torch._library.simple_registry")  # the second runs only while operators are recorded
_TENSOR_CLASSES = torch.Tensor, torch.nn.Parameter
_UNFOLLOWED: dict[int, types.CodeType] = {}
_pauses: list[None] = []  # under way, on a Python that cannot suspend following
_LOCKS = ("RLock", "lock")
_SPARE_FRAMES = 50
_MAX_FORMATTED = 1000  # objects


def title(function: Any) -> str:
    return ".".join(
        filter(None, (function.__module__, function.__name__ if function.__module__ else function.__qualname__))
    )


def is_pure(function: Any) -> bool:
    """Of a function written in C: whether all that it reads and changes is in a snapshot, or on a tape."""
    owner, name, module = function.__self__, function.__name__, function.__module__ or ""
    is_operator = getattr(torch._C._VariableFunctions, name, None) is function
    if numpy_calls.is_pure(function):
        return True
    if name in spelling.UNSEEN_METHODS or name.startswith(_UNRECORDABLE):
        return False
    if isinstance(owner, (torch.Tensor, *_PURE_OWNERS)) or type(owner).__name__ in _PURE_OWNER_NAMES:
        return True
    if type(owner).__name__ in _LOCKS:
        return name in ("__enter__", "__exit__")
    if isinstance(owner, type):
        if issubclass(owner, torch.autograd.Function):
            return True
        return issubclass(owner, _PURE_OWNERS) or owner in (object, type) or name in vars(type) or is_operator
    if module == "builtins":
        return name not in _IMPURE_BUILTINS
    if title(function) in _PURE_OTHERS:
        return True
    if module.startswith("torch"):
        return is_operator or module.startswith(_OPERATOR_MODULES) or name.startswith(_TORCH_SETTINGS)
    return module in _PURE_MODULES or name in vars(object)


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


def _may_show_address(pending: list[Any], names: set[str]) -> bool:
    """Whether containers and attributes with these names lead from the values to a closure or an `object()`."""
    visited: set[int] = set()
    while pending and len(visited) < _MAX_FORMATTED:
        cls: type = type(value := pending.pop())
        if cls is object or (cls is types.FunctionType and "<" in value.__qualname__):
            return True
        if id(value) not in visited and kind_of(cls) == "object":
            visited.add(id(value))
            if has_hidden_parts(cls) or issubclass(cls, dict) or cls is types.SimpleNamespace:
                pending += gc.get_referents(value)
            elif cls.__dictoffset__:
                table = object.__getattribute__(value, "__dict__")
                pending += [table[name] for name in names if name in table]
    return bool(pending)


def pauses() -> tuple[Callable[[], object], Callable[[], object]]:
    """Functions that suspend and resume following on this thread, so that gitm's own code runs at full speed."""
    if sys.version_info < (3, 11):
        return functools.partial(_pauses.append, None), _pauses.pop
    thread, prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p), ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
    state = ctypes.c_void_p(thread(("PyThreadState_Get", ctypes.pythonapi))())
    suspend, resume = (prototype((f"PyThreadState_{word}Tracing", ctypes.pythonapi)) for word in ("Enter", "Leave"))
    return functools.partial(suspend, state), functools.partial(resume, state)


class Reads:
    """The lines that one or more calls ran, and the names that they computed."""

    max_calls = MAX_CALLS
    may_draw = False  # from Python's and NumPy's global random numbers
    trusted: frozenset[str] = frozenset()  # modules whose own lines are not followed
    quiet_logging: frozenset[str] = frozenset()  # the functions of `logging` that may run

    def __init__(self) -> None:
        self.codes: dict[types.CodeType, tuple[dict[str, Any], set[int]]] = {}
        self.computed: set[str] = set()
        self.open_classes: set[type] = set()  # any attribute of these, or of their instances, may have been read
        self.reads_any_name = False
        self.entered: set[str] = set()  # the functions of trusted modules that ran
        self.obstacle: str | None = None
        self.on_obstacle: Callable[[], object] = int
        self._calls = 0
        self._tracers: dict[int, tuple[Any, ...]] = {}  # by the address of their code, which hashes slowly
        self._formats: dict[int, dict[int | None, set[str]]] = {}  # the same codes' lines that make text
        self._pure: set[object] = set()
        self._undo = contextlib.ExitStack()

    @staticmethod
    def can_follow() -> bool:
        """Not under a debugger, a profiler or a coverage tool."""
        return sys.gettrace() is None and process_state.is_own_profiler(sys.getprofile())

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        streams = self.may_draw or global_streams.states()
        try:
            with self._watching():
                yield
        finally:
            if not self.may_draw and global_streams.states() != streams:
                self.obstacle = self.obstacle or "draws from Python's or NumPy's global random numbers"

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        profiler = sys.getprofile()
        self._undo.enter_context(process_state.spare_frames(_SPARE_FRAMES))
        if not self.reads_any_name:
            self._note_computed_names()
        sys.setprofile(self._on_native)
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            if sys.gettrace() == self._on_call:
                sys.settrace(None)
            if sys.getprofile() in (self._on_native, None):
                sys.setprofile(profiler)
            self._undo.close()
            self._tracers.clear()
            self._formats.clear()

    def _note_computed_names(self) -> None:
        def by_name(original: Any, owner: Any, name: Any, /, *more: Any) -> Any:
            if type(name) is str and id(sys._getframe(1).f_code) in self._tracers:
                self._open(owner) if name == "__dict__" else self.computed.add(name)
                self.computed.update(["data ="] if name == "data" and original.__name__ == "setattr" else ())
                self.computed.update([spelling.ADDRESS_METHODS[name]] if name in spelling.ADDRESS_METHODS else ())
            else:
                self.reads_any_name |= id(sys._getframe(1).f_code) in self._tracers
            return original(owner, name, *more)

        def all_names(original: Any, /, *owner: Any) -> Any:
            if owner and id(sys._getframe(1).f_code) in self._tracers:
                self._open(owner[0])
            return original(*owner) if owner else sys._getframe(1).f_locals

        table = vars(builtins)
        for name in SEARCHING_BUILTINS - {"dir"}:
            self._undo.callback(table.__setitem__, name, table[name])
            table[name] = functools.partial(all_names if name == "vars" else by_name, table[name])

    def _open(self, owner: Any) -> None:
        self.open_classes.add(owner if issubclass(type(owner), type) else type(owner))

    def _open_variables(self, frame: Any, names: Iterable[str]) -> None:
        for name in names:
            if name in frame.f_locals:
                self._open(frame.f_locals[name])
            else:
                self.reads_any_name = True

    def opening_lines(self) -> dict[tuple[int, int | None], set[str]]:
        """By the address of their code and their number, with the variables whose attributes they may read."""
        followed = (code for code, (table, _) in self.codes.items() if table is not _MODULE)
        return {(id(code), line): names for code in followed for line, names in spelling.opening_lines(code).items()}

    def _give_up(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        sys.settrace(None)
        sys.setprofile(None)
        self._undo.close()
        self.on_obstacle()

    def _note_formatted(self, values: list[Any], names: set[str]) -> None:
        if _may_show_address(values, names):
            self.computed.add(SHOWS_ADDRESS)

    def _on_native(self, frame: Any, event: str, function: Any) -> None:
        """For a return, `function` is the value."""
        formats = self._formats.get(id(frame.f_back.f_code)) if event == "return" and frame.f_back else None
        if formats and (names := formats.get(frame.f_back.f_lineno)):
            self._note_formatted([function], names)
        if event != "c_call" or id(frame.f_code) not in self._tracers:
            return
        if (key := (type(function.__self__), function.__name__, function.__module__)) in self._pure:
            return
        if not is_pure(function):
            self._on_impure(function)
        elif key[2] == "builtins" and key[1] in ("id", "hash"):
            is_own = not is_library(frame.f_globals.get("__name__")) and frame.f_code.co_name != f"__{key[1]}__"
            if is_own or frame.f_code.co_name in ("__repr__", "__str__"):
                self._give_up(f"calls {key[1]}")
        elif isinstance(function.__self__, str) and key[1] in ("format", "format_map"):
            self.computed.update(spelling.fields(function.__self__))
        elif key[0].__name__ in _LOCKS:
            self.computed.add(TAKES_A_LOCK)
        elif key[1] in HOST_READERS or key[1] in RNNS or key[:2] == (set, "pop"):
            self.computed.add(f"{key[1]}()")
        elif not isinstance(function.__self__, type):
            self.reads_any_name |= key[2] == "builtins" and key[1] in SEARCHING_BUILTINS
            self._pure.add(key)

    def _on_impure(self, function: Any) -> None:
        self._give_up(f"calls {title(function)}")

    def _on_call(self, frame: Any, event: str, _: object) -> Any:
        code = frame.f_code
        if _pauses or id(code) in _UNFOLLOWED:
            return None
        self._calls += 1
        known, table = self._tracers.get(id(code)), frame.f_globals
        if known and known[0] is table and self._calls < self.max_calls:
            known[1](frame.f_lineno)
            return known[2]
        if self._ignores(frame):
            return None
        if table.get("__name__") in self.trusted:
            return self.entered.add(code.co_name)
        logs = table.get("__name__") == "logging" and code.co_name not in self.quiet_logging
        if logs or self._calls >= self.max_calls:
            return self._give_up("logs" if self._calls < self.max_calls else TOO_LONG)
        namespace, lines = self.codes.setdefault(code, (table, set()))
        if namespace is not table:
            return self._give_up("runs the same code in two namespaces")
        lines.add(frame.f_lineno)
        self._tracers[id(code)] = table, lines.add, self._line_tracer(code, table, lines.add), code
        return self._tracers[id(code)][2]

    def _ignores(self, frame: Any) -> bool:
        table = frame.f_globals
        if id(frame.f_code) in releases.HOOK_PUSHERS:
            if id(frame.f_back.f_code) in self._tracers:
                self._give_up("calls torch._C._autograd._push_saved_tensors_default_hooks")
            return True
        if process_state.is_gitm(table) or table.get("__name__") in _MACHINERY or id(frame.f_code) in TRAMPOLINES:
            _UNFOLLOWED[id(frame.f_code)] = frame.f_code
        return id(frame.f_code) in _UNFOLLOWED

    def _line_tracer(self, code: types.CodeType, table: dict[str, Any], add: Callable[[int], None]) -> Any:
        def on_line(frame: Any, event: str, _: object) -> Any:
            add(frame.f_lineno)
            return on_line

        def on_opening_line(frame: Any, event: str, _: object) -> Any:
            add(frame.f_lineno)
            self._open_variables(frame, opens.get(frame.f_lineno, ()) if event == "line" else ())
            if event == "line" and (names := formats.get(frame.f_lineno)):
                variables = frame.f_locals
                self._note_formatted([variables[name] for name in names if name in variables], names)
            return on_opening_line

        opens = spelling.opening_lines(code)
        formats = {} if is_library(table.get("__name__")) else spelling.formatting_lines(code)
        self._formats[id(code)] = formats
        return on_opening_line if (opens or formats) and table is not _MODULE else on_line

    def _lines(self, code: types.CodeType) -> Iterator[spelling.Line]:
        table = spelling.lines(code)
        return (table[line] for line in (*self.codes[code][1], None) if line in table)

    def _spelt(self, part: str, codes: Iterable[types.CodeType]) -> set[str]:
        return {name for code in codes for line in self._lines(code) for name in getattr(line, part)}

    @functools.cached_property
    def names(self) -> set[str]:
        """`dict(x)` and `**x` look for `keys` unasked."""
        return self._spelt("names", self.codes) | self._spelt("counters", self.codes) | self.computed | {"keys"}

    def unseen_names(self) -> set[str]:
        """Those that read or change what no guard sees. `self._version` does only in the methods of a tensor."""
        members = (getattr(each, "fget", each) for cls in _TENSOR_CLASSES for each in vars(cls).values())
        theirs = self.codes.keys() & {code_of(each) for each in members if type(each) is types.FunctionType}
        on_tensors = self._spelt("names", theirs) | self._spelt("on_others", self.codes) | self.computed
        clocks = {"now", "today"} if "datetime64" in self.names else set()  # NumPy's
        own = [code for code, (table, _) in self.codes.items() if not is_library(table.get("__name__"))]
        switches = self._spelt("names", own) & {"clear_autocast_cache"}  # which `autocast` itself may call
        return (self.names & (_UNSEEN_NAMES | clocks)) | (on_tensors & OF_TENSORS) | switches

    @functools.cached_property
    def counters(self) -> set[str]:
        """Attributes that are counted up, and that nothing else in the call looks at."""
        own = [code for code, (table, _) in self.codes.items() if table is not _MODULE]
        found = self._spelt("counters", own) - self._spelt("names", self.codes) - self.computed
        return set() if any(code.co_name in found | {"__setattr__"} for code in own) else found

    def has_called(self, names: Iterable[str]) -> bool:
        """Whether one of these was called. Only calls of a few functions, such as `RNNS`, are noted."""
        return any(f"{name}()" in self.names for name in names)

    @property
    def reads_places_on_the_host(self) -> bool:
        """A line that spells `tensor_split` may have had C call it."""
        return self.has_called(HOST_READERS) or "tensor_split" in self.names

    def is_open(self, cls: type) -> bool:
        """The lines of `contextlib` are not followed, so its objects always are."""
        is_always = cls is types.SimpleNamespace or cls.__module__ == "contextlib"
        return self.reads_any_name or is_always or not self.open_classes.isdisjoint(cls.__mro__)

    def is_open_class(self, cls: type) -> bool:
        """Whether any attribute of the class itself may have been read, as through an instance of a subclass."""
        return self.is_open(cls) or any(cls in (*each.__mro__, *type(each).__mro__) for each in self.open_classes)

    def globals(self) -> list[tuple[dict[str, Any], set[str]]]:
        """Namespaces, each with the names by which a function may have read it."""
        found = []
        for code, (table, _) in self.codes.items():
            spelt, package = self._spelt("globals", [code]), table.get("__package__") or ""
            modules: list[Any] = list(map(vars, _modules(table, spelt)))
            modules += [module for name in self._spelt("imports", [code]) for module in _imported(name, package)]
            names = self._spelt("names", [code]) | self._spelt("counters", [code])
            added = {name for name in spelt - table.keys() if not _is_stock(getattr(builtins, name, type))}
            found += [(table, spelt), (vars(builtins), added), *((module, names) for module in modules)]
        return found

    def covers(self, other: Reads) -> bool:
        return (
            all(code in self.codes and lines <= self.codes[code][1] for code, (_, lines) in other.codes.items())
            and other.entered <= self.entered
            and self.reads_any_name >= other.reads_any_name
            and other.computed <= self.computed
            and other.open_classes <= self.open_classes
        )

    def joined(self, other: Reads) -> Reads:
        both = type(self)()
        for part in (self, other):
            for code, (table, lines) in part.codes.items():
                both.codes.setdefault(code, (table, set()))[1].update(lines)
            both.computed |= part.computed
            both.entered |= part.entered
            both.open_classes |= part.open_classes
            both.reads_any_name |= part.reads_any_name
        return both
