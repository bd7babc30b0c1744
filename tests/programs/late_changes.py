"""`late_changes.py DEVICE [CASE...]`: changes things between the two passes, or first does so in a recorded call.

Each case prints a digest of all that it can observe. One whose name begins with `replays_` must be replayed.
"""

import contextlib
import contextvars
import functools
import gc
import hashlib
import os
import sys
import threading
from collections import deque

import numpy
import silent_writes
import torch
import torch.utils.checkpoint
from no_region import no_region
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

DEVICE = sys.argv[1]
STEPS, LATE, WIDTH = 14, 11, 8
CASES, digest = {}, hashlib.sha256()
checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)


def case(function):
    CASES[function.__name__] = function
    return function


@no_region
def see(*values):
    for value in values:
        digest.update(repr(value.tolist() if torch.is_tensor(value) else value).encode())


@no_region
def batch(rows=4):
    return torch.tensor(torch.randn(rows, WIDTH).tolist(), device=DEVICE)


def work(x):
    return x.sin().cos().tanh().exp().sqrt()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.scale = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), 1.0

    def forward(self, x, shift=0):
        return self.second(nn.functional.dropout(self.first(x).tanh() * self.scale, 0.25) + shift).sin() + x


def has_no_saving_hooks():
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("there are some"):
            return True
    except RuntimeError:
        return False


@no_region
def model_of(forward):
    """Of a class of its own, so that no case is judged by another."""
    model = type("Model", (nn.ModuleList,), {"forward": forward})([Block(), Block()])
    return model.to(DEVICE)


@no_region
def train(model, between=None, rows=4, before=None, late=(LATE,)):
    """`between` acts between the two passes of the `late` steps, and `before` ahead of the first of them."""
    for step in range(STEPS):
        if before and step == late[0]:
            before(model)
        x = batch(rows)
        y, hidden = model(x)
        loss = y.float().square().sum()
        if between and step in late:
            with torch.no_grad():
                between(model, x, hidden)
        model.zero_grad()
        try:
            loss.backward()
        except RuntimeError as error:
            see(type(error).__name__, str(error)[:60])
        else:
            see(loss, *(each.grad for each in model.parameters()))


def checkpointed(self, x):
    hidden = checkpoint(self[0], x) * 2
    shift = hidden.detach().cos() * self[0].first.bias.detach()
    return checkpoint(functools.partial(self[1], shift=shift), hidden) + 1, hidden


def unchecked(self, x):
    hidden = self[0](x) * 2
    return self[1](hidden) + 1, hidden


@no_region
def fused_step(model, *_):
    """It moves no version."""
    torch.optim.SGD(model.parameters(), 0.01, fused=True).step()


def shrink(model):
    for each in model.parameters():
        each.data.mul_(0.9).sub_(0.01)


@no_region
def lose_memory():
    """As the allocator does when it runs short, which nobody is told of."""
    if DEVICE == "cuda":
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(1 << 40, dtype=torch.uint8, device=DEVICE)
    else:
        getattr(sys.modules.get("gitm_counts"), "lose_memory", int)()


@no_region
def changes(forward, change, rows, is_lost, **options):
    def between(*args):
        change(*args)
        if is_lost:
            lose_memory()

    train(model_of(forward), no_region(between), rows, **options)


# It comes first, before any checkpoint has made gitm watch for writes.
if DEVICE == "cpu":
    CASES["checkpoint_reads_an_early_export"] = lambda: writes_silently(silent_writes.export)

ANNOUNCED = {
    "data": lambda model, x, hidden: model[0].first.bias.data.add_(1),
    "weight_data": lambda model, x, hidden: model[0].first.weight.data.mul_(2),
    "swap": lambda model, x, hidden: setattr(model[0].first.bias, "data", model[0].first.bias + 1),
    "fused_step": fused_step,
}
OTHERS = {
    "weight": lambda model, x, hidden: model[0].second.weight.mul_(2),
    "bias": lambda model, x, hidden: model[0].first.bias.add_(1),
    "bias_and_attribute": lambda model, x, hidden: (model[0].first.bias.add_(1), setattr(model[1], "scale", 2.0)),
    "input": lambda model, x, hidden: x.add_(1),
    "input_data": lambda model, x, hidden: x.data.add_(1),
    "output": lambda model, x, hidden: hidden.add_(1),
    "output_data": lambda model, x, hidden: hidden.data.add_(1),
}
for name, change in (ANNOUNCED | OTHERS).items():
    for rows in (2, 64):  # the saved values are copied out at once, or stay in the graph's memory
        CASES[f"replays_checkpoints_{name}_{rows}"] = functools.partial(changes, checkpointed, change, rows, False)
for name, change in (ANNOUNCED | {name: OTHERS[name] for name in ("weight", "bias")}).items():
    for forward in (checkpointed, unchecked):
        CASES[f"replays_lost_{forward.__name__}_{name}"] = functools.partial(changes, forward, change, 64, True)


@no_region
def adds_a_hook(model, *_):
    model[0].first.register_forward_hook(lambda module, inputs, output: see("hook", output))


def in_a_container(kind, add, size):
    container = kind(dict.fromkeys(range(size)))
    return lambda: len(container) - size, lambda: add(container, 1)


def in_an_attribute(owner):
    owner.count = 0
    return lambda: owner.count, functools.partial(setattr, owner, "count", 1)


def in_a_cell(count=0):
    def write():
        nonlocal count
        count = 1

    return lambda: count, write


def in_a_default():
    def read(count=0):
        return count

    return read, functools.partial(setattr, read, "__defaults__", (1,))


def in_an_array():
    array = numpy.zeros(2)
    return lambda: float(array[1]), functools.partial(array.fill, 1)


def in_a_context():
    variable = contextvars.ContextVar("count", default=0)
    return lambda: variable.get(), functools.partial(variable.set, 1)


PLACES = {
    f"{kind.__name__}_of_{size}": functools.partial(in_a_container, kind, add, size)
    for kind, add in {list: list.append, set: set.add, deque: deque.append, dict: dict.setdefault}.items()
    for size in (0, 1)
} | {
    "class": lambda: in_an_attribute(type("Settings", (), {})),
    "slot": lambda: in_an_attribute(type("Settings", (), {"__slots__": ["count"]})()),
    "cell": in_a_cell,
    "default": in_a_default,
    "array": in_an_array,
    "context": in_a_context,
}


@no_region
def counts_up(place):
    """The recomputation sees the new count, and the code around it has seen the old one."""
    read, write = place()

    def forward(self, x):
        x = checkpoint(self[1], x) if read() else x
        return checkpoint(lambda x, shift: self[0](x, shift + read()), x, read()) + 1, x

    changes(forward, lambda *_: write(), 64, False)


CASES["replays_checkpoints_hook"] = functools.partial(changes, checkpointed, adds_a_hook, 64, False)
CASES |= {f"replays_checkpoints_{name}": functools.partial(counts_up, place) for name, place in PLACES.items()}


@no_region
def with_a_large_weight():
    """Too large for a backup."""
    model = model_of(lambda self, x: unchecked(self, x + self.table[0]))
    model.register_buffer("table", torch.ones(1 << 18, WIDTH, device=DEVICE))
    return model


@case
def replays_lost_after_an_announced_change_to_a_large_weight():
    train(with_a_large_weight(), no_region(lambda model, *_: (model.table.data.add_(1), lose_memory())), 64)


@case
def replays_lost_after_a_change_has_been_seen():
    steps = []

    @no_region
    def between(model, *_):
        model.table.add_(1)
        if len(steps) == LATE:
            lose_memory()
        steps.append(None)

    train(with_a_large_weight(), between, 64, late=range(STEPS))


def lost_at_the_first_change_to_a_large_weight():
    """Not among the cases, since the values cannot be had again. It prints the error."""
    model = with_a_large_weight()
    for step in range(STEPS):
        loss = model(batch(64))[0].sum()
        if step == LATE:
            model.table.add_(1)
            lose_memory()
        try:
            loss.backward()
        except torch.OutOfMemoryError as error:
            print(step, error)


@case
def replays_lost_after_another_call_has_cast_a_changed_weight():
    model = model_of(unchecked)
    for step in range(STEPS):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(batch(64))[0].float().square().sum()
        if step == LATE:
            model[0].first.bias.detach().add_(1)
        with torch.autocast(DEVICE, torch.bfloat16):
            see(model(batch(32))[0])
        if step == LATE:
            lose_memory()
        see(*torch.autograd.grad(loss, list(model.parameters())))


@no_region
def writes_silently(way, prepared_at=0, late=(LATE,)):
    model, writers = model_of(checkpointed), []
    for step in range(STEPS):
        writers += [way(model[0].first.bias)] if step == prepared_at else []
        loss = model(batch())[0].square().sum()
        if step in late:
            with torch.no_grad():
                writers[0]()
        see(*torch.autograd.grad(loss, list(model.parameters())))


for name, way in silent_writes.ways(DEVICE).items():
    CASES[f"replays_checkpoints_{name}"] = functools.partial(writes_silently, way)
for name, way in silent_writes.aliases(DEVICE).items():
    CASES[f"replays_checkpoints_until_{name}"] = functools.partial(writes_silently, way, LATE)
CASES["replays_checkpoints_until_a_kept_address_is_used"] = functools.partial(
    writes_silently, silent_writes.kept_address, LATE, range(LATE, STEPS)
)


@no_region
def frozen_alias(tensor):
    alias = tensor.data
    gc.freeze()
    return lambda: alias.add_(1)


@case
def checkpoint_has_an_alias_that_the_collector_does_not_list():
    writes_silently(frozen_alias)
    gc.unfreeze()
    gc.collect()


@case
def replays_a_write_from_a_call_that_is_being_recorded():
    for earlier_calls in range(1, 5):
        model, writer = model_of(unchecked), model_of(lambda self, weight: work(work(weight.data.add_(1))))

        @no_region
        def before(model, writer=writer, count=earlier_calls):
            with torch.no_grad():
                for _ in range(count):
                    writer(model[0].first.bias)

        train(model, functools.partial(lambda model, *_, write: write(model, count=1), write=before), 64, before)


@case
def replays_checkpoints_whose_statistics_are_updated():
    model = model_of(lambda self, x: (checkpoint(lambda x: self[0](self.norm(x)), x), x))
    model.norm = norm = nn.BatchNorm1d(WIDTH, device=DEVICE).eval()
    update = functools.partial(nn.functional.batch_norm, running_mean=norm.running_mean, running_var=norm.running_var)
    train(model, no_region(lambda *_: update(batch(), training=True)))


@case
def checkpoint_reads_another_librarys_memory():
    model, owner = model_of(checkpointed), torch.zeros(WIDTH, device=DEVICE)
    address = owner.data_ptr()
    borrowed = torch._C._construct_storage_from_data_pointer(address, owner.device, owner.nbytes)
    model[0].first.bias.data = owner.new_empty(0).set_(borrowed)
    train(model, no_region(lambda *_: silent_writes.store(address, owner.device, 2)))


@case
def replays_a_function_that_changes_weights():
    train(model := model_of(checkpointed), before=no_region(lambda _: None))
    with torch.no_grad():
        for _ in range(STEPS):
            see(batch())
            shrink(model)
    train(model, no_region(lambda model, *_: shrink(model)))


@case
def replays_until_an_alias_is_held():
    held = []
    train(
        model_of(checkpointed),
        no_region(lambda *_: held[0].add_(1)),
        before=no_region(lambda model: held.append(model[0].first.bias.data)),
    )


@case
def replays_until_an_input_has_an_alias():
    model = model_of(checkpointed)
    for step in range(STEPS):
        x = batch()
        alias = x.data if step == LATE else batch()
        loss = model(x)[0].square().sum()
        alias.add_(1)
        loss.backward()
        see(*(each.grad for each in model.parameters()))


@case
def input_changes_how_many_numbers_come_before_a_checkpoint():
    model = model_of(lambda self, x: checkpointed(self, nn.functional.rrelu(x, training=True)))
    train(model, no_region(lambda model, x, hidden: x.data.abs_()))


@case
def replays_until_a_batched_pass_would_draw_again():
    model = model_of(checkpointed)
    for step in range(STEPS):
        x = batch().requires_grad_()
        y = model(x)[0]
        seeds = torch.ones(2, *y.shape, device=DEVICE) if step == LATE else torch.ones_like(y)
        try:
            see(*torch.autograd.grad(y, x, seeds, is_grads_batched=step == LATE))
        except RuntimeError as error:
            see(str(error)[:60])


@case
def weights_lie_in_a_flat_buffer():
    model, flat = model_of(checkpointed), torch.zeros(2 * WIDTH, device=DEVICE)
    model[0].first.bias.data, model[1].first.bias.data = flat[:WIDTH], flat[WIDTH:]
    train(model, no_region(lambda *_: flat.add_(1)))


@case
def replays_checkpoints_whose_settings_change():
    def forward(self, x):
        return checkpoint(lambda x: self[0](x) * (torch.ones(WIDTH, device=DEVICE) / 3).sin().float(), x), x

    train(model_of(forward), no_region(lambda *_: torch.set_default_dtype(torch.bfloat16)), late=(STEPS - 1,))
    torch.set_default_dtype(torch.float32)


@case
def replays_checkpoints_after_a_read_that_would_now_differ():
    def forward(self, x):
        if self[0].first.bias.sum() < 5:
            x = checkpoint(self[0], x)
        return checkpoint(self[1], x), x

    train(model_of(forward), no_region(lambda model, *_: model[0].first.bias.add_(1)), late=(STEPS - 1,))


@no_region
def offloads(take_away):
    """As FSDP does: a block's weights are away from the end of the forward pass until the backward pass gets to it."""

    def forward(self, x):
        hidden = checkpoint(self[0], x) * 2
        return checkpoint(lambda x, turned: self[1](x) @ turned, hidden, self[1].first.weight.t()), hidden

    for late in (3, 4, 5, LATE):
        model = model_of(forward)
        for step in range(late + 1):
            y, hidden = model(batch())
            for block, output in zip(model, (hidden, y)) if step == late else ():  # noqa: B905
                returns = [take_away(each) for each in block.parameters()]
                output.register_hook(lambda _, returns=returns: [each() for each in returns] and None)
            y.square().sum().backward()
            see(*(each.grad for each in model.parameters()))


@case
def replays_checkpoints_whose_weights_are_freed_between_the_passes():
    def free(weight):
        storage, values = weight.untyped_storage(), weight.detach().clone()
        storage.resize_(0)
        return lambda: (storage.resize_(values.nbytes), weight.data.copy_(values))

    offloads(free)


@case
def replays_checkpoints_whose_weights_are_swapped_out_between_the_passes():
    def swap(weight):
        values, weight.data = weight.data, torch.empty(0, device=DEVICE)
        return lambda: setattr(weight, "data", values)

    offloads(swap)


@case
def replays_checkpoints_between_rnns_with_dropout():
    """On a GPU, each recomputation makes the next RNN draw a new state for its dropout."""
    model, rnn = model_of(checkpointed), nn.LSTM(WIDTH, WIDTH, 2, dropout=0.5).to(DEVICE)
    for _ in range(STEPS):
        y = rnn(model(rnn(batch())[0])[0])[0]
        y.sum().backward()
        see(y, model[0].first.bias.grad)


@case
def checkpoint_closes_over_a_loop_variable():
    def forward(self, x):
        for block in self:
            x = checkpoint(lambda x: block(x), x + self[0].first.bias)  # noqa: B023
        return x, x

    train(model_of(forward))


@case
def checkpoint_reads_state_that_the_call_puts_back():
    def forward(self, x):
        scale, self[0].scale = self[0].scale, 2.0
        x = checkpoint(self[0], x)
        self[0].scale = scale
        return self[1](x), x

    train(model_of(forward))


@case
def checkpoint_first_has_an_effect_in_a_recorded_call():
    def counting(self, x, flag):
        if flag.sum() > 0:
            self.calls.append(None)
        return self[0](x)

    for first in range(1, 7):
        model = model_of(lambda self, x, flag: checkpoint(counting, self, x, flag) + 1)
        model.calls = []
        for step in range(8):
            model(batch(), torch.full((1,), float(step >= first), device=DEVICE)).sum().backward()
        see(len(model.calls))


@case
def checkpoint_first_raises_in_a_recorded_call():
    def failing(self, x, flag):
        return self[0](x)[:, :1] @ x if flag.sum() > 0 else self[0](x)

    for first in range(1, 6):
        model = model_of(lambda self, x, flag: checkpoint(failing, self, x, flag) + 1)
        for step in range(8):
            with contextlib.suppress(RuntimeError):
                model(batch(), torch.full((1,), float(step == first), device=DEVICE)).sum().backward()
            see(model[0].first.bias.grad, has_no_saving_hooks())


@case
def replays_checkpoints_and_keeps_none_alive():
    train(model := model_of(checkpointed))
    gc.collect()
    see(sum(type(each).__name__ == "_CheckpointFrame" for each in gc.get_objects()), len(model))


@case
def replays_checkpoints_while_weights_are_averaged_through_data():
    model, average = model_of(checkpointed), torch.zeros(WIDTH, device=DEVICE)
    for _ in range(STEPS):
        average.lerp_(model[0].first.bias.data, 0.5)
        model(batch())[0].sum().backward()
        see(average, model[0].first.bias.grad)


@case
def replays_checkpoints_whose_attribute_a_hook_changes():
    model = model_of(checkpointed)
    for step in range(STEPS):
        model[0].scale = 1.0
        y, _ = model(batch())
        if step >= LATE:
            y.register_hook(no_region(lambda _: setattr(model[0], "scale", 2.0)))
        see(*torch.autograd.grad(y.sum(), list(model.parameters())))


@case
def replays_checkpoints_with_a_pass_on_another_thread():
    model = model_of(checkpointed)
    for step in range(STEPS):
        loss = model(batch(64))[0].sum()
        if step == STEPS - 1:
            with torch.no_grad():
                model[0].first.bias.add_(1)
        if step >= LATE:
            (thread := threading.Thread(target=loss.backward)).start()
            thread.join()
        else:
            loss.backward()
        see(*(each.grad for each in model.parameters()))


class Fragile(torch.autograd.Function):
    is_broken = False

    @staticmethod
    def forward(_, x):
        return x * 2

    @staticmethod
    def backward(_, gradient):
        if Fragile.is_broken:
            raise RuntimeError("broken")
        return gradient * 2


@no_region
def raises_half_way(rows=4, calls=1, has_inputs=False, is_cast=False, is_by_version=True):
    """Of the weights, some have all their gradients before the error, some a part, and some none."""

    def forward(self, x):
        hidden = Fragile.apply(self[0].second(self[0].first(x).tanh()) * self[1].second.bias)
        return self[1].first(self[0].first(hidden).sin()).tanh()

    model, outer = model_of(forward), nn.Linear(WIDTH, WIDTH).to(DEVICE)
    weights = [*model.parameters(), *outer.parameters()]
    for step in range(STEPS):
        x = batch(rows)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_cast):
            loss = (x * outer.bias).sum()
            for _ in range(calls):
                loss = loss + model(x @ outer.weight).float().square().sum()
        loss = loss + model[0].first.bias.square().sum() + model[1].first.bias.square().sum()
        Fragile.is_broken = step == LATE and not is_by_version
        if step == LATE and is_by_version:
            model[1].second.bias.detach().add_(1)
        for _ in range(1 + (step == LATE)):  # the second finds part of the graph freed
            try:
                loss.backward(inputs=weights if has_inputs else None)
            except RuntimeError as error:
                see(str(error)[:60])
            see(*(each.grad for each in weights))


for name, options in {
    "": {},
    "_in_the_graphs_memory": {"rows": 64},
    "_after_two_calls": {"calls": 2},
    "_with_inputs": {"has_inputs": True},
    "_with_inputs_after_two_calls": {"has_inputs": True, "calls": 2},
    "_under_autocast": {"is_cast": True},
    "_under_autocast_after_two_calls": {"is_cast": True, "calls": 2},
    "_in_python": {"is_by_version": False},
}.items():
    CASES[f"replays_a_pass_that_raises{name}"] = functools.partial(raises_half_way, **options)


@no_region
def raises_between_outputs(changed, has_inputs=False):
    """The two outputs are computed in turns, so their stages overlap in autograd's order."""

    def forward(self, x):
        one = other = x * self.scales[0]
        for scale, block in zip(self.scales[1:], self):  # noqa: B905 (Python 3.9)
            one, other = block.first(one).tanh() * scale, block.second(other).sin()
        return one, other, one.cos()

    model = model_of(forward)
    model.scales = [torch.ones(WIDTH, device=DEVICE, requires_grad=True) for _ in range(3)]
    weights = [*model.parameters(), *model.scales]
    for step in range(STEPS):
        loss = sum(each.square().sum() for each in model(batch()))
        if step >= LATE:
            weights[changed].detach().add_(1)
        try:
            loss.backward(inputs=weights if has_inputs else None)
        except RuntimeError as error:
            see(str(error)[:60])
        see(*(each.grad for each in weights))


for changed in (0, 2, 4, 6, 9):
    CASES[f"replays_outputs_that_raise_at_{changed}"] = functools.partial(raises_between_outputs, changed)
CASES["replays_outputs_that_raise_with_inputs"] = functools.partial(raises_between_outputs, 6, True)


class Thing:
    pass


class Box:
    def __init__(self, item):
        self.item = item

    def get(self):
        return self.item


def text_of_result(thing):
    box = Box(thing)
    return str(box.get())


@no_region
def tells_apart(describe, make=Thing):
    known = make()
    model = model_of(lambda self, x, thing: work(x) * (1 + (describe(thing) == self.known)))
    model.known = describe(known)
    with torch.no_grad():
        for step in range(STEPS):
            see(model(batch(), known if step < LATE else make()))


for name, describe in {
    "hash_method": lambda thing: thing.__hash__(),
    "hash_by_name": lambda thing: getattr(thing, "__" + str.lower("HASH") + "__")(),
    "hash_as_a_value": lambda thing: list(map(hash, [thing])),
    "repr": lambda thing: repr(thing),
    "str": lambda thing: str([thing]),
    "format": lambda thing: f"{thing}",
    "percent": lambda thing: "%s" % (thing,),  # noqa: UP031
    "repr_method": lambda thing: object.__repr__(thing),
}.items():
    CASES[f"address_from_{name}"] = functools.partial(tells_apart, describe)
CASES["address_of_a_closure"] = functools.partial(tells_apart, lambda thing: str(thing), lambda: lambda: None)
CASES["address_of_a_returned_closure"] = functools.partial(tells_apart, text_of_result, lambda: lambda: None)
CASES["address_of_a_bare_object"] = functools.partial(tells_apart, lambda thing: f"{thing!r}", object)


@case
def replays_text_without_an_address():
    model = model_of(lambda self, x, thing: work(x) * len(f"layer{thing.number}"))
    with torch.no_grad():
        for _ in range(STEPS):
            (thing := Thing()).number = 1
            see(model(batch(), thing))


@contextlib.contextmanager
def without_onednn():
    """Its LSTM takes bfloat16 only on CPUs with AVX-512."""
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(True)


@no_region
def casts_inside(layer, mode):
    """The layer runs first in a call that is being recorded."""
    for first in range(5):
        model = model_of(lambda self, x, flag: work(self.layer(x[None])[0] if flag.sum() > 0 else x))
        model.layer = layer.to(DEVICE).eval()
        for step in range(7):
            with mode(), torch.autocast(DEVICE, torch.bfloat16), without_onednn():
                see(model(batch(), torch.full((1,), float(step >= first), device=DEVICE)))


for mode in (torch.no_grad, torch.inference_mode):
    for name, make in {
        "lstm": lambda: nn.LSTM(WIDTH, WIDTH),
        "gru": lambda: nn.GRU(WIDTH, WIDTH),
        "encoder": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True),
    }.items():
        CASES[f"autocast_{name}_{mode.__name__}"] = lambda make=make, mode=mode: casts_inside(make(), mode)


@case
def replays_a_weight_that_is_used_with_and_without_its_cast():
    def forward(self, x, flag):
        with torch.autocast(DEVICE, enabled=False):
            x = self[0].first(x)
        return self[0].first(x).tanh() * (2 if flag.sum() > 0 else 3)

    model = model_of(forward)
    for step in range(STEPS):
        loss = 0
        for _ in range(3):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = loss + model(batch(), torch.full((1,), float(step == LATE), device=DEVICE)).float().sum()
        see(*torch.autograd.grad(loss, list(model[0].first.parameters())))


@case
def sets_dispatch_modes_aside_in_a_recorded_call():
    def forward(self, x, flag):
        if flag.sum() > 0:
            with _disable_current_modes():
                x = x + 1
        return work(x)

    for first in range(1, 5):
        model = model_of(forward)
        with torch.no_grad():
            for step in range(6):
                see(model(batch(), torch.full((1,), float(step >= first), device=DEVICE)))
        see(torch._C._len_torch_dispatch_stack())


@case
def conjugates_inside_an_operator():
    def forward(self, x, flag):
        pairs = torch.view_as_complex(x.view(4, -1, 2))
        return work(torch.view_as_real(torch.linalg.vecdot(pairs, pairs.flip(0))) if flag.sum() > 0 else x)

    for first in range(1, 5):
        model = model_of(forward)
        with torch.inference_mode():
            for step in range(6):
                see(model(batch(), torch.full((1,), float(step >= first), device=DEVICE)))


@case
def replays_an_output_that_is_saved_and_then_given_other_data():
    def forward(self, x):
        hidden = work(self[0].first(x)).tanh()  # saved as its own node's result, and as the next one's input
        return work(self[1].first(hidden)), hidden

    train(model_of(forward), lambda model, x, hidden: setattr(hidden, "data", hidden.data * 2))


@case
def replays_independent_outputs_with_a_late_hook_on_a_weight():
    def forward(self, x):
        return work(self[0].first(x)), work(self[1].first(x))

    model = model_of(forward)
    for step in range(STEPS):
        one, other = model(batch())
        if step == LATE:
            model[0].first.weight.register_hook(lambda gradient: gradient * 2)
        other.sum().backward()
        one.sum().backward()
        see(model[0].first.weight.grad, model[1].first.weight.grad)


@case
def replays_independent_outputs_with_hooks_on_the_unused_one():
    model = model_of(lambda self, x: (work(self[0].first(x)), work(self[1].first(x))))
    for _ in range(STEPS):
        one, other = model(batch())
        one.register_hook(no_region(lambda gradient: see("one", gradient)))
        one.register_hook(no_region(lambda _: see("removed"))).remove()
        torch.autograd.graph.register_multi_grad_hook([one, other], no_region(lambda both: see(*both)))
        other.sum().backward()
        one.sum().backward()


@case
def weight_written_before_autocast_casts_it():
    def forward(self, x):
        self[0].first.weight.data.clamp_(-0.1, 0.1)
        return work(self[0].first(work(x))), work(self[1].first(x))

    model = model_of(forward)
    for _ in range(STEPS):
        model[0].first.weight.data.add_(batch(WIDTH))
        with torch.autocast(DEVICE, torch.bfloat16):
            see(*model(batch()))


@case
def replays_a_kernel_that_looks_at_the_grad_mode():
    def forward(self, x):
        with torch.no_grad():
            frozen = self.rnn(x[:, None])[0]
        return work(self[0].first(x)), frozen

    model = model_of(forward)
    model.rnn = torch.nn.LSTM(WIDTH, WIDTH).to(DEVICE)
    for _ in range(STEPS):
        see(*model(batch()))


# After this one, no checkpoint is replayed.
CASES["replays_checkpoints_until_an_extension_is_loaded"] = functools.partial(writes_silently, silent_writes.extension)


def main():
    global digest
    counts = sys.modules.get("gitm_counts")
    for name in sys.argv[2:] or CASES:
        torch.manual_seed(0)
        digest = hashlib.sha256()
        before = counts and counts.next_program() and sum(map(counts.regions.get, models(counts)))
        (CASES.get(name) or globals()[name])()
        see(torch.rand(2), torch.rand(2, device=DEVICE))
        os.write(1, f"{name} {digest.hexdigest()[:16]}\n".encode())
        if counts and sum(map(counts.regions.get, models(counts))) > before:
            print("replayed case", name, file=sys.stderr)


def models(counts):
    """The regions that are a case's whole model."""
    return [name for name in counts.regions if name.endswith(("checkpointed", "unchecked", ">.forward", "<lambda>"))]


if __name__ == "__main__":
    main()
