"""What a lever must know of the process that it acts in, and how it works there without the program noticing."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import ctypes
import gc
import itertools
import operator
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Container, Iterator
from types import FrameType
from typing import Any

import torch

_C = torch._C
_SIGNALS = [int(number) for number in _signal.valid_signals()]
MAIN = threading.main_thread().ident
_PR_GET_CHILD_SUBREAPER = 37
_PREFIX = __name__.rpartition("torchutil.")[0]
_libc = ctypes.CDLL(None)
_CARRIERS = "torch.utils.data._utils.pin_memory", "torch.multiprocessing.reductions"  # their threads only move batches
_own = threading.local()

DEVICE = "cuda" if torch.backends.cuda.is_built() else "cpu"
MANY_OBJECTS = 500_000
PASS = object()
"""A lever's answer when PyTorch's own code should run."""


class Unfit(Exception):
    """A lever does not apply here. The text names only code, and may go to the ledger."""


class State:
    has_left = False  # all levers stand back for good: in a forked child, or after an error of the manager's
    is_inside = False  # a lever is running the program's code, and the others stand back
    is_rewriting = False  # a lever's own function mode is at work
    is_threaded = False  # graphs are replayed on whichever thread calls, while the others go on
    shares_torch = False  # another thread than the main one may be using PyTorch
    has_others = False  # the program has another thread than the main one, whatever that does
    threads = 0  # how many there were at the last `look_around`

    @classmethod
    def leave(cls) -> None:
        cls.has_left = True

    @classmethod
    def look_around(cls) -> None:
        threads = _thread._count()
        others = {each.ident for each in threading.enumerate() if type(each) is not threading._DummyThread} - {MAIN}
        cls.has_others = cls.is_threaded or bool(others)
        cls.shares_torch = cls.is_threaded or others_use_torch(others)
        cls.threads = threads  # last, so that a look that overwrites a newer one is repeated

    @classmethod
    def is_alone(cls) -> bool:
        if cls.threads != _thread._count():
            cls.look_around()
        return not cls.shares_torch


def others_use_torch(threads: Container[int | None]) -> bool:
    return any(_uses_torch(frame) for ident, frame in innermost_frames().items() if ident in threads)


def uninterrupted(function: Callable[[], Any]) -> Any:
    """Calls a function that is written in C and keeps the interpreter's lock. No finalizer runs meanwhile, which could
    let another thread in. All steps are taken in one pass in C, so no thread sees the garbage collector off."""
    call = operator.methodcaller("__call__")
    before, after = itertools.tee(map(call, [gc.isenabled]))
    steps = itertools.compress((gc.disable, function, gc.enable), itertools.chain(before, [True], after))
    results = list(map(call, steps))
    return results[len(results) // 2]


def innermost_frames() -> dict[int, FrameType]:
    """Of the other threads. Some Pythons deadlock if they collect garbage while they gather these. This thread's own
    would make a cycle, and so keep the others' variables alive."""
    found: dict[int, FrameType] = uninterrupted(sys._current_frames)
    del found[_thread.get_ident()]
    return found


def thread_token() -> object:
    """The same object for as long as this thread lives. Unlike a thread's number, it is not used again."""
    return _own.__dict__


def is_gitm(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of one of gitm's own modules."""
    return str(namespace.get("__name__")).startswith(_PREFIX)


def is_installed(file: str) -> bool:
    """Whether it belongs to a package, and not to the program."""
    return "/site-packages/" in file or "/dist-packages/" in file


def watches_for_children() -> bool:
    """Whether the program handles SIGCHLD, or adopts orphans, so that its `wait` could return a process of gitm's."""
    _libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(adopts := ctypes.c_int()), 0, 0, 0)
    handler = _signal.getsignal(_signal.SIGCHLD)
    is_torchs = getattr(handler, "__module__", "") == "torch.utils.data._utils.signal_handling" and not any(
        callable(cell.cell_contents) for cell in handler.__closure__ or ()
    )
    return bool(adopts.value) or os.getpid() == 1 or not (is_torchs or handler in (_signal.SIG_DFL, _signal.SIG_IGN))


def is_own_profiler(profiler: Any) -> bool:
    """Whether this profile function is gitm's, or there is none."""
    return profiler is None or is_gitm(getattr(profiler, "__globals__", {}))


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Pauses gitm's own profiler, which would make a lever's work several times slower."""
    if (profiler := sys.getprofile()) is None or not is_own_profiler(profiler):
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        if sys.getprofile() is None:
            sys.setprofile(profiler)


@contextlib.contextmanager
def spare_frames(count: int) -> Iterator[None]:
    """gitm's own frames must not take a deeply recursive program over its limit."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + count)
    try:
        yield
    finally:
        if sys.getrecursionlimit() == limit + count:
            with contextlib.suppress(RecursionError):
                sys.setrecursionlimit(limit)


def _uses_torch(frame: Any) -> bool:
    while frame:
        names = frame.f_globals
        if is_gitm(names) or names.get("__name__") in _CARRIERS:
            return False
        if "torch" in names:
            return True
        frame = frame.f_back
    return False


def wait() -> None:
    """Waits for the current streams, but not on a device that the job has not used: that would make a context."""
    for index in range(torch.cuda.device_count()):
        if _C._cuda_hasPrimaryContext(index):
            torch.cuda.current_stream(index).synchronize()


def uses_one_device() -> bool:
    return sum(map(_C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))) == 1 if DEVICE == "cuda" else True


def is_on_default_stream(device: Any) -> bool:
    return bool(_C._cuda_getDevice() == device.index and not _C._cuda_getCurrentRawStream(device.index))


def stream() -> int:
    return int(_C._cuda_getCurrentRawStream(_C._cuda_getDevice())) if DEVICE == "cuda" else 0


def has_a_mode() -> bool:
    """Whether a mode, transform, tracer or profiler is at work. It asks CUDA nothing, so a forked child may call it."""
    return bool(
        _C._len_torch_function_stack()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or _C._autograd._profiler_enabled()
        or _C.is_anomaly_enabled()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_plain() -> bool:
    """Whether this is ordinary eager PyTorch, with no mode and no capture."""
    return not (
        has_a_mode() or (DEVICE == "cuda" and (_C._cuda_isCurrentStreamCapturing() or _C._cuda_get_sync_debug_mode()))
    )


def batching_levels() -> int:
    """How many backward passes with `is_grads_batched` are under way. In one, PyTorch refuses to draw."""
    _C._vmapmode_increment_nesting()
    return int(_C._vmapmode_decrement_nesting())


@contextlib.contextmanager
def more_batching(levels: int) -> Iterator[None]:
    enter, leave = (_C._vmapmode_increment_nesting, _C._vmapmode_decrement_nesting)[:: 1 if levels > 0 else -1]
    with contextlib.ExitStack() as undo:
        for _ in range(abs(levels)):
            enter()
            undo.callback(leave)
        yield


def is_ordinary(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def is_lazy_view(tensor: Any) -> bool:
    """As `conj` makes: its memory holds other values than it shows."""
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and (tensor.is_conj() or tensor.is_neg())


def describe(error: BaseException) -> str:
    """A reason for the ledger. It leaves out the error's text, which may quote the user's data."""
    trace, place = error.__traceback__, ""
    while trace:
        if is_gitm(trace.tb_frame.f_globals):
            place = f" in {trace.tb_frame.f_code.co_name}"
        trace = trace.tb_next
    return str(error) if isinstance(error, Unfit) else f"raised {type(error).__name__}{place}"


def _passed_through(error: BaseException, codes: Container[object]) -> bool:
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def signal_handlers() -> list[Any]:
    return list(filter(callable, map(_signal.getsignal, _SIGNALS)))


def is_from_a_handler(error: BaseException) -> bool:
    """Whether one of the program's signal handlers raised it. They run inside a lever's code too."""
    handlers = [getattr(each, "func", each) for each in signal_handlers()]
    codes = {getattr(each, "__code__", None) or getattr(each.__call__, "__code__", None) for each in handlers}
    return _passed_through(error, codes)


def is_ours(error: BaseException) -> bool:
    """Every error is gitm's own, except those of the program's own calls and of its signal handlers."""
    return not (_passed_through(error, {as_program.__code__}) or is_from_a_handler(error))


def own_error() -> Exception:
    """In an `except` block: the error, if it is gitm's own. Any other is raised again, so the caller must not hold it
    in a variable of its own. The traceback would lead back to that, and keep all the program's frames alive."""
    if not is_ours(sys.exc_info()[1]):  # type: ignore[arg-type]
        raise
    return sys.exc_info()[1]  # type: ignore[return-value]


def _swap_handler(number: int, handler: Any) -> None:
    """Replaces Python's handler, and leaves the kernel's disposition of the signal as it is."""
    action = ctypes.create_string_buffer(256)
    _libc.sigaction(number, None, action)
    _signal.signal(number, handler)
    _libc.sigaction(number, action, None)


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """The program's handlers run at the end."""
    numbers = _SIGNALS if _thread.get_ident() == MAIN else ()  # handlers run on no other thread
    handlers = {number: handler for number in numbers if callable(handler := _signal.getsignal(number))}
    pending: dict[int, Any] = {}
    note = pending.__setitem__
    try:
        for number in handlers:
            _swap_handler(number, note)
        yield
    finally:
        for number, handler in handlers.items():
            if _signal.getsignal(number) is note:
                _swap_handler(number, handler)
        for number, frame in pending.items():
            handlers[number](number, frame)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Holds back signal handlers, finalizers and other levers, so that no code of the program's cuts in."""
    with signals_deferred():
        collects, was_inside = gc.isenabled(), State.is_inside
        try:
            gc.disable()
            State.is_inside = True
            yield
        finally:
            State.is_inside = was_inside
            if collects:
                gc.enable()


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """For work that makes many objects and drops them all. If the garbage collector met them, it would count them as
    long-lived, and soon go through every object of the program's."""
    usual = gc.get_threshold()
    raised = usual[0] and max(usual[0], MANY_OBJECTS), *usual[1:]
    try:
        gc.set_threshold(*raised)
        yield
    finally:
        if gc.get_threshold() == raised:
            gc.set_threshold(*usual)


@contextlib.contextmanager
def unheard(pattern: Any = None) -> Iterator[None]:
    """Ignores warnings. Unlike `catch_warnings`, this does not make Python forget which ones it has shown."""
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", pattern, Warning, None, 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # the program has reset them
            filters.remove(entry)


def as_program(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a lever that makes the program's own call itself: what this raises reaches the program."""
    return original(*args, **kwargs)
