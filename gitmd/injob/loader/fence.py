"""Stops a worker before any line or call that the program's own process has not run and vetted.

From Python 3.12 on, each line and each call of a named function is checked once, and then runs at full speed. Before
that, a trace function sees every one.

The callbacks avoid `id`, `sys._getframe` and `frame.f_code` where they can, since each calls the worker's audit hook.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..purity import call_tracer
from . import fetch_purity, row_tracking
from .fetch_purity import Reads
from .libraries.library import Library
from .single_thread_ops import OneThread

NEW = "keeps running lines that it has not run before"

_monitoring: Any = getattr(sys, "monitoring", None)
_NAMED = types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.MethodDescriptorType, type
_IN_PYTHON, _METHOD = (types.FunctionType, types.MethodType), types.MethodDescriptorType
_LOADS = "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_SUPER_ATTR"
# A call `x.name()` with one of these names is checked every time, since `x` may later be one of these modules.
_OUTSIDE = {*vars(time), *vars(os), *vars(sys)}


@functools.cache
def _spelt_callees(code: types.CodeType) -> dict[int, set[str]]:
    """For each instruction, the names that are loaded by expressions which begin where it does."""
    starts = [(each, (each.positions[0], each.positions[2])) for each in dis.get_instructions(code) if each.positions]
    names: dict[object, set[str]] = {}
    for each, start in starts:
        if each.opname in _LOADS and None not in start:
            names.setdefault(start, set()).add(each.argval)
    return {each.offset: names[start] - _OUTSIDE for each, start in starts if start in names}


class _Entered(NamedTuple):
    """What the first call of some code showed."""

    code: types.CodeType  # kept, so that its address stays its own
    table: dict[str, Any]  # its globals
    tracer: Any
    has_new_lines: bool


class Fence(Reads):
    """It must be made on the thread that fetches."""

    def __init__(self, seen: Reads, give_up: Callable[[str], Any], note_path: Callable[[Any, str], None]) -> None:
        super().__init__()
        self.codes, self._stop, self._note_path = seen.codes, give_up, note_path
        self.libraries = seen.libraries
        self.unchecked: tuple[str, ...] = ()  # prefixes of modules' names
        self.on_entry: Callable[[types.CodeType], None] | None = None
        self._one_thread = OneThread() if torch.get_num_threads() > 1 else None
        self._one_thread_calls: list[Any] = []
        self._skipped: set[int] = set()
        self._entered: dict[int, _Entered] = {}  # by the address of the code, which hashes slowly
        self.pause, self.resume = call_tracer.pauses() if sys.version_info >= (3, 11) else self._switches()
        if _monitoring:
            self.pause()
            self._monitor()

    def _switches(self) -> tuple[Callable[[], object], Callable[[], object]]:
        def switch(trace: Any, profile: Any) -> None:
            sys.setprofile(profile)
            sys.settrace(trace)

        return functools.partial(switch, None, None), functools.partial(switch, self._on_call, self._on_native)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        if _monitoring:  # switching its events off would forget what has been checked
            self.resume()
            try:
                yield
            finally:
                self.pause()
        else:
            with super().following():
                yield

    def skip(self, code: types.CodeType) -> None:
        """Lets this code of gitm's run unchecked, although it has been put into a function of another module."""
        self._skipped.add(id(code))

    def _give_up(self, obstacle: str) -> None:
        self._stop(obstacle)

    def _uses(self, library: Library | None) -> None:
        if library and library not in self.libraries:
            self._stop(NEW)

    def _enter(self, frame: Any) -> bool:
        """Returns whether the frame's lines must be checked."""
        code, table = frame.f_code, frame.f_globals
        if id(code) in self._skipped or str(table.get("__name__")).startswith(self.unchecked):
            return False
        if code not in self.codes:
            return bool(super()._on_call(frame, "call", None) and self._stop(NEW))
        if self.codes[code][0] is not table:
            self._stop(NEW)
        if argument := fetch_purity.path_argument(frame):
            self._note_path(frame.f_locals[argument], "realpath" if code.co_name == "realpath" else "")
        if self.on_entry:
            self.on_entry(code)
        return True

    def _on_error(self, error: BaseException) -> None:
        if "Watched" in str(error.args):
            self._stop(row_tracking.MISUSE)

    def _is_known(self, function: Any) -> bool:
        """Of a function written in C: whether it has passed before, and needs nothing done around its call."""
        return (type(function.__self__), function.__module__, function.__qualname__) in self._allowed and not (
            self._one_thread and self._one_thread.wants(function)
        )

    def _on_native(self, frame: Any, event: str, function: Any) -> None:
        if event == "call" or event == "return" or self._is_known(function):
            return
        super()._on_native(frame, event, function)
        if self._one_thread and self._one_thread.wants(function) and frame.f_code in self.codes:
            self._one_thread.__enter__() if event == "c_call" else self._one_thread.__exit__(None, None, None)

    def _on_call(self, frame: Any, event: str, _: object) -> Any:
        entered = self._entered.get(id(code := frame.f_code))
        if not entered or entered.table is not frame.f_globals or self.on_entry:
            tracer, has_new_lines = self._tracer(code) if self._enter(frame) else (None, False)
            entered = _Entered(code, frame.f_globals, tracer, has_new_lines)
            if not fetch_purity.path_argument(frame):
                self._entered[id(code)] = entered
        frame.f_trace_lines = entered.has_new_lines
        return entered.tracer

    def _tracer(self, code: types.CodeType) -> tuple[Any, bool]:
        """With whether the code has any line that was not learnt."""

        def on_line(frame: Any, event: str, detail: Any) -> Any:
            if frame.f_lineno not in lines:
                self._stop(NEW)
            if event == "exception":
                self._on_error(detail[1] if isinstance(detail[1], BaseException) else Exception(detail[1]))
            return on_line

        lines = self.codes[code][1]
        return on_line, any(line not in lines for _, line in dis.findlinestarts(code))

    def _monitor(self) -> None:
        tool = next(number for number in range(5, -1, -1) if not _monitoring.get_tool(number))
        events, skipped, done = _monitoring.events, set[int](), _monitoring.DISABLE

        def on_start(code: types.CodeType, _: int) -> Any:
            if not self._enter(frame := sys._getframe(1)):
                skipped.add(id(code))
            return None if fetch_purity.path_argument(frame) or (self.on_entry and id(code) not in skipped) else done

        def on_line(code: types.CodeType, line: int) -> Any:
            if id(code) not in skipped and code in self.codes and line not in self.codes[code][1]:
                self._stop(NEW)
            return done

        def on_call(code: types.CodeType, offset: int, callee: Any, first: Any) -> Any:
            kind, is_varying = type(callee), code in varying.get(offset, ())
            if is_varying and (kind in _IN_PYTHON or (kind is _METHOD and (callee, type(first)) in known_methods)):
                return None
            if kind is _METHOD and issubclass(type(first), callee.__objclass__):
                method, callee = callee, callee.__get__(first, type(first))  # without the class, some crash Python
                if self._is_known(callee):
                    known_methods.add((method, type(first)))
            if issubclass(type(callee), types.BuiltinFunctionType) and not self._is_known(callee):
                Reads._on_native(self, sys._getframe(1), "c_call", callee)
                one_thread = self._one_thread
                if one_thread and one_thread.wants(callee) and not one_thread.is_small(first) and code in self.codes:
                    self._one_thread_calls.append((id(code), offset))
                    one_thread.__enter__()
                    return None
            if is_varying:
                return None
            if id(code) in skipped or code not in self.codes:
                return done
            is_named = issubclass(type(callee), _NAMED)
            if is_named and getattr(callee, "__name__", "") in _spelt_callees(code).get(offset, ()):
                return done
            return varying.setdefault(offset, []).append(code)

        def on_return(code: types.CodeType, offset: int, *_: object) -> None:
            if self._one_thread and self._one_thread_calls and self._one_thread_calls[-1] == (id(code), offset):
                self._one_thread_calls.pop()
                self._one_thread.__exit__(None, None, None)

        varying: dict[int, list[types.CodeType]] = {}  # by offset: calls whose callee may be another next time
        known_methods: set[tuple[Any, type]] = set()  # written in C, each with the class of its object
        callbacks: dict[int, Any] = {
            **dict.fromkeys((events.PY_START, events.PY_RESUME), on_start),
            **dict.fromkeys((events.C_RETURN, events.C_RAISE), on_return if self._one_thread else None),
            events.LINE: on_line,
            events.CALL: on_call,
            events.RAISE: lambda code, offset, error: self._on_error(error),
        }
        _monitoring.use_tool_id(tool, "gitm")
        for pair in callbacks.items():
            _monitoring.register_callback(tool, *pair)
        _monitoring.set_events(tool, sum(callbacks))
