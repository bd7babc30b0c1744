"""A dispatch mode runs with autocast and lazy conjugation switched off. An operator that calls others would then give
another result while it is recorded, or raise, so it gets the dispatcher's state back as the program had it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

_C, _aten = torch._C, torch.ops.aten
_VIEWS = _C.DispatchKey.ADInplaceOrView
_ACTING_ONCE = _C.DispatchKey.AutocastCPU, _C.DispatchKey.AutocastCUDA, _VIEWS
FUSED_LAYERS = {id(_aten._transformer_encoder_layer_fwd.default), id(_aten._native_multi_head_attention.default)}
"""By address: kernels that leave their products to autocast, and whose parts no mode sees."""


@functools.cache
def _done_keys(operator: Any) -> list[Any]:
    """Where autocast or the tracking of views has a rule for the operator itself, it leaves the inner ones alone."""
    return [key for key in _ACTING_ONCE if _C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)]


@contextlib.contextmanager
def as_dispatched(operator: Any) -> Iterator[None]:
    """Inside a mode's `__torch_dispatch__`. Autograd has had its turn, but views are views."""
    with contextlib.ExitStack() as guards:
        guards.enter_context(_C._RestorePythonTLSSnapshot())
        guards.enter_context(_C._AutoDispatchBelowAutograd())
        guards.enter_context(_C._SetExcludeDispatchKeyGuard(_VIEWS, False))
        for key in _done_keys(operator):
            guards.enter_context(_C._SetExcludeDispatchKeyGuard(key, True))
        yield


def run_whole(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Below autograd's kernel, a weight's view needs no gradient, and `matmul` chooses its kernel by that."""
    views = _C._SetExcludeDispatchKeyGuard(_VIEWS, not torch.is_inference_mode_enabled())
    with as_dispatched(operator), views, _C._DisableTorchDispatch():
        return operator._op(*args, **kwargs)
