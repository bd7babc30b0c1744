"""Notes each operator of a call on a tape, and what it would take to undo the call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...purity import call_tracer, program_lines
from ...torchutil import process_state, releases, shared_storages, tensor_compare
from ...torchutil.process_state import PASS, Unfit
from . import assumed_reads, inner_operators, masks, op_tape, sparse_tensors, unseen_reads
from .op_tape import Placement, Slot, Slots, Step, Tape
from .sparse_tensors import is_sparse

aten, _C = torch.ops.aten, torch._C
_Tensor, _storage_of, _WeakRef = torch.Tensor, shared_storages.key, _C._WeakTensorRef
_SHAPE_QUESTIONS = ("_fused_sdp_choice", "is_same_size", "_use_cudnn_ctc_loss", "_has_same_storage_numel")
_MAKE_SPARSE_GRADIENTS = ("_embedding_bag_backward", "_sparse_coo_tensor_with_dims_and_tensors")
_TENSORS, _NUMBERS = {_Tensor, torch.nn.Parameter}, {int, float, bool, type(None)}
_new, _dispatch_keys, _grad_mode = tuple.__new__, _C._dispatch_keys, torch.is_grad_enabled
_SIMPLE: set[int] = set()  # the addresses of the operators for which `_is_simple` has said yes
_INTEGERS = (torch.int32, torch.int64)
_CROSS_ENTROPY = torch.nn.functional.cross_entropy.__code__


def _may_be_sized_by_values(operator: Any) -> bool:
    return torch.Tag.dynamic_output_shape in operator.tags or operator is aten._unique.default


def _is_sized_by_values(operator: Any, given: dict[str, Any], device: Any) -> bool:
    if operator is aten.index.Tensor:
        others = (each for each in given["indices"] if each is not None and not masks.is_mask(each, device))
        return any(each.dtype in (torch.bool, torch.uint8) for each in others)
    return given.get("output_size") is None and _may_be_sized_by_values(operator)


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """It never raises into the program's code, which could then stop half-way: it notes an `obstacle`."""

    def __init__(self, device: Any, inputs: Sequence[Any], reachable: Mapping[int, Any]) -> None:
        """`reachable` has the tensors that a snapshot guards, by `_cdata`."""
        super().__init__()
        self.tape, self.obstacle, self.can_undo = Tape(), "", True
        self.placements: dict[Slot, Placement] = {}
        self.outside: dict[Slot, Any] = {}  # the roots that are older than the call
        self.unguarded: dict[Slot, Any] = {}  # those of them that no snapshot guards
        self.integers: set[Slot] = set()
        self.written: dict[Slot, tuple[Any, Any]] = {}  # parts of those roots, each with its earlier values
        self.versions: dict[Slot, int] = {}  # of the written roots, before
        self.values_read: list[Any] = []
        self.forced_reads: list[Any] = []
        self.rewrite: Callable[[Any, Any], Any] | None = None
        self.device, self._reachable, self._is_active = device, reachable, False
        self._slots: dict[int, Slot] = {}
        self._anchors: list[Any] = []  # weak references, which keep addresses from being used again, and no memory
        self._arrays = {each.data_ptr(): each for each in inputs if not each.untyped_storage().resizable()}
        self._matrices = sparse_tensors.Matrices(self.tape, reachable.values(), device)
        self.wrapped_inputs: list[Any] = []  # those that the call has made from an array itself
        self._wrapped: dict[Slot, Any] = {}  # other arrays as tensors, each with its values at that time
        self._has_lazy_views = False
        self._takes_sparse = bool(self._matrices)
        self._masks = masks.Masks(self.tape, self.placements, self.integers, device)
        self._suspend, self._resume = call_tracer.pauses()
        self.is_traced = True  # line by line, which would slow the recorder's own code down
        self._usual_keys = _dispatch_keys(example := torch.empty(0, device=device))
        self._index = example.get_device()
        self.tape.inputs = list(map(self._add_outside, inputs))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or it would be imported

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with unseen_reads.watching(self.refuse):
            _C._push_on_torch_dispatch_stack(self)
            self._is_active = True
            try:
                yield
            finally:
                self.stop()

    def stop(self) -> None:
        count = _C._len_torch_dispatch_stack()
        if self._is_active and count and _C._get_dispatch_stack_at(count - 1) is self:
            _C._pop_torch_dispatch_stack(None)
            self._is_active = False

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or program_lines.placed(obstacle)

    def _add(self, tensor: Any, operands: Sequence[Slot] = ()) -> Slot:
        slot = self._slots.get(tensor._cdata)
        if slot is None:
            slot = self._slots[tensor._cdata] = self.tape.new_slot()
            self._anchors.append(_WeakRef(tensor))
        root, storage, dtype = slot, -slot if tensor.is_sparse else _storage_of(tensor), tensor.dtype
        for each in operands:
            if (placement := self.placements[each]).storage == storage:
                root = placement.root
                break
        self.placements[slot] = _new(Placement, (root, storage, tensor.storage_offset(), dtype))
        if dtype in _INTEGERS:
            self.integers.add(slot)
        return slot

    def _add_outside(self, tensor: Any) -> Slot:
        if not (process_state.is_ordinary(tensor) or (tensor.is_sparse and tensor._cdata in self._reachable)):
            raise Unfit("uses a tensor that is not plain")
        slot = self._add(tensor)
        self.outside[slot] = tensor
        if tensor.device != self.device:
            self.tape.on_host.add(slot)
            if not tensor.is_cpu or tensor.requires_grad:
                self.refuse("uses another device, or gradients on the host")
        return slot

    def equate(self, tensor: Any, other: Any) -> None:
        """The tape takes `other` wherever the call uses `tensor`."""
        self._slots[tensor._cdata] = self.slot(other)
        self._anchors.append(_WeakRef(tensor))

    def known_slot(self, tensor: Any) -> Slot | None:
        return self._slots.get(tensor._cdata)

    def slot(self, tensor: Any) -> Slot:
        slot = self._slots.get(tensor._cdata)
        if slot is None:
            slot = self._add_outside(tensor)
            (self.tape.externals if tensor._cdata in self._reachable else self.unguarded)[slot] = tensor
        return slot

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_usual = not (self.rewrite or self.tape.on_host or self._takes_sparse or self._wrapped)
        if is_usual and id(operator) in _SIMPLE and not self.is_traced:
            return self._do_simple(operator, args, kwargs or {})
        self._suspend()
        try:
            if is_usual and _is_simple(operator):
                return self._do_simple(operator, args, kwargs or {})
            if op_tape.traits(operator).is_composite:
                _C._push_on_torch_dispatch_stack(self)
                try:
                    with inner_operators.as_dispatched(operator):
                        return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))
                finally:
                    _C._pop_torch_dispatch_stack(None)
            if self.rewrite and (result := self.rewrite(operator, args)) is not PASS:
                return result
            return self.do(operator, *args, **(kwargs or {}))
        finally:
            self._resume()

    def _do_simple(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """As `do`, in half the time, for an operator that only makes one tensor from others on the GPU."""
        result = self._run(operator, args, kwargs)
        try:
            slots, reads = self._slots, list[Slot]()
            templates = list(args)
            for index, each in enumerate(args):
                if type(each) in _TENSORS:
                    templates[index] = slot = slots.get(each._cdata) or self.slot(each)
                    reads.append(slot)
                elif type(each) not in _NUMBERS:
                    templates[index] = self._template(each, reads)
            keywords = {name: self._template(each, reads) for name, each in kwargs.items()} if kwargs else kwargs
            if self.tape.on_host or _dispatch_keys(result) != self._usual_keys or result.get_device() != self._index:
                return self._after(Step(operator, templates, keywords, reads, ()), args, kwargs, result)
            made = (self._add(result, reads),)
            self.tape.steps.append(_new(Step, (operator, templates, keywords, reads, made, False, (), _grad_mode())))
        except Exception as error:
            self.refuse(process_state.describe(error))
        return result

    def _run(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            if id(operator) in inner_operators.FUSED_LAYERS or (self._has_lazy_views and not operator.is_view):
                return inner_operators.run_whole(operator, args, kwargs)
            return operator._op(*args, **kwargs)
        except Exception:
            self.refuse("catches an operator's error")  # which the next call may not get
            raise

    def do(self, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            before = self._before(operator, args, kwargs)
        except Exception as error:
            before, self.can_undo = None, self.can_undo and _is_simple(operator)
            self.refuse(process_state.describe(error))
        result = self._run(operator, args, kwargs)
        try:
            return self._after(before, args, kwargs, result) if before else result
        except Exception as error:
            self.refuse(process_state.describe(error))
            return result

    def _template(self, value: Any, reads: list[Slot]) -> Any:
        if isinstance(value, _Tensor):
            reads.append(slot := self.slot(value))
            return slot
        if type(value) in (list, tuple) and value and type(value[0]) is not int:
            return Slots([self._template(each, reads) for each in value])
        if isinstance(value, (torch.Generator, torch.Stream)):
            self.refuse("passes a generator or a stream to an operator")
            self.can_undo = False
        return value

    def _before(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Step | None:
        traits, reads = op_tape.traits(operator), list[Slot]()
        if operator is aten.lift_fresh.default:
            return Step(operator, (), {}, (), ())
        if self._takes_sparse and any(map(is_sparse, args)):
            for each in filter(is_sparse, args):
                if each._cdata in self._reachable:  # autograd may save it
                    self.slot(each)
            return self._matrices.step(operator, args, kwargs, self._template)
        given = dict(zip(traits.arguments, args), **kwargs) if traits.written else {}
        if given.get("dropout_state") is not None and self.known_slot(state := given["dropout_state"]) is None:
            self.tape.externals[self._add_outside(state)] = state  # cuDNN's, which PyTorch keeps out of sight
        is_training = given.get("training", True) or "running_mean" not in traits.written
        targets = [each for name in traits.written for each in op_tape.flat(given.get(name)) if torch.is_tensor(each)]
        writes = [found for each in targets if is_training and (found := self._note_write(each))]
        templates = [self._template(each, reads) for each in args]
        keywords = {name: self._template(each, reads) for name, each in kwargs.items()} if kwargs else kwargs
        for root in self._wrapped.keys() & {self.placements[slot].root for slot in reads} if self._wrapped else ():
            if not tensor_compare.are_identical(self.outside[root], self._wrapped[root]):
                self.refuse("changes an array that a tensor shares")
        step = Step(operator, templates, keywords, reads, (), bool(targets and is_training) or traits.is_random, writes)
        return self._masks.without_masks(step, args) if traits.name in masks.INDEXING and not kwargs else step

    def _note_write(self, tensor: Any) -> tuple[Slot, Any] | None:
        slot = self.slot(tensor)
        if (root := self.placements[slot].root) not in self.outside:
            return None
        owner = self.outside[root]
        if process_state.is_lazy_view(tensor):
            self.can_undo = False
            raise Unfit("changes a tensor through its conjugate")
        if not owner.is_inference():
            self.versions.setdefault(root, owner._version)
        if slot not in self.written:
            part = tensor_compare.without_repeats(tensor.detach()) if 0 in tensor.stride() else tensor.detach()
            self.written[slot] = part, part.clone()
        if root in self.tape.on_host or not owner.untyped_storage().resizable():
            self.refuse("changes an array on the host")
        return (slot, self.written[slot][0]) if root in self.tape.externals else None

    def _after(self, step: Step, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        operator: Any = step.operator
        tape, name = self.tape, op_tape.traits(operator).name
        if name in _SPECIAL and (answer := _SPECIAL[name](self, step, args, result)) is not PASS:
            return answer
        results = [result] if type(result) is _Tensor else list(op_tape.flat(result))
        first = next((each for each in results if isinstance(each, _Tensor)), None)
        if first is None and not step.has_effects:
            if name not in _SHAPE_QUESTIONS and result is not None and step.reads:
                raise Unfit(f"runs {name}, which reads values")
            if result is not None:
                return result
        is_here = first.device == self.device if first is not None else tape.on_host.isdisjoint(step.reads)
        if name in sparse_tensors.DERIVATIONS and is_sparse(args[0]) and not step.reads:
            return self._matrices.derive(args[0], result)
        if _may_refuse(operator):
            given = dict(zip(op_tape.traits(operator).arguments, args), **kwargs)
            if operator.namespace != "aten":
                self.can_undo = False
                raise Unfit(f"runs {name}, which is not one of PyTorch's own operators")
            if _is_sized_by_values(operator, given, self.device):
                raise Unfit(f"runs {name}, which gives a size that depends on values")
        if first is not None and process_state.is_lazy_view(first) and operator.is_view:
            self._has_lazy_views = True
        elif first is not None and not (process_state.is_ordinary(first) or name in _MAKE_SPARSE_GRADIENTS):
            raise Unfit(f"runs {name}, which makes a tensor that is not plain")
        slots = [self._add(each, step.reads) if isinstance(each, _Tensor) else None for each in results]
        step = Step(*step[:4], slots, step.has_effects or first is None, step.outside_writes, _grad_mode())
        if is_here and (not tape.on_host or tape.on_host.isdisjoint(step.reads)):
            tape.steps.append(step)
        elif is_here:
            self._from_host(step, name, args)
        elif tape.on_host.issuperset(step.reads) and (first is None or first.is_cpu):
            tape.host_steps.append(step)
            tape.on_host.update(slot for slot in slots if slot is not None)
        else:
            raise Unfit(f"runs {name}, which copies off the GPU")
        return result

    def _stage(self, step: Step) -> Slot:
        self.tape.host_steps.append(step._replace(results=[slot := self.tape.new_slot()]))
        self.tape.staged.append(slot)
        self.tape.has_waited |= not step.kwargs.get("non_blocking")  # a replay does not copy a constant again
        return slot

    def _from_host(self, step: Step, name: str, args: Any) -> None:
        """An operator on the GPU with operands on the host. They are copied before the graph runs, or are constants."""
        tape, reads = self.tape, list[Slot]()
        if name == "_to_copy":
            tape.steps.append(op_tape.step(torch.clone, [self._stage(step)], step.results[0]))  # type: ignore[arg-type]
            return
        is_masked = name in masks.INDEXING and any(each is not None and each.dtype is torch.bool for each in args[1])

        def replace(template: Any, value: Any) -> Any:
            if type(template) is Slots:
                return Slots(map(replace, template, value))
            if type(template) is Slot and template in tape.on_host:
                if name == "copy_" or (name in masks.INDEXING and not is_masked):
                    dtype = args[0].dtype if name == "copy_" else value.dtype
                    template = self._stage(op_tape.step(_Tensor.to, [template, self.device, dtype], template))
                    self.integers.update([template] if dtype in _INTEGERS else [])
                elif value.dim() == 0 or not value.numel():
                    return self._assume_on_host(template, value)
                else:
                    raise Unfit(f"runs {name} on a tensor on the host")
            reads.extend([template] if type(template) is Slot else [])
            return template

        templates = list(map(replace, step.args, args))
        reads += [each for each in op_tape.flat(list(step.kwargs.values())) if type(each) is Slot]
        if not tape.on_host.isdisjoint(reads):
            raise Unfit(f"runs {name} on a tensor on the host")
        tape.steps.append(step._replace(args=templates, reads=reads))

    def _assume_on_host(self, slot: Slot, tensor: Any) -> Any:
        constant = tensor.clone()
        self.tape.host_steps.append(Step(assumed_reads.expect_on_host, [slot, constant], {}, [slot], [], True))
        return constant

    def _read(self, step: Step, args: Any, value: Any) -> Any:
        [slot], tape = step.reads, self.tape
        value = self.forced_reads.pop(0) if self.forced_reads else value
        self.values_read.append(value)
        if slot in tape.on_host:
            self._assume_on_host(slot, args[0])
        elif isinstance(value, complex):
            raise Unfit("reads a complex number")
        else:
            assumed_reads.assume(tape, slot, value, args[0].dtype)
        return value

    def _equal(self, step: Step, args: Any, value: bool) -> Any:
        if args[0].shape != args[1].shape:
            return value
        return self.do(aten._local_scalar_dense.default, self.do(aten.all.default, self.do(aten.eq.Tensor, *args)))

    def _lift(self, step: Step, args: Any, tensor: Any) -> Any:
        """A tensor made from Python's values, which are guarded, or one that wraps a NumPy array."""
        wraps = not tensor.untyped_storage().resizable()
        if wraps and (array := self._arrays.get(tensor.data_ptr())) is not None:
            if tensor_compare.layout(array) != tensor_compare.layout(tensor):
                raise Unfit("takes arrays that overlap")
            self.wrapped_inputs.append(array)
            self.equate(tensor := array.detach(), array)  # its views must be seen to lie in the input
            return tensor
        slot, is_here = self._add(tensor), tensor.device == self.device
        self.tape.constants.append(constant := tensor.clone())
        self.tape.has_waited |= is_here
        (self.tape.steps if is_here else self.tape.host_steps).append(op_tape.step(torch.clone, [constant], slot))
        self.tape.on_host.update([] if is_here else [slot])
        if wraps:
            self.outside[slot], self._wrapped[slot] = tensor, constant
        return tensor

    def _nonzero(self, step: Step, args: Any, tensor: Any) -> Any:
        if step.operator is not aten.nonzero.default or step.reads[0] in self.tape.on_host or not args[0].dim():
            return PASS
        self._masks.add_nonzero(step.reads[0], tensor, self._add(tensor))
        return tensor

    def _masked_fill(self, step: Step, args: Any, tensor: Any) -> Any:
        """While it is recorded, `cross_entropy` with weights and smoothing sums ignored targets' weights as zeros.
        Otherwise it leaves them out, which rounds differently. So the tape assumes that there are none."""
        is_targets = args[0].dtype is torch.int64 and masks.place()[1] is _CROSS_ENTROPY
        if is_targets and self.do(aten._local_scalar_dense.default, self.do(aten.any.default, args[1])):
            raise Unfit("smooths weighted labels, and ignores some")
        return PASS

    def _refuse_singular_values(self, step: Step, args: Any, result: Any) -> Any:
        """A norm that needs only singular values has the vectors computed too, while it is recorded."""
        raise Unfit("computes singular values")

    def _set(self, step: Step, args: Any, tensor: Any) -> Any:
        """cuDNN's RNNs get their weights as one new tensor over the parameters' common storage."""
        if not any(_storage_of(each) == _storage_of(tensor) for each in self._reachable.values()):
            raise Unfit("gives a tensor another storage")
        self._slots.pop(tensor._cdata)
        self.tape.externals[self._add_outside(tensor)] = tensor
        return tensor

    def _as_strided(self, step: Step, args: Any, tensor: Any) -> Any:
        root = self.placements[step.reads[0]].root
        if step.reads[0] in self.tape.on_host or root not in self.tape.inputs:
            return PASS
        is_absolute = len(args) > 3 and "as_strided" in masks.place()[1].co_names
        if is_absolute or not tensor_compare.lies_within(tensor, self.outside[root]):
            raise Unfit("looks beyond its input")
        geometry = tensor.shape, tensor.stride(), tensor.storage_offset() - args[0].storage_offset()
        self.tape.steps.append(
            op_tape.step(op_tape.relative_view, [step.reads[0], *geometry], self._add(tensor, step.reads))
        )
        return tensor

    def undo_writes(self) -> None:
        with torch.no_grad(), _C._AutoDispatchBelowADInplaceOrView():
            for part, earlier in reversed(self.written.values()):
                part.copy_(earlier)
        roots = tuple(self.outside[root] for root in self.versions)
        releases.set_versions(roots, tuple(self.versions.values()))


_SPECIAL: dict[str, Callable[[Recorder, Step, Any, Any], Any]] = {
    "_local_scalar_dense": Recorder._read,
    "equal": Recorder._equal,
    "lift_fresh": Recorder._lift,
    "_linalg_svd": Recorder._refuse_singular_values,
    "set_": Recorder._set,
    "nonzero": Recorder._nonzero,
    "masked_fill": Recorder._masked_fill,
    "as_strided": Recorder._as_strided,
}


@functools.cache
def _may_refuse(operator: Any) -> bool:
    return bool(_may_be_sized_by_values(operator) or operator.namespace != "aten")


@functools.cache
def _is_simple(operator: Any) -> bool:
    traits, results = op_tape.traits(operator), [str(each.type) for each in operator._schema.returns]
    is_special = (
        traits.written or traits.is_random or traits.is_composite or traits.name in (*_SPECIAL, *masks.INDEXING)
    )
    if results == ["Tensor"] and not (is_special or _may_refuse(operator)):
        _SIMPLE.add(id(operator))
    return id(operator) in _SIMPLE
