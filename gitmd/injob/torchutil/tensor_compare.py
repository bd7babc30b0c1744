"""Comparing and copying tensors down to what a program can observe: bytes, strides and shared storage."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .process_state import Unfit

Tensor = Any
ALIGNMENT = 256
MAX_GAPS = 1 << 16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def raw(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def placed(storage: Any, like: Tensor) -> Tensor:
    """Not a view, as far as autograd knows."""
    empty = torch.empty(0, dtype=like.dtype, device=like.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def owns_its_storage(tensor: Tensor) -> bool:
    """All of it, and each element once."""
    expected = 1
    for stride, size in sorted(pair for pair in zip(tensor.stride(), tensor.shape) if pair[1] != 1):
        if stride != expected:
            return False
        expected *= size
    return bool(expected * tensor.element_size() == tensor.untyped_storage().nbytes())


def _bits(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return tensor.view(_INTEGERS[tensor.element_size()])


def are_identical(ours: Tensor, theirs: Tensor) -> bool:
    return bool(torch.equal(_bits(ours), _bits(theirs)))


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


def key(tensor: Tensor) -> tuple[Any, ...]:
    """All that a kernel's choice may depend on, alignment included."""
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.data_ptr() % ALIGNMENT


class Static:
    """A copy at a fixed address, with the same key."""

    def __init__(self, source: Tensor) -> None:
        shape, stride = source.shape, source.stride()
        offset = source.data_ptr() % ALIGNMENT // source.element_size()
        span = 1 + sum((size - 1) * step for size, step in zip(shape, stride)) if source.numel() else 0
        if span > 4 * source.numel() + MAX_GAPS:
            raise Unfit("takes a slice of a much larger tensor")
        self._narrow = [size if step else min(size, 1) for size, step in zip(shape, stride)], stride
        self._repeats = list(shape) != self._narrow[0]
        with torch.inference_mode(False), torch.no_grad():
            flat = torch.empty(offset + span, dtype=source.dtype, device=source.device)
            self.tensor, self._target = flat.as_strided(shape, stride, offset), flat.as_strided(*self._narrow, offset)
        fill([self], [source])


def fill(statics: Sequence[Static], sources: Sequence[Tensor]) -> None:
    sources = [each.detach() if each.requires_grad else each for each in sources]
    pairs = zip(statics, sources)
    _copy([each._target for each in statics], [s.as_strided(*d._narrow) if d._repeats else s for d, s in pairs])


def _copy(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    if len(targets) > 2:
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources):
            target.copy_(source)


class Copier:
    """Makes fresh tensors with the bytes, strides and sharing of these."""

    def __init__(self, tensors: Sequence[Tensor], apart: bool = False) -> None:
        """With `apart` they share nothing, as gradients must not: autograd may adopt each as a weight's own."""
        self._tensors, self._sources = tensors, list[Tensor]()
        self._places: list[tuple[int, bool]] = []
        addresses = [index if apart else each.untyped_storage()._cdata for index, each in enumerate(tensors)]
        found: dict[int, int] = {}
        for tensor, address in zip(tensors, addresses):
            is_whole = addresses.count(address) == 1 and owns_its_storage(tensor)
            if address not in found:
                found[address] = len(self._sources)
                self._sources.append(tensor if is_whole else raw(tensor.untyped_storage()))
            self._places.append((found[address], is_whole))
        self.shares = len(found) < len(tensors)

    def allocate(self) -> list[Tensor]:
        return list(map(torch.empty_like, self._sources))

    def fill(self, fresh: list[Tensor]) -> list[Tensor]:
        _copy(fresh, self._sources)
        return [
            fresh[index] if is_whole else placed(fresh[index].untyped_storage(), tensor)
            for tensor, (index, is_whole) in zip(self._tensors, self._places)
        ]


def has_room(device: Any, needed_bytes: int) -> bool:
    """A job that nearly fills the card, or its own share of it, keeps what is left."""
    if device.type != "cuda":
        return True
    free, total = torch.cuda.mem_get_info(device)
    share = torch.cuda.get_per_process_memory_fraction(device) * total - torch.cuda.memory_reserved(device)
    return bool(min(free, share) > 2 * needed_bytes)
