"""All that differs between the releases of PyTorch, from 2.6 on. The rest of gitm is written for any of them.

Where it can be, a difference is found from what the release has, not from its number.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

_C = torch._C
_autograd = _C._autograd
_NUMBER = tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:2]))
Hooks = tuple[Callable[[Any], Any], Callable[[Any], Any]]


def _present(*names: str) -> list[Callable[..., Any]]:
    return [getattr(_C, name) for name in names if hasattr(_C, name)]


def _first(*names: str) -> Callable[..., Any] | None:
    return next(iter(_present(*names)), None)


# The precision of float32 products. From 2.9, each backend and kind of operator has a switch of its own.

_HAS_SWITCHES = hasattr(_C, "_get_fp32_precision_getter")
_HAS_WIDENING_PRODUCTS = "dtype" in torch.ops.aten.mm.overloads()
_chosen: set[str] = set()  # the older setters that the program has called


def _precisions(backend: str, *kinds: str) -> list[Callable[[], object]]:
    return [functools.partial(_C._get_fp32_precision_getter, backend, kind) for kind in kinds]


if _HAS_SWITCHES:
    GPU_PRECISIONS = _precisions("cuda", "matmul", "conv", "rnn")
    HOST_PRECISIONS = _precisions("mkldnn", "matmul", "conv")
else:
    GPU_PRECISIONS = _present("_get_cublas_allow_tf32", "_get_cudnn_allow_tf32")
    HOST_PRECISIONS = _present("_get_float32_matmul_precision", "_get_onednn_allow_tf32")
GPU_PRECISIONS += _present("_get_cublas_allow_fp16_accumulation")


def watch_precision() -> None:
    """Before the program's first line: the older switch does not tell a choice of full precision from no choice."""

    def noting(name: str, setter: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(setter)
        def noted(*args: Any) -> None:
            setter(*args)
            _chosen.add(name)

        return noted

    for name in () if _HAS_SWITCHES else ("_set_cublas_allow_tf32", "_set_float32_matmul_precision"):
        setattr(_C, name, noting(name, getattr(_C, name)))


def product_precision() -> str:
    """What the program has chosen for the GPU: "ieee", "tf32" or "none"."""
    if _HAS_SWITCHES:
        return str(_C._get_fp32_precision_getter("cuda", "matmul"))
    return "tf32" if _C._get_cublas_allow_tf32() else "ieee" if _chosen else "none"


@functools.cache
def _tf32_switches() -> tuple[functools.partial[None], ...]:
    """The first switches it on, and the others off, for a program that has chosen no precision. Reading the older
    switch raises unless the newer one agrees with it, and only the older one's setter moves both."""
    setter = inspect.unwrap(_C._set_cublas_allow_tf32)
    newer = [functools.partial(_C._set_fp32_precision_setter, "cuda", "matmul", "none")] if _HAS_SWITCHES else []
    return functools.partial(setter, True), functools.partial(setter, False), *newer


@contextlib.contextmanager
def tf32_products() -> Iterator[None]:
    switch_on, *switch_off = _tf32_switches()
    try:
        switch_on()
        yield
    finally:
        for switch in switch_off:
            switch()


def call_in_tf32(kernel: functools.partial[Any]) -> Any:
    """Python runs a signal's handler between two of its instructions, and none runs while TF32 is on here."""
    switch_on, *switch_off = _tf32_switches()
    try:
        return list(map(functools.partial.__call__, (switch_on, kernel, *switch_off)))[1]
    except BaseException:
        list(map(functools.partial.__call__, switch_off))
        raise


def widening_product(factor: Any) -> Callable[..., Any] | None:
    """From 2.8, a GPU multiplies such matrices of 16 bits straight into float32."""
    product = torch.ops.aten.mm if factor.dim() == 2 else torch.ops.aten.bmm
    return product.dtype if factor.is_cuda and _HAS_WIDENING_PRODUCTS else None


# `torch.compile`, which takes up any Python function that is called while it is at work.


def never_compile(code: types.CodeType) -> None:
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):
        frames.skip_code(code)
    else:
        frames.set_code_exec_strategy(
            code, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        )


# Python objects of tensors and storages. In older releases, one that only C++ holds may be found through a weak
# reference or the garbage collector, and is then destroyed under its finder unless that claims it.


def claimed(value: Any) -> Any:
    if issubclass(type(value), (_C.TensorBase, _C.StorageBase)):
        getattr(value, "_fix_weakref", int)()
    return value


# Autograd.


def _takes_several_versions() -> bool:
    with contextlib.suppress(TypeError):
        _autograd._unsafe_set_version_counter((), ())
        return True
    return False


def _set_each_version(tensors: Sequence[Any], versions: Sequence[int]) -> None:
    for tensor, version in zip(tensors, versions):
        _autograd._unsafe_set_version_counter(tensor, version)


set_versions = _autograd._unsafe_set_version_counter if _takes_several_versions() else _set_each_version
backward_group: Callable[[], object] = getattr(_C, "_get_graph_exec_group", lambda: None)
"""What makes several backward passes share one recomputation."""
HOOK_PUSHERS: set[int] = set()
"""The id of the code that stands for a function in C, and so must not pass for gitm's own in a program's call."""


class _PushedHooks(threading.local):
    """Before 2.8, Python cannot read the stack of saved-tensor hooks, so this keeps a copy once it has been asked."""

    UNKNOWN: Any = object(), object()

    def __init__(self) -> None:
        self.stack: list[Hooks] = []

    @functools.cache  # noqa: B019
    def _follow(self) -> None:
        push, pop = _autograd._push_saved_tensors_default_hooks, _autograd._pop_saved_tensors_default_hooks

        def pushing(*hooks: Any) -> None:
            push(*hooks)
            self.stack.append(hooks)

        def popping() -> None:
            pop()
            del self.stack[-1:]

        HOOK_PUSHERS.add(id(pushing.__code__))
        _autograd._push_saved_tensors_default_hooks = functools.wraps(push)(pushing)
        _autograd._pop_saved_tensors_default_hooks = functools.wraps(pop)(popping)

    def top(self) -> Hooks | None:
        self._follow()
        if _autograd._saved_tensors_hooks_is_enabled():
            try:
                _autograd._saved_tensors_hooks_disable("")  # which raises if there are any
            except RuntimeError:
                return self.stack[-1] if self.stack else self.UNKNOWN
            finally:
                _autograd._saved_tensors_hooks_enable()
        self.stack.clear()
        return None


saved_tensor_hooks: Callable[[], Hooks | None] = (
    functools.partial(_autograd._top_saved_tensors_default_hooks, True)
    if hasattr(_autograd, "_top_saved_tensors_default_hooks")
    else _PushedHooks().top
)


# Compiling.


def runs_compiled(frame: types.FrameType) -> bool:
    """Whether it is of the wrapper that `torch.compile` puts around a function. Before 2.8, that has the name of the
    wrapper that switches compiling off."""
    code = frame.f_code
    is_wrapper = code.co_name in ("compile_wrapper", "_fn") and "callback" in code.co_freevars
    return is_wrapper and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


# Non-reentrant checkpoints.

CHECKPOINT_GENERATOR = "_checkpoint_without_reentrant_generator"


class CheckpointCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    preserves_draws: bool
    context: Any
    is_debugged: bool


def checkpoint_generator() -> str:
    """The name under which `checkpoint` finds the generator that surrounds its function."""
    inner = f"{CHECKPOINT_GENERATOR}_impl"
    return inner if hasattr(sys.modules["torch.utils.checkpoint"], inner) else CHECKPOINT_GENERATOR


@contextlib.contextmanager
def one_recomputation() -> Iterator[None]:
    """Meanwhile, the tensors that are read outside a backward pass share one. Older releases tell them apart by a
    random number that they draw for each."""
    module: Any = sys.modules["torch.utils.checkpoint"]
    with contextlib.ExitStack() as undo:
        if hasattr(module, "GraphExecGroup"):
            undo.enter_context(module.GraphExecGroup())
        else:
            number = module.uuid.uuid4()
            undo.callback(setattr, module, "uuid", module.uuid)
            module.uuid = types.SimpleNamespace(uuid4=lambda: number)
        yield


_signature = functools.cache(inspect.signature)


def checkpoint_call(generator: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> CheckpointCall:
    """From that generator's arguments, which gain an option with most releases."""
    (bound := _signature(generator).bind(*args, **kwargs)).apply_defaults()
    names = "fn", "args", "kwargs", "preserve_rng_state", "context_fn", "debug"
    return CheckpointCall(*(bound.arguments[name] for name in names))


# Optimizers. From 2.7, AdamW is Adam with one more option.


class AdamHome(NamedTuple):
    """Where an optimizer's `step` finds the functions that do its work."""

    module: Any
    dispatch: str
    update: str
    implied: dict[str, bool]  # options that its groups may lack


def _adam_home(name: str) -> AdamHome:
    module = sys.modules[f"torch.optim.{name}"]
    return AdamHome(module, name, f"_multi_tensor_{name}", {"decoupled_weight_decay": name == "adamw"})


ADAM_HOMES = {
    torch.optim.Adam: _adam_home("adam"),
    torch.optim.AdamW: _adam_home("adam" if issubclass(torch.optim.AdamW, torch.optim.Adam) else "adamw"),
}
OWN_ADAM_HOMES = [home for cls, home in ADAM_HOMES.items() if "step" in vars(cls)]
"""Each once: a class without a `step` of its own inherits its update."""


# cuDNN's plans are cached for each thread.

KEEPS_CUDNN_PLANS = _NUMBER >= (2, 12)
"""Whether those caches outlive their thread."""


# The allocator's private pools. Each function takes a device's number and a pool, and is None in a build for the CPU.

begin_pool: Any = _first("_cuda_beginAllocateCurrentThreadToPool", "_cuda_beginAllocateCurrentStreamToPool")
end_pool: Any = _first("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool")


@contextlib.contextmanager
def passing_over(device: int, pool: Any) -> Iterator[None]:
    """Meanwhile, a pool that was begun later than this one gets the allocations. Older allocators prefer the earlier
    pool, and nothing but their number tells them apart."""
    if _NUMBER >= (2, 11):
        yield
        return
    end_pool(device, pool)
    try:
        yield
    finally:
        begin_pool(device, pool)
        _C._cuda_releasePool(device, pool)  # beginning has counted one more user
