"""What a fetch may call and hold: what a forward pass may, and also NumPy, Pillow and files that it opens to read."""

from __future__ import annotations

import contextlib
import gc
import io
import locale
import logging
import pathlib
import random
import struct
import sys
import threading
import types
import typing
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ..purity import call_tracer, program_lines, snapshot
from ..purity.watched import Table
from ..torchutil import process_state, releases, value_kinds
from ..torchutil.process_state import Unfit
from . import fetch_warnings, libraries, openmp, random_streams, row_tracking
from .batch_codec import Packed
from .held_state import Held
from .libraries import pytorch, tables
from .libraries.library import Library
from .snapshot_summary import Summary

MIN_ROWS = 256
MIN_ARRAY_BYTES = 1 << 16
MAX_WHOLE_BYTES = 4 << 20
WHOLE_FACTOR = 16  # by which the first two grow for a fetch that uses a container as a whole

_MODULES = {"numpy", "PIL", "_struct", "zlib", "binascii", "_json", "_codecs", "unicodedata", "itertools", "_heapq"}
_MODULES |= {"_stat"}
_CLASSES = {*_MODULES, "builtins", "collections", "_collections", "functools", "operator", "re", "_random", "types"}
_CLASSES |= {"array", "typing", "weakref", "_ast", "ast", "_abc"}
_OTHER_CLASSES = {torch._C.TensorBase, torch.Generator, torch._C.DisableTorchFunctionSubclass, io.IOBase.__base__}
_OTHER_CLASSES |= {io.BufferedIOBase.__mro__[1], *torch._C.PyTorchFileReader.__mro__, torch._C.StorageBase}
_OTHER_CLASSES |= {*io.RawIOBase.__mro__, *torch.TensorType.__mro__, *io.TextIOBase.__mro__}
_FUNCTIONS = {"io.open", "_io.open", "_io.text_encoding", "io.text_encoding", "posix.fspath", "posix._path_normpath"}
_FUNCTIONS |= {"posix._path_splitroot_ex", "sys.getfilesystemencoding", "torch._C._get_tracing_state"}
_FUNCTIONS |= {f"torch._C._dynamo.eval_frame.{name}" for name in ("set_eval_frame", "set_skip_guard_eval_unsafe")}
_FUNCTIONS |= {"torch._C._check_sparse_tensor_invariants", "sys.getdefaultencoding", "sys.audit"}
_FUNCTIONS |= {f"_warnings.{name}" for name in ("warn", *fetch_warnings.RESETS)}
_CONVERSIONS = {"item", "tolist", "numpy", "from_numpy", "frombuffer", "requires_grad_"}
# A line such as `file.read()` seems to name `os.read` too, if it also uses `os`. A real call is still refused.
_SAME_NAMED = {f"posix.{name}" for name in ("open", "read", "readinto", "close", "stat", "fstat", "replace")}
_SAME_NAMED |= {"posix.lstat", "posix.readlink", "randn"}
_FORBIDDEN = {"from_file", "tofile", "dump", "pin_memory", "cuda", "set_printoptions", "__import__"}
# The tracer does not see a call that code in C makes, as in `map(print, items)`. An audit hook sees `open`.
_CALLED_UNSEEN = {f"{name} as a value" for name in ("print", "exec", "eval", "id", "hash")}
_READ_TIMES = {"st_atime", "st_atime_ns"}  # which a worker's own reading moves
_BEYOND_THE_STATE = {"spawn", "seed_seq", "_seed_seq"}  # these use a count that a NumPy generator's state leaves out
_READING = {"read", "read1", "readinto", "readline", "readlines", "peek", "seek", "tell", "close", "fileno", "seekable"}
_QUIET = {"debug", "info", "isEnabledFor", "getEffectiveLevel", "disable", "_acquireLock", "_releaseLock"}
_PATH_READERS = {("genericpath", name): "path" for name in ("exists", "isfile", "isdir")}
_PATH_READERS |= {("pathlib", "stat"): "self", ("torchvision.io.image", "read_file"): "path"}
_PATH_READERS |= {("posixpath", "realpath"): "filename"}


def path_argument(frame: Any) -> str | None:
    """For a function that reaches a file without Python's `open`, the argument that names it."""
    return _PATH_READERS.get((frame.f_globals.get("__name__"), frame.f_code.co_name))


def _package(thing: Any) -> str:
    return str(thing.__module__).partition(".")[0]


def is_allowed(function: Any) -> bool:
    """Whether a fetch may call this function in C. A method's object is checked apart, by the snapshot."""
    owner, name = function.__self__, function.__name__
    if name in _FORBIDDEN:
        return False
    if call_tracer.is_pure(function) or name in _CONVERSIONS or call_tracer.title(function) in _FUNCTIONS:
        return True
    if libraries.is_harmless(function):
        return True
    if isinstance(owner, io.IOBase):
        return name in _READING or name in ("__enter__", "__exit__") or type(owner) in (io.BytesIO, io.StringIO)
    if isinstance(owner, torch.Generator):
        return bool(name == "manual_seed")
    if function.__module__ == "torch._ops.image":
        return bool(name.startswith("decode_"))
    cls = owner if isinstance(owner, type) else type(owner)
    return (
        _package(function) in _MODULES
        or any(_package(base) in _MODULES for base in cls.__mro__)
        or cls in (bytearray, memoryview, random.Random, torch._C.DisableTorchFunctionSubclass)
        or (cls.__module__ == "builtins" and cls.__name__.startswith(("Imaging", "PixelAccess", "WebP")))
    )


class Reads(call_tracer.Reads):
    may_draw = True  # the lever and its workers compare the generators' states

    def __init__(self, earlier: Reads | None = None) -> None:
        super().__init__()
        self._allowed: set[object] = set()
        self.libraries: set[Library] = set(earlier.libraries if earlier else ())  # whose code has run
        self.uses_whole: bool = bool(earlier and earlier.uses_whole)  # a container, and not only its rows
        self.reads_any_name = True  # libraries written in C read attributes too
        self.codes = {code: (table, set(lines)) for code, (table, lines) in (earlier.codes if earlier else {}).items()}

    def _on_native(self, frame: Any, event: str, function: Any) -> None:
        if (
            event != "c_call"
            or (key := (type(function.__self__), function.__module__, function.__qualname__)) in self._allowed
        ):
            return
        if is_allowed(function):
            self._allowed.add(key)
            self._uses(libraries.owning(function))
        elif self._is_vetted(frame) and not libraries.is_own_call(frame, function):
            caller = frame.f_back if frame.f_globals is vars(torch._ops) else frame
            if not (path_argument(caller) or caller.f_code.co_name == "_joinrealpath"):
                self._give_up(f"calls {call_tracer.title(function)}")

    def _is_vetted(self, frame: Any) -> bool:
        return frame.f_code in self.codes or libraries.trusting(frame.f_globals.get("__name__")) is not None

    def _uses(self, library: Library | None) -> None:
        if library:
            self.libraries.add(library)

    def _on_call(self, frame: Any, event: str, _: object) -> Any:
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == "logging" and name in _QUIET:
            return None
        if library := libraries.trusting(module):
            self._uses(library)
            return (
                self._give_up(f"calls {module}.{name}")
                if module in library.refused or name in library.refused
                else None
            )
        return self._give_up("warns") if name == "_showwarnmsg" else super()._on_call(frame, event, _)

    def _give_up(self, obstacle: str) -> None:
        super()._give_up(obstacle + program_lines.running())

    def covers(self, other: Any) -> bool:
        return super().covers(other) and other.libraries <= self.libraries

    def globals(self) -> list[tuple[dict[str, Any], set[str]]]:
        return [(vars(warnings), {"filters"}), *super().globals()]


def settings() -> tuple[Any, ...]:
    """What changes a fetch's results from outside Python's objects. A worker copies the first three to its thread."""
    numpy, scipys = sys.modules.get("numpy"), getattr(sys.modules.get("scipy.special"), "geterr", dict)
    return (
        *(torch.get_num_threads(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        *(torch.get_default_dtype(), torch._C._get_deterministic_algorithms(), torch._C._get_mkldnn_enabled()),
        *(read() for read in releases.HOST_PRECISIONS),
        *(openmp.flushes_denormals(), locale.setlocale(locale.LC_ALL)),
        *(numpy and numpy.geterr(), scipys()),
    )


def _is_global_draw(value: Any) -> bool:
    """Whether it is a function such as `np.random.normal`. A line may spell the name without calling it, as in
    `np.random.default_rng(n).normal()`, and a real call shows in the global generator's state."""
    stream = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    return type(value) is types.MethodType and value.__self__ is stream and value.__name__ != "get_state"


def _first_row(value: Any, min_rows: int) -> Packed | None:
    """None unless the value is a large container whose rows can be compared."""
    if type(value) in (list, tuple, dict) and len(value) >= min_rows and value is not sys.modules:
        with contextlib.suppress(Unfit):
            return Packed(next(iter(value.values() if type(value) is dict else value)), is_row=True)
    return None


class Snapshot(snapshot.Snapshot):
    """Leaves `large` containers to be compared by rows, and `generators` by their states."""

    unseen_methods = snapshot.Snapshot.unseen_methods - _CONVERSIONS - {"pin_memory"}  # torchvision lists that one

    def __init__(self, root: Any, seen: Reads) -> None:
        self.held = Held(libraries.watch)
        self.reads, self._libraries = seen, sorted(seen.libraries, key=lambda each: each.package)
        self._factor = WHOLE_FACTOR if seen.uses_whole else 1
        self._named: dict[int, str] = {}  # by address, the name under which a line may have reached a value
        self._holder: dict[int, int] = {}  # by address, that of the value through which it was found
        self.large: dict[int, Any] = {}
        self.generators: list[Any] = []
        self._locals: list[Any] = []
        self._library_objects: list[Any] = []
        self.loggers: list[logging.Logger] = [logging.root]
        if unseen := (_CALLED_UNSEEN | _READ_TIMES) & seen.names:
            raise Unfit(f"uses {min(unseen)}{program_lines.naming(seen, min(unseen).split()[:1])}")
        super().__init__(root, seen)
        if sum(each.nbytes for each in self._arrays) > MAX_WHOLE_BYTES:
            raise Unfit("holds too many small arrays to watch")
        if place := program_lines.taking_the_type(seen, {self._named.get(each) for each in self.large}):
            raise Unfit(f"tests the type of a large container{place}")
        self._before = self._outside()

    @property
    def functions(self) -> Iterator[Any]:
        """The functions that a lesson has run."""
        return iter(self._functions)

    def _outside(self) -> object:
        levels = [each.isEnabledFor(level) for each in self.loggers for level in (logging.DEBUG, logging.INFO)]
        theirs = [each.settings() for each in self._libraries]
        return settings(), theirs, levels, list(map(row_tracking.header, (*self.large.values(), *self._arrays)))

    def holds(self) -> bool:
        are_at_rest = all(map(pytorch.is_at_rest, self._locals))
        return are_at_rest and self._outside() == self._before and super().holds() and self.held.holds()

    def summary(self) -> Summary:
        things = [*self._kept, *self._values, *self._codes]
        things += [part for each in self._kept if type(each) is tuple and id(each) not in self.large for part in each]
        things += [part for each in self._tables for pair in each.entries.items() for part in pair]
        lengths = self._sizes, [len(each.entries) for each in self._tables]
        return Summary([*things, *map(type, things)], (lengths, self._bytes, self._before), self.held)

    def compared(self) -> tuple[list[list[Any]], list[Table], list[Any], object]:
        """All that `holds` compares: lists of objects, dictionaries with their watched entries, empty containers and
        plain values. Raises Unfit if it holds a library's object, whose state is in none of these."""
        if self._library_objects:
            raise Unfit("holds a library's object")
        objects = [self._kept, self._values, self._holders, self._functions, self._arrays, self.generators]
        sizes = self._sizes, [len(gc.get_referents(each)) for each in self._holders]
        return objects, list(self._tables), self._empty, (sizes, self._bytes, self._before)

    def changed_at(self) -> str:
        changes = self.changes()
        changed = [each.container for each in changes] + self._library_objects * (not self.held.holds())
        changed += [each for each, before in zip(self._arrays, self._bytes) if snapshot.contents(each) != before]
        keys = [each.key for each in changes if isinstance(each.key, str)]
        return program_lines.naming(self.reads, [*keys, *(name for each in changed for name in self._path(each))])

    def _path(self, value: Any) -> list[str]:
        """The names through which a fetch reaches the value, the nearest first."""
        addresses = [id(value)]
        while (holder := self._holder.get(addresses[-1])) and holder not in addresses:
            addresses.append(holder)
        return [self._named[each] for each in addresses if each in self._named]

    def _is_library_object(self, value: Any) -> bool:
        if is_watched := libraries.watch(value, self.held):
            self._note_library_object(value)
        return is_watched

    def _note_library_object(self, value: Any) -> None:
        self._library_objects.append(value)
        self._pending += self.held.ordinary
        self.held.ordinary.clear()

    def _watch(self, table: dict[Any, Any], names: set[str] | None) -> list[Any]:
        self._named.update((id(dict.__getitem__(table, name)), name) for name in dict.keys(table) & self._names)
        return super()._watch(table, names)

    def _visit(self, kind: str, value: Any) -> None:
        known = len(self._pending)
        try:
            super()._visit(kind, value)
        except Unfit as reason:
            raise Unfit(f"{reason}{program_lines.naming(self.reads, self._path(value))}") from None
        for each in self._pending[known:]:
            self._holder.setdefault(id(each), id(value))

    def _module(self, module: Any) -> None:
        if libraries.trusting(module.__name__):
            self._pending += self._watch(vars(module), self._names)
        else:
            super()._module(module)

    def _function(self, function: Any) -> None:
        if not libraries.trusting(function.__globals__.get("__name__")):
            for cell, name in zip(function.__closure__ or (), function.__code__.co_freevars):
                self._named.update((id(each), name) for each in (cell, *gc.get_referents(cell)))
            super()._function(function)

    def _logger(self, logger: Any) -> None:
        self.loggers.append(logger)
        super()._logger(logger)

    def _cache(self, cached: Any) -> None:
        if any(cached is each for each in getattr(typing, "_caches", {}).values()):
            return  # From Python 3.12 on, `IO[bytes]` reaches every package's cache of subscripted types.
        library = libraries.of(cached.__module__)
        if not (value_kinds.is_library(cached.__module__) or (library and library.has_fixed_caches)):
            raise Unfit(f"keeps a cache in {call_tracer.title(cached)}")

    def _array(self, array: Any) -> None:
        if type(array).__module__ == "numpy" and type(array).__name__ == "ndarray" and array.dtype == object:
            tables.watch_cells(array, self.held)
            return self._note_library_object(array)
        if not isinstance(array, torch.Tensor) and not value_kinds.is_only_bytes(array):
            raise Unfit(f"holds a NumPy array that is not plain, such as a masked one ({type(array).__name__})")
        if array.nbytes > self._factor * MIN_ARRAY_BYTES and len(array) > 4:
            self.large[id(array)] = array
        else:
            self._arrays.append(array)

    def _tensor(self, tensor: Any) -> None:
        if not process_state.is_ordinary(tensor) or not tensor.is_cpu or tensor.requires_grad:
            raise Unfit("holds a tensor that is on the GPU, has gradients or is not plain")
        self._array(tensor)
        self._contents(tensor.__dict__)

    def _object(self, value: Any) -> None:
        if self._is_library_object(value):
            return
        if row_tracking.is_sparse(value) and value.data.nbytes > MIN_ARRAY_BYTES:
            self.large[id(value)] = value
            self._pending.append(type(value))
        elif issubclass(type(value), threading.local):
            if not pytorch.is_at_rest(value):
                raise Unfit("holds thread-local state")
            self._locals.append(value)
        elif (row := _first_row(value, self._factor * MIN_ROWS)) is not None:
            self.large[id(value)] = value
            self._pending += row.classes
        elif issubclass(type(value), pathlib.PurePath):  # immutable, but for its caches
            self._pending.append(type(value))
        elif not _is_global_draw(value):
            super()._object(value)

    def _builtin(self, function: Any) -> None:
        owner = function.__self__
        if not is_allowed(function) and call_tracer.title(function) not in _SAME_NAMED:
            raise Unfit(f"uses {call_tracer.title(function)}")
        if type(owner) in (list, tuple, dict) and len(owner) >= self._factor * MIN_ROWS:
            raise Unfit("holds a method of a large container")
        is_unbound = isinstance(owner, types.ModuleType) or type(owner).__name__.startswith("pybind11_")
        if not is_unbound and not str(function.__module__).startswith("torch"):
            self._pending.append(owner)

    def _class(self, cls: type) -> None:
        is_theirs = libraries.is_harmless(cls)
        if libraries.trusting(cls.__module__):
            if not is_theirs and (value_kinds.kind_of(cls) == "opaque" or _package(cls) == "pandas"):
                raise Unfit(f"uses {call_tracer.title(cls)}")
            return
        is_known = is_theirs or _package(cls) in _CLASSES or cls in _OTHER_CLASSES
        is_known = is_known or issubclass(cls, (io.IOBase, BaseException, tuple))
        if (
            value_kinds.is_native(cls)
            and not is_known
            and value_kinds.kind_of(cls) == "opaque"
            and type(cls) is not type(torch.ByteTensor)
        ):
            raise Unfit(f"uses {call_tracer.title(cls)}")
        super()._class(cls)

    def _opaque(self, value: Any) -> None:
        cls = type(value)
        if random_streams.is_generator(value) and self._names.isdisjoint(_BEYOND_THE_STATE):
            self.generators.append(value)
            return self._pending.extend([cls] * (cls is random.Random))
        if cls.__module__ == "_json":  # a scanner, whose settings and hooks are fixed
            return self._pending.extend(gc.get_referents(value))
        if cls.__name__ not in ("cython_function_or_method", "fused_cython_function"):
            if cls is not struct.Struct and not self._is_library_object(value):
                super()._opaque(value)
        elif not (libraries.is_harmless(value) or _package(value) == "numpy") or value.__name__ == "get_bit_generator":
            raise Unfit(f"uses {call_tracer.title(value)}")
