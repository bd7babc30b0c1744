"""The operators that a call runs, recorded so that they can run again with no Python of the program's.

A graph is captured from the tape, never from the program: libraries that see a capture take other paths.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..torchutil import process_state

aten = torch.ops.aten
_STATISTICS = ("running_mean", "running_var")  # batch norm changes them, and its schemas do not say so
_SHAPE_QUESTIONS = ("aten::_fused_sdp_choice", "aten::is_same_size")
_UNTAGGED = (aten._unique.default, aten.nonzero_numpy.default, aten.where.default, aten.repeat_interleave.self_Tensor)


class Slot(int):
    """A tensor's number on the tape."""


@dataclass
class Step:
    operator: Any
    args: Any
    kwargs: dict[str, Any]
    reads: list[Slot]
    results: list[Slot | None]
    has_effects: bool
    tracks_gradient: bool


def _map(function: Callable[[Any], Any], cls: type, value: Any) -> Any:
    if isinstance(value, cls):
        return function(value)
    return [_map(function, cls, item) for item in value] if type(value) in (list, tuple) else value


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _flat(item)
    else:
        yield value


def _storage(tensor: Any) -> int:
    return int(torch._C._storage_address(tensor))


def _geometry(tensor: Any) -> tuple[Any, ...]:
    return _storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


@functools.cache
def _traits(operator: Any) -> tuple[list[str], set[str], set[str], bool]:
    """Its arguments' names, those that it says it writes, those that it may write, and whether it is random."""
    arguments = operator._schema.arguments
    declared = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
    hidden = set(_STATISTICS) if "backward" not in operator.__name__ else set()
    return [each.name for each in arguments], declared, hidden, torch.Tag.nondeterministic_seeded in operator.tags


def _is_sized_by_values(operator: Any, given: dict[str, Any]) -> bool:
    """PyTorch does not report every such wait for the GPU, and a step whose size alone is used is never captured."""
    if operator is aten.index.Tensor:
        return any(each is not None and each.dtype in (torch.bool, torch.uint8) for each in given["indices"])
    is_told = given.get("output_size") is not None or given.get("num_classes", -1) >= 0
    return (torch.Tag.dynamic_output_shape in operator.tags or operator in _UNTAGGED) and not is_told


def is_random(steps: Iterable[Step]) -> bool:
    return any(_traits(step.operator)[3] for step in steps)


def pruned(steps: Sequence[Step], wanted: Iterable[Slot]) -> list[Step]:
    needed, kept = set(wanted), []
    for step in reversed(steps):
        if step.has_effects or needed.intersection(step.results):
            needed.update(step.reads)
            kept.append(step)
    return kept[::-1]


def run(steps: Sequence[Step], values: dict[Slot, Any], kept: Iterable[Slot], autograd: bool = False) -> None:
    """Each value is dropped after its last use, unless it is `kept`."""
    last = {slot: step for step in steps for slot in (*step.results, *step.reads)}
    spared = {None, *kept}
    versions = (
        contextlib.nullcontext() if autograd else torch._C._AutoDispatchBelowADInplaceOrView()
    )  # stay as they are
    with torch._C._DisableAutocast(), torch.no_grad(), versions:
        for step in steps:
            torch._C._set_grad_enabled(autograd and step.tracks_gradient)
            kwargs = {name: _map(values.__getitem__, Slot, value) for name, value in step.kwargs.items()}
            results = _flat(step.operator(*_map(values.__getitem__, Slot, step.args), **kwargs))
            values.update((slot, result) for slot, result in zip(step.results, results) if slot is not None)
            del results
            for slot in (*step.results, *step.reads):
                if slot not in spared and last[slot] is step:
                    values.pop(slot, None)  # type: ignore[arg-type]


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """It never raises into the program's code, which could then stop half-way: it notes `obstacles`."""

    def __init__(self, device: Any, inputs: Sequence[Any], reachable: Sequence[Any]) -> None:
        super().__init__()
        self._device, self._anchors = device, list[Any]()
        self._slots: dict[object, Slot] = {}
        self._reachable = {key: tensor for tensor in reachable for key in (_geometry(tensor), tensor._cdata)}
        self._owners = {_storage(tensor): tensor for tensor in reachable}
        self._outside = {_storage(tensor) for tensor in inputs}
        self.steps: list[Step] = []
        self.obstacles: list[str] = []
        self.inputs = list(map(self._add, inputs))
        self.externals: dict[Slot, Any] = {}  # weights and buffers
        self.strangers: dict[Slot, Any] = {}  # from no place that a snapshot knows
        self.before: dict[int, tuple[Any, Any, int | None]] = {}  # what was written: its storage, bytes and version
        self.rewrite: Callable[[Any, Any], Any] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or it would be imported

    def _add(self, tensor: Any) -> Slot:
        """Weak references keep the addresses from being used again, and no memory."""
        if tensor._cdata not in self._slots:
            storage = torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
            self._anchors.append((torch._C._WeakTensorRef(tensor), storage))
            self._slots[tensor._cdata] = Slot(len(self._anchors))
        self._slots[_geometry(tensor)] = self._slots[tensor._cdata]
        return self._slots[tensor._cdata]

    def slot(self, tensor: Any) -> Slot:
        if tensor._cdata in self._slots:
            return self._slots[tensor._cdata]
        source = self._reachable.get(tensor._cdata)
        if source is None:  # a detached twin, as autograd and `.data` make
            twin = self._slots.get(geometry := _geometry(tensor))
            if twin is None and geometry in self._reachable:
                twin = self.slot(self._reachable[geometry])
            if twin is not None:
                self.steps.append(Step(aten.detach.default, [twin], {}, [twin], [self._add(tensor)], False, False))
                return self._add(tensor)
            self._outside.add(_storage(tensor))
        (self.strangers if source is None else self.externals)[self._add(tensor)] = tensor
        return self._add(tensor)

    def is_outside(self, tensor: Any) -> bool:
        return _storage(tensor) in self._outside or _storage(tensor) in self._owners

    def _writes(self, operator: Any, tensor: Any) -> None:
        address = _storage(tensor)
        if address in self._outside or (address in self._owners and torch.Tag.inplace_view in operator.tags):
            self.obstacles.append("changes its input in place")
        if address in self._owners and address not in self.before:
            owner = self._owners[address]
            version = None if owner.is_inference() else owner._version
            self.before[address] = owner, owner.untyped_storage().clone(), version

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.rewrite and (result := self.rewrite(operator, args)) is not process_state.PASS:
            return result
        return self.do(operator, *args, **(kwargs or {}))

    def do(self, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        names, declared, hidden, draws = _traits(operator)
        given = dict(zip(names, args), **kwargs)
        if operator is aten.lift_fresh.default and args[0].device != self._device:
            step = Step(aten.clone.default, [args[0].clone()], {}, [], [self._add(args[0])], False, False)
            self.steps.append(step)
            return args[0]
        operands = [each for each in _flat(list(given.values())) if isinstance(each, torch.Tensor)]
        if not all(map(process_state.is_ordinary, operands)):
            self.obstacles.append(f"runs {operator.__name__} on a tensor that is not plain")
            return operator(*args, **kwargs)
        reads = list(map(self.slot, operands))
        written = declared | (hidden & given.keys() if given.get("training", True) else set())
        for name in written:
            for tensor in filter(torch.is_tensor, _flat(given.get(name))):
                self._writes(operator, tensor)
        templates = (
            _map(self.slot, torch.Tensor, args),
            {k: _map(self.slot, torch.Tensor, v) for k, v in kwargs.items()},
        )
        result = operator(*args, **kwargs)
        results = list(_flat(result))
        made = [each for each in results if isinstance(each, torch.Tensor)]
        if obstacle := self._obstacle(operator, given, operands, made, results):
            self.obstacles.append(f"runs {operator.__name__}, which {obstacle}")
        else:
            slots = [self._add(each) if isinstance(each, torch.Tensor) else None for each in results]
            self.steps.append(Step(operator, *templates, reads, slots, bool(written) or draws, torch.is_grad_enabled()))
        return result

    def _obstacle(self, operator: Any, given: Any, operands: Any, made: Any, results: Any) -> str | None:
        here, everything = [each.device == self._device for each in operands], _flat(list(given.values()))
        if operator.namespace != "aten" or not all(map(process_state.is_ordinary, made)):
            return "is not one of PyTorch's plain operators"
        if any(isinstance(each, (torch.Generator, torch.UntypedStorage, torch.Stream)) for each in everything):
            return "takes a generator, storage or stream"
        if any(here) and any(isinstance(each, (int, float, complex)) for each in results) and not made:
            return None if operator._schema.name in _SHAPE_QUESTIONS else "reads a value back"
        if any(here) and _is_sized_by_values(operator, given):
            return "gives a size that depends on values"
        if any(here) and made and made[0].device != self._device:
            return "copies off the GPU"
        strays = [each for each, is_here in zip(operands, here) if not is_here and each.numel()]
        is_copy = operator._schema.name in ("aten::copy_", "aten::_to_copy", "aten::to")
        if made and made[0].device == self._device and any(each.dim() or is_copy for each in strays):
            return "copies to the GPU"
        return None
