"""Copies into and out of a graph's memory that keep all that a kernel's choice can depend on."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch

from ...torchutil import tensor_compare
from ...torchutil.process_state import Unfit
from ...torchutil.released_memory import packed_offsets
from ...torchutil.tensor_compare import Tensor, without_repeats

MAX_GAPS = 1 << 16


def _misalignment(tensor: Tensor) -> int:
    return int(tensor.data_ptr() % tensor_compare.ALIGNMENT // tensor.element_size())


def static_like(source: Tensor, device: Any) -> Tensor:
    """Empty, with the same strides and alignment."""
    span, offset = tensor_compare.span(source), _misalignment(source)
    if span > 4 * source.numel() + MAX_GAPS and span * source.element_size() > 64 * MAX_GAPS:
        raise Unfit("takes a slice of a much larger tensor")
    flat = torch.empty(offset + span, dtype=source.dtype, device=device)
    return flat.as_strided(source.shape, source.stride(), offset)


class Mover:
    """Copies between lists of tensors with these layouts, with one launch for each type. Autograd must be off."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        groups: dict[object, list[int]] = {}
        self._repeating = [
            i for i, each in enumerate(like) if 0 in each.stride() and without_repeats(each).shape != each.shape
        ]
        for index, each in enumerate(like):
            is_alone = not tensor_compare.is_dense(each) or each.nbytes > 1 << 22
            groups.setdefault(index if is_alone else each.dtype, []).append(index)
        self._single = [index for group in groups.values() if len(group) < 2 for index in group]
        self._groups = [group for group in groups.values() if len(group) >= 2]

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        if self._repeating:
            targets, sources = list(targets), list(sources)
            for index in self._repeating:
                targets[index], sources[index] = without_repeats(targets[index]), without_repeats(sources[index])
        for index in self._single:
            targets[index].copy_(sources[index])
        for group in self._groups:
            torch._foreach_copy_([targets[index] for index in group], [sources[index] for index in group])


class Results:
    """Makes fresh copies of a graph's results, with their strides, offsets and sharing of storage."""

    def __init__(self, tensors: Sequence[Tensor], slots: Sequence[int]) -> None:
        """Results with the same slot are one tensor."""
        self._sources: list[Tensor] = []
        self._places: list[int] = []  # of each result, among the sources and then the views
        views: dict[tuple[Any, ...], int] = {}
        storages = [(each.untyped_storage().data_ptr() or id(each), each.dtype) for each in tensors]
        geometries = [(slot, each.shape, each.stride(), each.storage_offset()) for slot, each in zip(slots, tensors)]
        is_alone = collections.Counter(storage for storage, _ in set(zip(storages, geometries)))
        numbers = {storage: number for number, storage in enumerate(dict.fromkeys(storages))}
        for each, storage, geometry in zip(tensors, storages, geometries):
            is_whole = is_alone[storage] == 1 and tensor_compare.owns_its_storage(each)
            if numbers[storage] == len(self._sources):
                size = each.untyped_storage().nbytes() // each.element_size()
                self._sources.append(each if is_whole else each.as_strided((size,), (1,), 0))
            view = None if is_whole else views.setdefault((numbers[storage], *geometry), len(views))
            self._places.append(numbers[storage] if view is None else len(numbers) + view)
        self._views, self._mover = list(views), Mover(self._sources)
        self._is_plain = self._places == list(range(len(tensors))) and not views

    def allocate(self) -> list[Tensor]:
        return list(map(torch.empty_like, self._sources))

    def fill(self, fresh: list[Tensor]) -> list[Tensor]:
        self._mover.copy(fresh, self._sources)
        if self._is_plain:
            return fresh
        fresh += [fresh[number].as_strided(*geometry) for number, _, *geometry in self._views]
        return [fresh[place] for place in self._places]


def pack(tensors: Sequence[Tensor], sizes: Sequence[int], device: Any) -> Tensor:
    """The storages of these tensors in one buffer. It is of floats, so that it is copied along with other results."""
    offsets = packed_offsets(sizes)
    flat = torch.empty(offsets[-1], dtype=torch.uint8, device=device)
    parts = [flat[offset : offset + size] for offset, size in zip(offsets, sizes)]
    Mover(parts).copy(parts, [tensor_compare.raw(each.untyped_storage()) for each in tensors])
    return flat.view(torch.float32)
