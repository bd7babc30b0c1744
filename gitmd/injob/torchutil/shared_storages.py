"""Finds the storages that can be written to without moving the version of each tensor that lies in them."""

from __future__ import annotations

import collections
import contextlib
import gc
from collections.abc import Callable, Collection
from typing import Any

import torch

from . import releases

key: Callable[[Any], int] = torch._C._storage_address
storage_of: Callable[[Any], Any] = torch._C.TensorBase.untyped_storage
_FROZEN_BY_PYTHON = 10_000  # objects at most; importing PyTorch makes many more


def _all_tensors() -> list[Any]:
    """Each object refers to its class. A list of all objects would keep another thread from finishing a tuple."""
    classes = torch.Tensor, torch.nn.Parameter
    return [releases.claimed(each) for each in gc.get_referrers(*classes) if id(type(each)) in map(id, classes)]


def may_overlook(tensors: Collection[Any]) -> bool:
    """Whether `gc.freeze` has hidden one of these from `find`, and so perhaps an alias of it too."""
    return gc.get_freeze_count() > _FROZEN_BY_PYTHON and not {*map(id, tensors)} <= {*map(id, _all_tensors())}


def share_a_version(tensors: list[Any]) -> bool:
    """A tensor that `.data` gives has a version of its own."""
    before = [each._version for each in tensors]
    torch._C._increment_version(tensors[:1])
    moved = [each._version != was for each, was in zip(tensors, before)]
    releases.set_versions((tensors[0],), (before[0],))
    return all(moved)


def find() -> tuple[dict[int, Any], list[Any]]:
    """A tensor for each storage that lies under tensors with different versions, and one for each whose memory another
    storage has too. It looks at every object of the process."""
    tensors, storages = collections.defaultdict(list), collections.defaultdict(set)
    with torch._C.DisableTorchFunction():
        for each in _all_tensors():
            with contextlib.suppress(RuntimeError):  # it has no storage, or no version
                if each.numel() and each._version >= 0:
                    tensors[key(each)].append(each)
                    storages[each.data_ptr() - each.storage_offset() * each.element_size()].add(key(each))
        aliased = {each: group[0] for each, group in tensors.items() if len(group) > 1 and not share_a_version(group)}
    twins = [each for address, group in storages.items() if address > 0 and len(group) > 1 for each in group]
    return aliased, [tensors[each][0] for each in twins]
