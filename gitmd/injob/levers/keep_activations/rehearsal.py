"""Runs a call whose Python is pure once more, unseen, to look at its operators. A write is stopped beforehand."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...graphs.tape import op_tape
from ...torchutil import process_state, tensor_compare
from ...torchutil.process_state import Unfit
from ...torchutil.random_state import RandomState
from ...torchutil.shared_storages import key
from .call import Call

_EFFECTS = {"_print", "_pack_padded_sequence", "record_stream", "set_"}
_FOR_BACKWARD = {"compute_log_sumexp"}  # arguments that only ask for a further result


def _tensors(value: Any) -> list[Any]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


class Rehearsal(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, device: Any) -> None:
        super().__init__()
        self.kernels: list[tuple[Any, ...]] = []  # without views, copies and casts
        self.cast: list[Any] = []  # leaves that require a gradient, once for each cast
        self.saved_bytes = 0
        self.has_batch_norm = False
        self.has_waited = False  # for the GPU, in a copy from the host
        self.statistics: list[Any] = []  # those of batch norm that are older than the call
        self._device = device
        self._obstacle: str | None = None
        self._made: set[int] = set()
        self._saved: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def run(self, call: Call, args: Sequence[Any]) -> Any:
        random = RandomState(self._device)
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._refuse_unpack), self:
                result = call.function(*args, **call.kwargs)
        finally:
            random.restore()
        if self._obstacle:  # the function has caught it
            raise Unfit(self._obstacle)
        return result

    def has_made(self, tensor: Any) -> bool:
        return key(tensor) in self._made

    def _refuse(self, obstacle: str) -> None:
        self._obstacle = obstacle
        raise Unfit(obstacle)

    def _refuse_unpack(self, _: None) -> None:
        self._refuse("runs a backward pass")

    def _pack(self, tensor: Any) -> None:
        if not process_state.is_ordinary(tensor):
            self._refuse("saves a tensor that is not plain")
        self._saved.add(key(tensor))
        self.saved_bytes += tensor.nbytes

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        named = dict(zip(op_tape.traits(operator).arguments, args), **kwargs)
        inputs = _tensors((args, kwargs))
        self._look_at(operator, named, inputs)
        result = operator(*args, **kwargs)
        fresh = set(map(key, _tensors(result))).difference(map(key, inputs))
        self._made |= fresh
        self._saved -= fresh  # the address of a storage that is gone
        name = operator._opname
        if name == "_to_copy" and args[0].requires_grad and args[0].is_leaf:
            self.cast.append(args[0])
        elif not (operator.is_view or name in ("clone", "_to_copy")):
            values = tree_leaves([value for name, value in named.items() if name not in _FOR_BACKWARD])
            self.kernels.append((operator, *(tensor_compare.layout(v) if torch.is_tensor(v) else v for v in values)))
        return result

    def _look_at(self, operator: Any, named: dict[str, Any], inputs: list[Any]) -> None:
        name, tags = operator._opname, operator.tags
        if operator.namespace not in ("aten", "prim", "prims") or name in _EFFECTS:
            self._refuse(f"calls {operator.name()}")
        is_gather = name == "index" and not any(each.element_size() == 1 for each in inputs[1:])
        if torch.Tag.data_dependent_output in tags or (torch.Tag.dynamic_output_shape in tags and not is_gather):
            self._refuse("lets Python see a tensor's values")
        for each in inputs:
            if each.device != self._device and (each.device.type != "cpu" or each.requires_grad):
                self._refuse("uses several devices")
        self.has_waited |= name == "lift_fresh" or any(each.device != self._device and each.ndim for each in inputs)
        written = op_tape.traits(operator).written
        if "running_mean" in written and named.get("running_mean") is not None:
            self.has_batch_norm = True
            self.statistics += [each for each in _tensors([named.get(n) for n in written]) if not self.has_made(each)]
            if "no_training" in name or "no_update" in name or not named.get("training", True):
                written = ()
        for each in _tensors([named.get(each) for each in written]):
            if not self.has_made(each):
                self._refuse("writes to a buffer, a weight or its input")
            if key(each) in self._saved:
                self._refuse("writes to a tensor that it has saved")


@contextlib.contextmanager
def as_recomputed() -> Iterator[None]:
    """With gradients, and with casts that the rest of the forward pass does not share."""
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.enable_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)


def leaves(args: Sequence[Any]) -> list[Any]:
    return [each.detach().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each for each in args]


def of_reentrant(call: Call, device: Any) -> tuple[Rehearsal, list[Any]]:
    """A reentrant checkpoint's forward pass runs without gradients, and a kept one with them: both must be the same
    kernels. Also returns the weights whose casts the former leaves in autocast's cache."""
    theirs, ours = Rehearsal(device), Rehearsal(device)
    with torch.no_grad():
        expected = _tensors(theirs.run(call, call.args))
    with as_recomputed():
        result = ours.run(call, inputs := leaves(call.args))
    outputs = [each for each in (result if type(result) is tuple else (result,)) if each is not None]
    if not all(process_state.is_ordinary(each) and ours.has_made(each) for each in outputs):
        raise Unfit("returns something other than new tensors")
    is_same = list(map(tensor_compare.layout, outputs)) == list(map(tensor_compare.layout, expected))
    if not is_same or ours.kernels != theirs.kernels or tensor_compare.deviation(outputs, expected) is not None:
        raise Unfit("runs other kernels with gradients than without")
    if len(set(map(id, ours.cast))) < len(ours.cast):
        raise Unfit("casts a weight twice")
    uncached = set(map(id, (*theirs.cast, *inputs)))
    cached = [each for each in ours.cast if id(each) not in uncached]
    if not any(each.requires_grad for each in outputs) or not all(each.ndim for each in cached):
        raise Unfit("returns nothing with a gradient, or casts a single number")
    return ours, cached
