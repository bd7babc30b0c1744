"""PyTorch's own settings, on which the kernels of a call depend."""

from __future__ import annotations

import contextlib
import functools
import operator
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from . import process_state, releases
from .process_state import DEVICE

_C = torch._C
_KERNELS = (
    *(_C._get_deterministic_algorithms, _C._get_deterministic_algorithms_warn_only, _C._get_blas_preferred_backend),
    *(_C._get_cudnn_enabled, _C._get_cudnn_benchmark, _C._get_cudnn_deterministic),
    *(_C._get_cublas_allow_fp16_reduced_precision_reduction, _C._get_cublas_allow_bf16_reduced_precision_reduction),
    *(*releases.GPU_PRECISIONS, _C._get_linalg_preferred_backend),
    *(_C._get_flash_sdp_enabled, _C._get_mem_efficient_sdp_enabled, _C._get_math_sdp_enabled),
    *(_C._get_cudnn_sdp_enabled, _C._get_math_sdp_allow_fp16_bf16_reduction, torch.get_default_dtype),
    lambda: tuple(_C._get_sdp_priority_order()),
)
_CALLS = (
    *_KERNELS,
    *(torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.is_autocast_cache_enabled),
    *(functools.partial(each, DEVICE) for each in (torch.is_autocast_enabled, torch.get_autocast_dtype)),
    *(torch.get_num_threads, _C._get_warnAlways, _C._get_mkldnn_enabled),
    functools.partial(torch.is_autocast_enabled, "cpu"),
)
_FLASH, _CUDNN = 1, 3  # of SDPBackend
_last_filters: list[Any] = [None, None]
_call = getattr(operator, "call", lambda function: function())


def of_kernels() -> tuple[Any, ...]:
    """Those that choose kernels on the GPU."""
    return tuple(map(_call, _KERNELS))


def of_calls() -> tuple[Any, ...]:
    return tuple(map(_call, _CALLS))


def permits(lever: str) -> bool:
    """A lever that changes precision or kernels. What the program has set for itself stands."""
    if lever in ("tf32", "bf16"):
        precision = releases.product_precision()
        is_set = precision != "none" if lever == "tf32" else precision == "ieee"
        return not (is_set or torch.is_autocast_enabled(process_state.DEVICE))
    return not (_C._get_deterministic_algorithms() or _C._get_cudnn_deterministic())


@contextlib.contextmanager
def another_attention_kernel() -> Iterator[None]:
    order = _C._get_sdp_priority_order()
    first = _FLASH if order[0] == _CUDNN else _CUDNN
    try:
        _C._set_sdp_priority_order([first, *(each for each in order if each != first)])
        yield
    finally:
        _C._set_sdp_priority_order(order)


def warning_filters() -> Hashable:
    """Their patterns are slow to hash, so the last answer is kept."""
    if warnings.filters != _last_filters[0]:
        _last_filters[:] = list(warnings.filters), frozenset([tuple(warnings.filters)])
    return _last_filters[1]  # type: ignore[no-any-return]
