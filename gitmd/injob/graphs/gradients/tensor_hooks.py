"""One node stands for many, so the engine reaches tensors that the program's own pass would not, and calls their hooks
with None. Such calls are left out. It also reaches all weights at once, and must be told their order."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...torchutil.tensor_compare import Tensor

OBSTACLE = "has hooks on its weights"
_HOOKS = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def are_on_any(weights: Sequence[Tensor]) -> bool:
    return any(itertools.chain.from_iterable(map(_HOOKS, weights)))


def order_leaves(context: Any) -> None:
    """For this pass. The engine runs the highest number first, and all leaves have the highest that there is."""
    last_uses = {node: use for use, (node, _) in enumerate(context.next_functions) if hasattr(node, "variable")}
    for node, use in last_uses.items():
        if (number := node._sequence_nr()) == 2**64 - 1:
            node._set_sequence_nr(number - use)
            torch.autograd.Variable._execution_engine.queue_callback(functools.partial(node._set_sequence_nr, number))


class _Hooks(collections.OrderedDict[int, Any]):
    def __setitem__(self, number: int, hook: Any) -> None:
        is_counting = getattr(hook, "__module__", "") == "torch.autograd.graph"  # on a call for each node that runs
        super().__setitem__(number, hook if is_counting else functools.partial(_unless_none, hook))


def shield_output(output: Tensor) -> None:
    """Keeps None from the hooks of an output that shares its node with others. Call it before the first is added."""
    output._backward_hooks = _Hooks()


def shield_leaves(context: Any, gradients: Sequence[Tensor]) -> None:
    """For this pass, keeps None from the hooks of the leaves that the program's own pass would not have reached."""
    unreached = [node for (node, _), each in zip(context.next_functions[1:], gradients) if each is None and node]
    behind_casts = [each for node in unreached for each, _ in node.next_functions[:1]]
    for node in (*unreached, *behind_casts):
        hooks = getattr(getattr(node, "variable", None), "_backward_hooks", None) or {}
        for number, hook in list(hooks.items()):
            hooks[number] = functools.partial(_unless_none, hook)
            torch.autograd.Variable._execution_engine.queue_callback(functools.partial(_restore, hooks, number))


def _unless_none(hook: Callable[[Tensor], Any], gradient: Tensor) -> Any:
    return None if gradient is None else hook(gradient)


def _restore(hooks: dict[int, Any], number: int) -> None:
    while getattr(hooks.get(number), "func", None) is _unless_none:
        hooks[number] = hooks[number].args[0]
