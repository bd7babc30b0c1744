"""How the tensors that a call gives out are made from a graph's results, with the sharing that they had."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch

from ..torchutil import shared_storages, tensor_compare
from ..torchutil.process_state import Unfit
from ..torchutil.tensor_compare import Tensor
from .tape import op_tape
from .tape.op_tape import Slot
from .tape.recorder import Recorder


def _is_a_part(tensor: Tensor) -> bool:
    """As `chunk`, `split` and `unbind` make. Autograd lets no program change one in place, so its siblings keep their
    nodes. It says the same of the views that an autograd function gives."""
    made_by = tensor._is_view() and torch._C._autograd._get_creation_meta(tensor)
    return bool(made_by == torch._C._autograd.CreationMeta.MULTI_OUTPUT_NODE)


def _base_of(tensor: Tensor) -> int:
    return int((tensor if tensor._base is None else tensor._base)._cdata)


class Outputs:
    """`roots` are the results that a graph must give. An output is one, or a view of one or of an older tensor."""

    def __init__(self, recorder: Recorder, tensors: Sequence[Tensor]) -> None:
        self.roots: list[Slot] = []
        self.copied: list[Slot] = []  # for each root: itself, or its only output if that is all of it in another shape
        self.owners: dict[Slot, Tensor] = {}  # for each root, an output that shares its version
        self._sources: list[tuple[Any, Any]] = []  # an input's place or a weight, or a root's place; and the geometry
        self._older: list[Any] = []
        tape, tracked, places = recorder.tape, collections.Counter[Slot](), dict[Slot, int]()
        self._parts: set[int] = set()  # the places of outputs that must stay views
        parts = collections.Counter[Slot]()
        sharing = collections.Counter(map(shared_storages.key, tensors))
        for tensor in tensors:
            if (slot := recorder.known_slot(tensor)) is None or slot in recorder.outside:
                raise Unfit("returns a tensor from a place that cannot be watched")
            if tensor.requires_grad and tensor.grad_fn is None:
                raise Unfit("returns a new leaf")
            root = recorder.placements[slot].root
            base = recorder.placements[root]
            tracked[root] += tensor.requires_grad
            if tensor.requires_grad and root not in recorder.outside and _is_a_part(tensor):
                self._parts.add(len(self._sources))
                parts[root] += 1
            if tracked[root] > max(parts[root], root not in recorder.outside) or base.dtype is not tensor.dtype:
                raise Unfit("returns views that need gradients, or are of another type")
            geometry = None if slot == root else (tensor.shape, tensor.stride(), tensor.storage_offset() - base.offset)
            if root in recorder.outside and recorder.outside[root].requires_grad and not torch.is_grad_enabled():
                raise Unfit("returns a view of a weight")
            if root in tape.inputs or root in tape.externals:
                self._older.append(tape.inputs.index(root) if root in tape.inputs else tape.externals[root].detach())
                self._sources.append((-len(self._older), geometry))
            elif root in recorder.outside:
                raise Unfit("returns a view of an array")
            else:
                if root not in places:
                    is_alone = sharing[base.storage] == 1 and not base.offset and root not in tape.on_host
                    is_whole = is_alone and tensor_compare.owns_its_storage(tensor)
                    self.copied.append(slot if is_whole else root)
                    geometry = None if is_whole else geometry
                    places[root] = len(self.roots)
                    self.roots.append(root)
                    self.owners[root] = tensor
                self._sources.append((places[root], geometry))
        self._views = self._find_views(recorder, tensors)
        self._is_plain = self._sources == [(place, None) for place in range(len(self.roots))]

    def _find_views(self, recorder: Recorder, tensors: Sequence[Tensor]) -> list[tuple[Any, list[int]]]:
        """Outputs without gradients that autograd knows to share memory with another tensor of the program's. If it
        adds something with a gradient to one of them, the others get that gradient too.

        Each group has the places of its views, after their base: an input's place, a buffer, an output's place in a
        list, or None if the program has none.
        """
        sharing: dict[Slot, list[int]] = {}
        for place, tensor in enumerate(tensors):
            sharing.setdefault(recorder.placements[recorder.slot(tensor)].root, []).append(place)
        groups: list[tuple[Any, list[int]]] = []
        for root, places in sharing.items():
            older = [recorder.outside[root]] if root in recorder.outside else []
            visible = [*older, *(tensors[place] for place in places)]
            if len(visible) < 2 or any(each.is_inference() for each in visible):
                continue
            if not shared_storages.share_a_version(visible):
                raise Unfit("returns a tensor's `.data` beside it")
            for base in {_base_of(each) for each in visible if each._is_view() and not each.requires_grad}:
                members = [place for place in places if _base_of(tensors[place]) == base]
                owner: Any = [place for place in members if not tensors[place]._is_view()] or None
                if older and _base_of(older[0]) == base:
                    owner = recorder.tape.inputs.index(root) if root in recorder.tape.inputs else older[0]
                groups.append((owner, [place for place in members if tensors[place]._is_view()]))
        return groups

    def make(self, roots: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Other views with gradients than parts are detached, so that autograd takes them for tensors of their own."""
        if self._is_plain:
            return list(roots)
        bases = [*roots, *(inputs[each].detach() if type(each) is int else each for each in reversed(self._older))]
        made = [
            bases[place] if geometry is None else op_tape.relative_view(bases[place], *geometry)
            for place, geometry in self._sources
        ]
        made = [
            each if geometry is None or index in self._parts else each.detach()
            for index, (each, (_, geometry)) in enumerate(zip(made, self._sources))
        ]
        for owner, places in self._views:
            if owner is None and places:
                owner = bases[self._sources[places[0]][0]].detach()
            base = inputs[owner] if type(owner) is int else made[owner[0]] if type(owner) is list else owner
            for place in places:
                made[place] = base.as_strided(made[place].shape, made[place].stride(), made[place].storage_offset())
        return made
