"""Profiles the main thread for a moment, to find the functions in which the host spends its time on tensors."""

from __future__ import annotations

import atexit
import ctypes
import gc
import inspect
import math
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from ..torchutil import process_state
from ..torchutil.process_state import State
from ..torchutil.value_kinds import TRAMPOLINES, is_library
from .context import Context

MIN_CALL_S = 80e-6  # while profiled
MAX_EVENTS, MAX_LATER_EVENTS = 200_000, 20_000  # the second once something is replayed
MAX_S = 1.0
MAX_REPLAYS_INSIDE = 4  # a call with more is a loop, and is best left as it is
MIN_ACTIVITY = 200  # tensors made between two polls
FIRST_PAUSE_S, LAST_PAUSE_S = 0.4, 300.0
MAX_RESTARTS = 12
SPARE_FRAMES = 200  # for good, so that gitm's own frames never take a deeply recursive program over its limit
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_OWN_PARTS = ("torch.nn.modules.", "torch.distributions.", "torch.utils._contextlib", "torch.amp.autocast_mode")
_TENSORS = (torch.Tensor, torch.nn.Parameter)


class _Errand:
    """`PyObject_IsTrue` fits where Python wants a function for the main thread, and passes a signal's exception on."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __bool__(self) -> bool:
        self._action()
        return False


def on_main_thread(action: Callable[[], None]) -> Callable[[], object]:
    """Returns a function, for any thread, that has the main thread do this between two of its instructions."""
    errand, api = _Errand(action), ctypes.pythonapi
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", api))(errand)  # a pending call may outlive its sender
    add = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(("Py_AddPendingCall", api))
    return lambda: add(ctypes.cast(api.PyObject_IsTrue, ctypes.c_void_p), errand)


def _may_be_a_region(code: types.CodeType, namespace: dict[str, Any]) -> bool:
    module, name = str(namespace.get("__name__")), code.co_name
    is_special = name.startswith(("<", "__")) and name not in ("<lambda>", "__call__")
    if is_special or code.co_flags & _SUSPENDS or not code.co_flags & inspect.CO_OPTIMIZED or id(code) in TRAMPOLINES:
        return False
    if is_library(module):
        return module.startswith(_OWN_PARTS) and module != "torch.nn.modules.module"
    return not process_state.is_gitm(namespace)


def _function_of(frame: types.FrameType) -> types.FunctionType | None:
    """Of a frame that has finished. Before Python 3.11, a frame does not know it."""
    code = frame.f_code
    candidates = gc.get_referents(frame) if sys.version_info >= (3, 11) else gc.get_referrers(code)  # noqa: UP036
    return next((each for each in candidates if type(each) is types.FunctionType and each.__code__ is code), None)


class Schedule:
    """Surveys come while the program keeps the GPU's allocator busy, and ever more rarely."""

    def __init__(self) -> None:
        self._activity = self._quiet_polls = self._restarts = 0
        self._due_at, self._pause_s = 0.0, FIRST_PAUSE_S

    def hurry(self) -> None:
        if self._restarts < MAX_RESTARTS:
            self._due_at, self._pause_s, self._restarts = 0.0, FIRST_PAUSE_S, self._restarts + 1

    def is_due(self, now: float, activity: int, must_wait: bool) -> bool:
        earlier, self._activity = self._activity, activity
        if activity - earlier < MIN_ACTIVITY:
            self._quiet_polls += 1
            return False
        if self._quiet_polls > 1:  # the program is in a new phase
            self.hurry()
        self._quiet_polls = 0
        if must_wait or now < self._due_at:
            return False
        self._due_at, self._pause_s = now + self._pause_s, min(3 * self._pause_s, LAST_PAUSE_S)
        return True


class Survey:
    def __init__(self, found: Callable[[types.FunctionType], None], context: Context) -> None:
        self._found, self._context = found, context
        self._limit = 0
        self._stack: list[tuple[float, int, int]] = []
        self._finished: types.FrameType | None = None
        self._started, self._events, self._tensor_calls = 0.0, 0, 0

    @property
    def is_running(self) -> bool:
        return bool(sys.getprofile() == self._on_event)

    def start(self) -> None:
        if sys.getprofile() is None and sys.gettrace() is None:
            self._stack, self._started, self._events, self._tensor_calls = [], time.perf_counter(), 0, 0
            if sys.getrecursionlimit() != self._limit:
                sys.setrecursionlimit(limit := sys.getrecursionlimit() + SPARE_FRAMES)
                self._limit = limit
            atexit.register(self.stop)
            sys.setprofile(self._on_event)

    def stop(self) -> None:
        if self.is_running:
            sys.setprofile(None)
        self._finished = None
        atexit.unregister(self.stop)

    def _on_event(self, frame: types.FrameType, event: str, detail: Any) -> None:
        if self._finished is not None:
            self._report()
        self._events += 1
        if event == "call":
            self._stack.append((time.perf_counter(), self._tensor_calls, self._context.replays))
        elif event == "c_call":
            self._tensor_calls += type(detail.__self__) in _TENSORS or str(detail.__module__).startswith("torch")
        elif event == "return":
            now, self._tensor_calls = time.perf_counter(), self._tensor_calls + (type(detail) in _TENSORS)
            started, tensor_calls, replays = self._stack.pop() if self._stack else (math.inf, 0, 0)
            is_worthy = now - started >= MIN_CALL_S and self._context.replays - replays <= MAX_REPLAYS_INSIDE
            if is_worthy and self._tensor_calls > tensor_calls and not State.is_inside:
                is_fit = _may_be_a_region(frame.f_code, frame.f_globals) and torch._C._current_graph_task_id() < 0
                self._finished = frame if is_fit else None
            limit = MAX_LATER_EVENTS if self._context.replays else MAX_EVENTS
            if self._finished is None and (self._events > limit or now - self._started > MAX_S or State.has_left):
                self.stop()

    def _report(self) -> None:
        frame, self._finished = self._finished, None
        try:
            if frame and (function := _function_of(frame)):
                self._found(function)
        except Exception as error:
            if not process_state.is_ours(error):
                raise
