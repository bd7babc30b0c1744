"""Tests what `graphs` assumes of PyTorch, as far as a CPU can show it. A job also checks each graph on the GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..graphs.gradients import stages
from ..graphs.recording import Reads
from ..graphs.tape import op_tape
from ..graphs.tape.recorder import Recorder
from ..purity.snapshot import Snapshot
from ..torchutil import releases, shared_storages, tensor_compare
from ..torchutil.layout_keys import LayoutKeys
from ..torchutil.process_state import Unfit
from .programs import WIDTH, model


def _expect(holds: object, failure: str) -> None:
    if not holds:
        raise Unfit(failure)


def _tapes_repeat_calls() -> None:
    net, (first, second) = model(), torch.randn(2, 4, WIDTH).unbind()
    recorder = Recorder(first.device, [first], {each._cdata: each for each in net.parameters()})
    with recorder.recording():
        recorded = net(first)
    _expect(not recorder.obstacle, f"a plain model {recorder.obstacle}")
    values, result = {**recorder.tape.externals, recorder.tape.inputs[0]: second}, recorder.slot(recorded)
    torch.manual_seed(0)
    op_tape.run(recorder.tape.steps, values, [result])
    torch.manual_seed(0)
    _expect(tensor_compare.are_identical(values[result], net(second).detach()), "a recorded call gives other bytes")


def _stages_repeat_backward_passes() -> None:
    """The model is called several times, so that summing the gradients in another order would change the result."""
    net = model()
    result, weights = net(net(x := torch.randn(4, WIDTH)) * net(x)), list(net.parameters())
    tip, sources, seed = stages.edge_of(result), list(map(stages.edge_of, weights)), torch.randn_like(result)
    nodes = stages.in_order([tip], sources.__contains__)
    with torch.no_grad():
        ours = stages.totals(stages.cut(nodes, [tip], sources, sources, (), apart=False), {tip: seed})
    theirs = torch.autograd.grad(result, weights, seed)
    _expect(
        tensor_compare.are_all_identical([ours[each] for each in sources], theirs), "autograd sums in another order"
    )


_CHANGES: dict[str, Callable[[Any], object]] = {
    "a new mode": lambda net: net.eval(),
    "a new weight": lambda net: setattr(net[0], "weight", torch.nn.Parameter(torch.ones(WIDTH, WIDTH))),
    "a new layer": lambda net: net.append(torch.nn.ReLU()),
    "a new attribute": lambda net: setattr(net[1], "eps", 0.1),
    "a hook": lambda net: net[0].register_forward_hook(print),
    "a hook for all modules": lambda _: torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: None),
}


def _snapshots_see_changes() -> None:
    for name, change in _CHANGES.items():
        net, x, seen = model(), torch.randn(4, WIDTH), Reads()
        with seen.following():
            net(x)
        seen.check()
        _expect(not seen.obstacle, f"a plain model {seen.obstacle}")
        snapshot = Snapshot(net, seen)
        _expect(snapshot.holds(), "a plain model changes by itself")
        handle = change(net)
        _expect(not snapshot.holds(), f"the guards miss {name}")
        getattr(handle, "remove", int)()


def _guards_see_layouts() -> None:
    keys, x = LayoutKeys(), torch.ones(4, 4)
    for other in (x.t(), x.double(), x[:2], x.clone().requires_grad_()):
        first = [keys.of([x]) for _ in range(3)][-1]
        _expect(keys.of([other]) != first, "the guards miss a new layout")


def _autograd_can_be_read() -> None:
    x = torch.ones(1).add_(1)
    releases.set_versions((x,), (0,))
    _expect(x._version == 0 and releases.saved_tensor_hooks() is None, "autograd's state cannot be put back")
    with torch.autograd.graph.saved_tensors_hooks(id, abs):
        _expect(releases.saved_tensor_hooks() == (id, abs), "autograd's hooks cannot be read")


def _aliases_are_found() -> None:
    alias = (weight := torch.nn.Parameter(torch.ones(1))).data
    _expect(
        shared_storages.find()[0].keys() >= {*map(shared_storages.key, (weight, alias))}, "the guards miss an alias"
    )


def test() -> None:
    _expect(not torch._C._has_cuda or (releases.begin_pool and releases.end_pool), "its allocator has no pools")
    _tapes_repeat_calls()
    _stages_repeat_backward_passes()
    _snapshots_see_changes()
    _guards_see_layouts()
    _autograd_can_be_read()
    _aliases_are_found()
