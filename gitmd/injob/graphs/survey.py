"""Profiles one thread for a moment, to find the functions in which the host spends its time on tensors."""

from __future__ import annotations

import _thread
import atexit
import collections
import gc
import inspect
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from ..torchutil import process_state, releases
from ..torchutil.process_state import State
from ..torchutil.value_kinds import TRAMPOLINES, is_library
from ..torchutil.weak_set import WeakSet
from .context import Context
from .recording import Reads

MIN_CALL_S = 80e-6  # while profiled
MIN_EVENTS, MAX_EVENTS = 40_000, 250_000
MAX_S = 8.0
EVENT_LIMIT = 800_000  # about a second's cost. Unlike a time, it reaches as far on a slow host as on a fast one.
MAX_CALLS = 2 * Reads.max_calls  # in one call; following does not count them all
MAX_REPEATS, LONG_CALL_S = 8, 1e-3
MIN_ACTIVITY = 200  # tensors made between two polls
NEW_PACE = 3  # times as many as before a survey
FIRST_PAUSE_S, RELAXED_PAUSE_S, LAST_PAUSE_S = 1.0, 10.0, 300.0
STEADY_PAUSE_S = 60.0
MAX_RESTARTS = 24
SPARE_FRAMES = 200  # for good, so that gitm's own frames never take a deeply recursive program over its limit
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_OWN_PARTS = ("torch.nn.modules.", "torch.distributions.", "torch.utils._contextlib", "torch.amp.autocast_mode")
_CALLERS = ("_enter", "_overlap", "__call__")  # which run a copy of a function that has a trampoline
_BACKWARD = "_engine_run_backward"
_TENSORS = (torch.Tensor, torch.nn.Parameter)


def _may_be_a_region(code: types.CodeType, namespace: dict[str, Any]) -> bool:
    module, name = str(namespace.get("__name__")), code.co_name
    is_special = name.startswith(("<", "__")) and name not in ("<lambda>", "__call__")
    if is_special or code.co_flags & _SUSPENDS or not code.co_flags & inspect.CO_OPTIMIZED or id(code) in TRAMPOLINES:
        return False
    if is_library(module):
        return module.startswith(_OWN_PARTS) and module != "torch.nn.modules.module"
    return not process_state.is_gitm(namespace)


def _function_of(frame: types.FrameType) -> types.FunctionType | None:
    """The function that a finished frame ran. Before Python 3.11, a frame does not refer to it."""
    code = frame.f_code
    candidates = gc.get_referents(frame) if sys.version_info >= (3, 11) else gc.get_referrers(code)
    return next((each for each in candidates if type(each) is types.FunctionType and each.__code__ is code), None)


def _models(frame: types.FrameType) -> tuple[int, ...]:
    """The addresses of the modules among a call's variables, which tell one layer's call from the next one's."""
    values = [part for each in frame.f_locals.values() for part in (each if type(each) is tuple else (each,))]
    owners = (each.__self__ if type(each) is types.MethodType else each for each in values)
    return tuple(id(each) for each in owners if issubclass(type(each), torch.nn.Module))


class Schedule:
    """Surveys come while the program keeps the GPU's allocator busy, and ever more rarely."""

    def __init__(self) -> None:
        self._activity = self._quiet_polls = self._restarts = 0
        self._pace = 0  # of the activity before the last survey, for as long as nothing is replayed
        self._due_at, self._pause_s = 0.0, FIRST_PAUSE_S
        self.not_before = 0.0

    def hurry(self) -> None:
        if self._restarts < MAX_RESTARTS:
            self._due_at, self._pause_s, self._restarts = 0.0, FIRST_PAUSE_S, self._restarts + 1

    @property
    def is_steady(self) -> bool:
        """The program has been busy without a pause since several surveys ago, and so is past its start-up."""
        return self._pause_s >= STEADY_PAUSE_S

    def relax(self, now: float) -> None:
        """Makes surveys rarer, now that something is being replayed."""
        self._pause_s = max(self._pause_s, RELAXED_PAUSE_S)
        self._due_at, self._pace = now + self._pause_s, 0

    def is_due(self, now: float, activity: int, must_wait: bool) -> bool:
        earlier, self._activity = self._activity, activity
        if activity - earlier < MIN_ACTIVITY:
            self._quiet_polls += 1
            return False
        if self._quiet_polls > 1 or activity - earlier > NEW_PACE * self._pace > 0:  # the program is in a new phase
            self._pace = 0
            self.hurry()
        self._quiet_polls = 0
        if must_wait or now < max(self._due_at, self.not_before):
            return False
        self._due_at, self._pause_s = now + self._pause_s, min(3 * self._pause_s, LAST_PAUSE_S)
        self._pace = activity - earlier
        return True


class Survey:
    """Lasts for a whole round of the program's loop, wherever in it it begins. It reports its functions when it ends,
    so that an outer one is tried before those that it calls."""

    def __init__(self, found: Callable[[list[types.FunctionType]], None], context: Context) -> None:
        self._found, self._context, self._limit = found, context, 0
        self._thread: int | None = None  # which is being profiled
        self._stack: list[tuple[float, int, int, int]] = []  # for each call: its start, and the counts until then
        self._finished: types.FrameType | None = None
        self._functions: WeakSet[types.FunctionType] = WeakSet()
        self._codes: set[int] = set()
        self._calls = 0  # of Python functions. A backward pass counts as more than a region may make.
        self._outermost: set[object] | None = set()  # the calls from the oldest frame met, until one has come again
        self._started, self._events, self._enough, self._tensor_calls = 0.0, 0, 0.0, 0

    def reserve_frames(self) -> None:
        if sys.getrecursionlimit() != self._limit:
            self._limit = sys.getrecursionlimit() + SPARE_FRAMES
            sys.setrecursionlimit(self._limit)

    def start(self) -> None:
        """On this thread. It ends one that is under way on another, which may have gone to sleep for good."""
        if self._thread not in (None, _thread.get_ident()):
            self.stop()
        if sys.getprofile() is None and sys.gettrace() is None:
            self._thread = _thread.get_ident()
            self._stack, self._started, self._events, self._tensor_calls = [], time.perf_counter(), 0, 0
            self._enough, self._context.calls, self._outermost = MIN_EVENTS, [], set()
            self.reserve_frames()
            atexit.register(self.stop)
            sys.setprofile(self._on_event)

    def stop(self) -> None:
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        if self._context.calls is not None:
            self._context.gate.unsettled(time.perf_counter() - self._started)
        self._finished = self._context.calls = self._thread = None
        atexit.unregister(self.stop)
        self.report()

    def abandon(self) -> None:
        self._functions.clear()
        self.stop()

    def report(self) -> None:
        functions, self._functions = list(self._functions), WeakSet()
        if functions and not State.has_left:
            self._found(functions)

    def _is_a_loop(self, first: int) -> bool:
        """A call in which the same long call, or the same replay, comes again and again is best left as it is."""
        inside = (self._context.calls or [])[first:]
        return len(inside) > MAX_REPEATS and max(collections.Counter(inside).values()) > MAX_REPEATS

    def _on_event(self, frame: types.FrameType, event: str, detail: Any) -> None:
        if _thread.get_ident() != self._thread:
            sys.setprofile(None)
            return
        self._events += 1
        if self._finished is not None:
            self._guarded(self._note)
        if event == "call" and releases.runs_compiled(frame):  # `torch.compile` would trace the survey
            self._guarded(self.abandon)
        elif event == "call":
            self._calls += MAX_CALLS if frame.f_code.co_name == _BACKWARD else 1
            self._stack.append((time.perf_counter(), self._tensor_calls, len(self._context.calls or ()), self._calls))
        elif event == "c_call":
            self._tensor_calls += type(detail.__self__) in _TENSORS or str(detail.__module__).startswith("torch")
        elif event == "return":
            try:
                self._on_return(frame, detail)
            except Exception as error:  # another thread may have ended the survey meanwhile
                if not process_state.is_ours(error):
                    raise

    def _on_return(self, frame: types.FrameType, result: Any) -> None:
        now, self._tensor_calls = time.perf_counter(), self._tensor_calls + (type(result) in _TENSORS)
        if is_older := not self._stack:  # than the survey, which then waits to see such a call whole
            self._outermost = set()
        started, tensor_calls, replays, calls = self._stack.pop() if self._stack else (self._started, 0, 0, 0)
        if now - started >= MIN_CALL_S and self._tensor_calls > tensor_calls and not State.is_inside:
            is_fit = _may_be_a_region(frame.f_code, frame.f_globals) and torch._C._current_graph_task_id() < 0
            is_too_much = is_older or self._calls - calls >= MAX_CALLS or self._is_a_loop(replays)
            self._finished = frame if is_fit and not is_too_much else None
            is_long_method = now - started >= LONG_CALL_S and frame.f_code.co_varnames[:1] == ("self",)
            if is_fit and is_long_method and self._context.calls is not None:
                self._context.calls.append(hash((id(frame.f_code), id(frame.f_locals.get("self")))))
            if not self._stack and self._outermost is not None:
                call = id(frame.f_code), frame.f_back and frame.f_back.f_lasti, _models(frame)
                self._outermost = None if call in self._outermost else {*self._outermost, call}
        has_seen_all = self._events > self._enough and self._outermost is None and not self._stack
        is_over = has_seen_all or self._events > EVENT_LIMIT or now - self._started > MAX_S or State.has_left
        is_threads_end = is_older and frame.f_back is None and self._thread != process_state.MAIN
        if (is_over and self._finished is None) or is_threads_end:
            self.stop()

    def _note(self) -> None:
        frame, self._finished = self._finished, None
        caller = frame and frame.f_back
        is_copy = caller is not None and process_state.is_gitm(caller.f_globals) and caller.f_code.co_name in _CALLERS
        if frame and not is_copy and (function := _function_of(frame)):
            self._functions.add(function)
            if id(frame.f_code) not in self._codes:  # it goes on for as long as it meets new ones
                self._codes.add(id(frame.f_code))
                self._enough = max(self._enough, min(self._events + MIN_EVENTS, MAX_EVENTS))

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            if not process_state.is_ours(error):
                raise
