"""Repeats a recorded call's operators, forward and backward, on the model's present weights, and sketches the results.

It runs no code of the program's, writes only to copies, and gives no gradient to the program's tensors. Each value is
dropped after its last use, and each gradient once it is sketched, so it needs about the memory of the call itself.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from ...graphs.tape import assumed_reads, op_tape
from ...graphs.tape.op_tape import Slot, Step
from ...torchutil.process_state import PASS, Unfit
from ...torchutil.random_state import RandomState
from ...torchutil.tensor_compare import Tensor
from .operators import random_gradient
from .recorded_call import RecordedCall
from .sketch import Sketch

_C = torch._C
Attend = Callable[..., Any]
"""Takes the arguments of `scaled_dot_product_attention`. It returns PASS for the recorded kernel to run."""


class Results(NamedTuple):
    outputs: list[Sketch]  # the last is of all that the call writes to buffers and inputs
    gradients: Sketch

    def deviation(self, baseline: Results) -> float:
        """The worst of each output, and of the gradients together."""
        if not baseline.gradients.is_finite:
            raise Unfit("has gradients that are not finite")
        return max(map(Sketch.deviation, (*self.outputs, self.gradients), (*baseline.outputs, baseline.gradients)))


def repeat(call: RecordedCall, attend: Attend | None = None) -> Results:
    """With the random numbers that the call drew. The program's streams are put back."""
    streams = RandomState(call.device)
    try:
        call.random.restore()
        with torch.inference_mode(call.is_inference), _C._DisableAutocast():
            results = Results([], Sketch(call.device))
            if losses := _forward(call, attend, results):
                torch.autograd.backward(losses)
            return results
    except assumed_reads.Mismatch:
        raise Unfit("reads values that vary") from None
    finally:
        streams.restore()


def _forward(call: RecordedCall, attend: Attend | None, results: Results) -> list[Tensor]:
    """Returns a number for each output that gets a gradient, from which the backward pass starts."""
    values = {slot: _source(call, slot, results.gradients) for slot in call.sources}
    kept = [*call.outputs, *call.changed]
    op_tape.run([*call.tape.host_steps, *_steps(call, attend, kept)], values, kept)
    for group in (*([slot] for slot in call.outputs), call.changed):
        results.outputs.append(sketch := Sketch(call.device))
        for slot in group:
            sketch.add(values[slot], slot)
    seeded = call.seeds or [slot for slot, has_gradient in call.outputs.items() if has_gradient]
    return [_loss(values[slot], call.seeds.get(slot)) for slot in seeded]


def _source(call: RecordedCall, slot: Slot, gradients: Sketch) -> Tensor:
    def note(leaf: Tensor) -> None:
        gradients.add(leaf.grad, slot)
        leaf.grad = None

    source = call.sources[slot]
    if source.values.shape != source.shape:  # the recorded indices might be out of its range
        raise Unfit("changes the size of a weight")
    tensor = source.values.detach().to(source.device)
    if source.requires_grad and not call.is_inference:
        tensor.requires_grad_().register_post_accumulate_grad_hook(note)
    return tensor.clone() if slot in call.changed else tensor


def _loss(output: Tensor, seed: Tensor | None) -> Tensor:
    """Its gradient is the program's, or else random. Neither that nor the output is held through the backward pass."""
    total, shape, dtype, device = output.sum(), output.shape, output.dtype, output.device

    def gradient(*_: Any) -> tuple[Tensor]:
        return (random_gradient(shape, dtype, device) if seed is None else seed.to(device, copy=True),)

    total.grad_fn.register_hook(gradient)
    return total


def _steps(call: RecordedCall, attend: Attend | None, kept: Sequence[Slot]) -> Iterator[Step]:
    """A tape runs below autograd, so each step is given the dispatcher's present state back."""
    keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()

    def with_autograd(step: Step) -> Step:
        def run(*args: Any, **kwargs: Any) -> Any:
            with _C._ForceDispatchKeyGuard(*keys):
                return _run(step.operator, attend, args, kwargs)

        return step._replace(operator=run, grad_mode=step.grad_mode or not op_tape.is_operator(step))

    if any(
        op_tape.is_operator(each) and op_tape.traits(each.operator).name == "_safe_softmax" for each in call.tape.steps
    ):
        attend = None  # some attention has no fused kernel on the tape, and its other kernel could not be measured
    steps = list(map(with_autograd, call.tape.steps))
    last_reads = {slot: place for place, step in enumerate(steps) for slot in step.reads} | dict.fromkeys(
        kept, len(steps)
    )
    for number, group in itertools.groupby(range(len(steps)), call.checkpoints.get):
        places = list(group)
        part = steps[places[0] : places[-1] + 1]
        if number is None:
            yield from part
        else:
            yield with_autograd(_checkpointed(part, {slot for slot, place in last_reads.items() if place > places[-1]}))


def _run(operator: Any, attend: Attend | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if attend and isinstance(operator, torch._ops.OpOverload):
        traits = op_tape.traits(operator)
        if traits.name.startswith("_scaled_dot_product_"):
            given = dict(zip(traits.arguments, args), **kwargs)
            options = {name: given[name] for name in ("dropout_p", "is_causal", "scale") if name in given}
            mask, is_grouped = given.get("attn_bias", given.get("attn_mask")), args[0].shape[1] != args[1].shape[1]
            if (result := attend(*args[:3], mask, enable_gqa=is_grouped, **options)) is not PASS:
                return result
    result = operator(*args, **kwargs)
    if operator is assumed_reads.differs and result:  # at once: the next operator might hit an assertion on the device
        raise assumed_reads.Mismatch
    return result


def _checkpointed(steps: Sequence[Step], needed: set[Slot]) -> Step:
    """One step for those that the program ran in a checkpoint."""
    made: set[Slot | None] = set()
    inputs: dict[Slot, None] = {}
    for step in steps:
        inputs.update((slot, None) for slot in step.reads if slot not in made)
        made.update(step.results)
    outputs = [slot for slot in needed if slot in made]

    def run(*tensors: Tensor) -> list[Tensor]:
        op_tape.run(steps, values := dict(zip(inputs, tensors)), outputs)
        return [values[slot] for slot in outputs]

    operator = functools.partial(torch.utils.checkpoint.checkpoint, run, use_reentrant=False)
    return Step(operator, list(inputs), {}, list(inputs), outputs)
