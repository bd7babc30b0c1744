"""Comparing and copying tensors down to what a program can observe: bytes, strides and shared storage."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from . import process_state

Tensor = Any
ALIGNMENT = 256
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def raw(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def placed(storage: Any, like: Tensor) -> Tensor:
    """Not a view, as far as autograd knows."""
    empty = torch.empty(0, dtype=like.dtype, device=like.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def span(tensor: Tensor) -> int:
    """From its first element to its last, in elements."""
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride())) if tensor.numel() else 0


def is_dense(tensor: Tensor) -> bool:
    """It has each element of its span once."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(pair for pair in zip(tensor.stride(), tensor.shape) if pair[1] != 1):
        if stride != expected:
            return False
        expected *= size
    return True


def without_repeats(tensor: Tensor) -> Tensor:
    """Without the repeats that `expand` makes, which cannot be written to."""
    shape = [size if step else min(size, 1) for size, step in zip(tensor.shape, tensor.stride())]
    return tensor.as_strided(shape, tensor.stride())


def owns_its_storage(tensor: Tensor) -> bool:
    return is_dense(tensor) and bool(tensor.nbytes == tensor.untyped_storage().nbytes())


def lies_within(view: Tensor, base: Tensor) -> bool:
    start = view.storage_offset() * view.element_size() - base.storage_offset() * base.element_size()
    return is_dense(base) and start >= 0 and start + span(view) * view.element_size() <= base.nbytes


def bits(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return tensor.view(_INTEGERS[tensor.element_size()])


def are_identical(ours: Tensor, theirs: Tensor) -> bool:
    return bool(torch.equal(bits(ours), bits(theirs)))


def are_all_identical(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """With one wait for the GPU."""
    if [(each.dtype, each.shape, each.device) for each in ours] != [(t.dtype, t.shape, t.device) for t in theirs]:
        return False
    flags = [(bits(a) == bits(b)).all() for a, b in zip(ours, theirs)]
    return all(
        bool(torch.stack([f for f in flags if f.device == device]).all()) for device in {f.device for f in flags}
    )


def deviation(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float | None:
    """None for identical bytes. Else the norm of all differences over the norm of `theirs`. Infinite where whole
    numbers, shapes or the places of non-finite values differ."""
    if [(each.dtype, each.shape) for each in ours] != [(each.dtype, each.shape) for each in theirs]:
        return math.inf
    same = list(map(are_identical, ours, theirs))
    if all(same):
        return None
    moved = size = 0.0
    for a, b, is_same in zip(ours, theirs, same):
        if b.is_floating_point():
            a, b = a.detach().float(), b.detach().float()
            finite = b.isfinite()
            agree = (a == b) | (a.isnan() & b.isnan())
            moved += float(torch.where(agree, 0, a - b).norm()) ** 2
            size += float(torch.where(finite, b, 0).norm()) ** 2
        elif not is_same:
            return math.inf
    return math.sqrt(moved / size) if size and math.isfinite(moved) else math.inf if moved else 0.0


def worst(*deviations: float | None) -> float | None:
    return max((each for each in deviations if each is not None), default=None)


def whereabouts(tensors: Sequence[Tensor]) -> list[object]:
    """All that a graph relies on when it reads these tensors where they lie."""
    return [
        (each.shape, each.is_coalesced(), each._nnz(), whereabouts([each._indices(), each._values()]))
        if each.is_sparse
        else (each.data_ptr(), each.stride(), each.is_conj())
        for each in tensors
    ]


def alignment_mask(tensor: Tensor) -> int:
    """The bits of its address that matter. They can change only how floats are summed."""
    is_float = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    is_summed = is_float and (not tensor.is_cpu or process_state.DEVICE == "cpu") and tensor.numel() > 1
    return (ALIGNMENT - 1) * bool(is_summed)


def call_key(tensor: Tensor) -> tuple[Any, ...]:
    """All that a kernel's choice or autograd may depend on. Raises for a tensor that has no strides or no memory."""
    dtype, device, address = tensor.dtype, tensor.get_device(), tensor.data_ptr()
    alignment = (address % ALIGNMENT and address & alignment_mask(tensor)) if address else -1
    flags = tensor.requires_grad and 1 + tensor.is_leaf, tensor.is_inference(), tensor.is_neg(), tensor.is_conj()
    return device, dtype, tensor.shape, tensor.stride(), alignment, flags


def has_room(device: Any, needed_bytes: int) -> bool:
    """A job that nearly fills the card, or its own share of it, keeps what is left."""
    if device.type != "cuda":
        return True
    free, total = torch.cuda.mem_get_info(device)
    share = torch.cuda.get_per_process_memory_fraction(device) * total - torch.cuda.memory_reserved(device)
    return bool(min(free, share) > 2 * needed_bytes)
