"""The operators that a call ran, in a form that can run again with no Python of the program's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

_C = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_DRAW_BY_VALUES = ("rrelu", "poisson", "binomial", "_standard_gamma", "_sample_dirichlet")
_STATISTICS = ("running_mean", "running_var")  # batch norm changes them, and its schemas do not say so


class Slot(int):
    """A tensor's number on the tape."""


class Slots(list):  # type: ignore[type-arg]
    """An argument that is a list with tensors in it."""


class Placement(NamedTuple):
    """Where a tensor lies. Its `root` is the input, weight or operator's result whose memory it uses."""

    root: Slot
    storage: int
    offset: int
    dtype: Any


class Step(NamedTuple):
    operator: Any  # one of PyTorch's, or a function of gitm's
    args: Sequence[Any]
    kwargs: dict[str, Any]
    reads: Sequence[Slot]
    results: Sequence[Slot | None]
    has_effects: bool = False
    outside_writes: Sequence[tuple[Slot, Any]] = ()  # the parts of weights and buffers that it changes
    grad_mode: bool = False  # as the program had it: some kernels choose their arithmetic by it


def step(operator: Callable[..., Any], args: Sequence[Any], result: Slot) -> Step:
    return Step(operator, args, {}, [each for each in flat(args) if type(each) is Slot], [result])


@dataclass
class Tape:
    steps: list[Step] = field(default_factory=list)
    host_steps: list[Step] = field(default_factory=list)  # these run before the graph, and copy to the GPU
    staged: list[Slot] = field(default_factory=list)  # the results of those copies
    inputs: list[Slot] = field(default_factory=list)
    externals: dict[Slot, Any] = field(default_factory=dict)  # weights and buffers, which are used where they are
    constants: list[Any] = field(default_factory=list)  # the tensors on the GPU that steps hold themselves
    on_host: set[Slot] = field(default_factory=set)
    mismatch: Slot | None = None  # a flag: some value was not as the call had read it
    has_waited: bool = False  # the call waited for the GPU somewhere, and the tape has no step for that
    size: int = 0

    def new_slot(self) -> Slot:
        self.size += 1
        return Slot(self.size - 1)


class Traits(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    is_random: bool
    is_composite: bool  # made of other operators, which inference mode shows only if asked to


@functools.cache
def traits(operator: Any) -> Traits:
    schema = operator._schema
    names = tuple(each.name for each in schema.arguments)
    written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    written += [name for name in (*_STATISTICS, "dropout_state") if name in names and "backward" not in schema.name]
    has_kernel = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, operator.name())
    is_composite = operator.namespace == "aten" and has_kernel(_COMPOSITE) and not has_kernel(_C.DispatchKey.CPU)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    return Traits(schema.name.partition("::")[2], names, tuple(dict.fromkeys(written)), is_random, is_composite)


def is_operator(each: Step) -> bool:
    """Not one of the functions that gitm adds to a tape."""
    return isinstance(each.operator, torch._ops.OpOverload)


def is_random(steps: Iterable[Step]) -> bool:
    return any(each.has_effects and is_operator(each) and traits(each.operator).is_random for each in steps)


def draws_by_values(tape: Tape) -> bool:
    """Whether the amount of random numbers that it takes may depend on a tensor's values, as it does on a CPU."""
    operators = (each.operator for each in (*tape.steps, *tape.host_steps) if each.has_effects and is_operator(each))
    return any(traits(each).name.startswith(_DRAW_BY_VALUES) for each in operators)


def statistics(tape: Tape) -> Iterator[Slot]:
    """Those that its batch norms are given."""
    for each in filter(is_operator, tape.steps):
        if _STATISTICS[0] in (known := traits(each.operator)).written:
            given = dict(zip(known.arguments, each.args), **each.kwargs)
            yield from (given[name] for name in _STATISTICS if type(given.get(name)) is Slot)


def flat(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from flat(item)
    else:
        yield value


def relative_view(base: Any, shape: Sequence[int], stride: Sequence[int], offset: int) -> Any:
    """`as_strided`, but with an offset from the start of `base`, whose copy may lie elsewhere in its storage."""
    return base.as_strided(shape, stride, base.storage_offset() + offset)


def pruned(steps: Sequence[Step], wanted: Iterable[Slot | None]) -> list[Step]:
    needed, kept = set(wanted) - {None}, []
    for each in reversed(steps):
        if each.has_effects or not needed.isdisjoint(each.results):
            needed.update(each.reads)
            kept.append(each)
    return kept[::-1]


def _filled(argument: Any, values: dict[Slot, Any]) -> Any:
    if type(argument) is Slots:
        return [values[each] if type(each) is Slot else each for each in argument]
    return values[argument] if type(argument) is Slot else argument


def run(steps: Sequence[Step], values: dict[Slot, Any], kept: Iterable[Slot]) -> None:
    """Each value is dropped after its last use, unless it is `kept`. Autograd sees nothing, and no version moves."""
    seen, drops = {None, *kept}, []
    for each in reversed(steps):
        drops.append([slot for slot in (*each.results, *each.reads) if slot not in seen])
        seen.update(drops[-1])
    with _C._DisableAutocast(), _C._AutoDispatchBelowADInplaceOrView(), torch.no_grad():
        for (operator, args, kwargs, _, results, _, _, grad_mode), dropped in zip(steps, reversed(drops)):
            _C._set_grad_enabled(grad_mode)
            args = [values[a] if type(a) is Slot else _filled(a, values) if type(a) is Slots else a for a in args]
            if kwargs:
                kwargs = {name: _filled(value, values) for name, value in kwargs.items()}
            made = getattr(operator, "_op", operator)(*args, **kwargs)
            if type(made) is torch.Tensor:
                values[results[0]] = made  # type: ignore[index]
            else:
                values.update((slot, value) for slot, value in zip(results, flat(made)) if slot is not None)
            del made, args, kwargs
            for slot in dropped:
                values.pop(slot, None)
