"""Calls modules in ways meant to fool a replayed graph, and prints a digest of all that each case can observe."""

import collections
import copy
import enum
import gc
import hashlib
import io
import itertools
import os
import pickle
import random
import signal
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import torch
import torch.utils.checkpoint
from hidden_state import WAYS
from no_region import no_region
from torch import nn

DEVICE = sys.argv[1]
STEPS, LATE = 12, 8
CASES, digest = [], hashlib.sha256()
SCALE = 1.0
settings = types.ModuleType("settings")
sys.modules["settings"] = settings


def case(function):
    CASES.append(function)
    return function


def gpu_case(function):
    return case(function) if DEVICE == "cuda" else function


@no_region
def see(*values):
    for value in values:
        if torch.is_tensor(value):
            facts = value.dtype, value.shape, value.stride(), value.requires_grad, value.untyped_storage().nbytes()
            digest.update(repr((facts, value.is_inference())).encode())
            digest.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        else:
            digest.update(repr(value).encode())


@no_region
def block():
    layers = [(nn.Linear(32, 32), nn.LayerNorm(32), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(*itertools.chain(*layers))


class Net(nn.Module):
    """`then` gets the module, its input and the body's output."""

    def __init__(self, then=lambda self, x, y: y):
        super().__init__()
        self.body, self.then, self.count, self.log = block(), then, 0, []
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.to(DEVICE)

    def forward(self, x):
        return self.then(self, x, self.body(x))


@no_region
def fresh(then=None):
    """Of a class of its own, so that no case is judged by another."""
    return type("Model", (Net,), {})(*[then] if then else [])


@no_region
def batch(rows=8):
    return torch.randn(rows, 32, device=DEVICE)


@no_region
def infer(model, late=lambda: None):
    kept = []
    with torch.no_grad():
        for step in range(STEPS):
            if step == LATE:
                late()
            kept.append(model(batch()))
    see(*kept, *model.buffers(), getattr(model, "count", 0))


@no_region
def train(model, loss=None, late=lambda: None, steps=STEPS):
    loss = loss and no_region(loss)  # as a region, it would get a new number at each step and hide the model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, foreach=True)
    for step in range(steps):
        if step == LATE:
            late()
        value = loss(step) if loss else model(batch()).square().mean()
        value.backward()
        see(value, *(each.grad for each in model.parameters()))
        optimizer.step()
        optimizer.zero_grad()
    see(*model.state_dict().values())


@case
def outputs_kept_across_calls():
    infer(fresh())


@case
def three_shapes_and_odd_inputs():
    model, wide = fresh(), torch.randn(64, 65, device=DEVICE)
    with torch.inference_mode():
        for _ in range(6):
            see(*(model(x) for x in (batch(3), batch(5), batch(1).expand(4, 32), wide[:8, 1:33], wide[:32, :8].T)))


@case
def counts_its_calls():
    def then(self, x, y):
        self.count += 1
        return y * self.count

    infer(fresh(then))


@case
def counts_in_a_buffer_a_closure_a_class_and_an_iterator():
    infer(fresh(lambda self, x, y: y * self.calls.add_(1)))
    cell, counter = [0], itertools.count()
    infer(fresh(lambda self, x, y: y * (cell.__setitem__(0, cell[0] + 1) or cell[0])))
    infer(fresh(lambda self, x, y: y * next(counter)))

    def then(self, x, y):
        type(self).total = getattr(type(self), "total", 0) + 1
        return y * self.total

    infer(fresh(then))


@case
def appends_to_a_list():
    model = fresh(lambda self, x, y: self.log.append(y) or y + 1)
    infer(model)
    see(*model.log)


@case
def has_hooks_from_the_start_and_late():
    model, seen = fresh(), []
    model.body[0].register_forward_hook(lambda module, args, out: seen.append(out))
    infer(model)
    model = fresh()
    infer(model, lambda: model.body[3].register_forward_pre_hook(lambda module, args: (args[0] * 2,)))
    handles = []
    infer(fresh(), lambda: handles.append(nn.modules.module.register_module_forward_hook(lambda *a: seen.append(a[2]))))
    handles[0].remove()
    see(*seen)


@case
def draws_on_the_host():
    generator = np.random.default_rng(0)
    for draw in (lambda: random.random(), lambda: np.random.rand(), generator.random, lambda: float(torch.rand(()))):
        infer(fresh(lambda self, x, y, draw=draw: y * draw()))
    infer(fresh(lambda self, x, y: y * 2 if random.random() < 0.1 else y))


@case
def holds_a_library_as_a_value():
    infer(fresh(lambda self, x, y, rng=np.random: y * (1 + (rng.rand() < 0.1))))
    infer(fresh(lambda self, x, y: y * (lambda rng: 1 + (rng.rand() < 0.1))(np.random)))


@case
def reads_hidden_state():
    x = torch.randn(4, 32, device=DEVICE)
    for read, change in WAYS.values():
        model = fresh(lambda self, x, y, read=read: y * read())
        with torch.no_grad():
            see(*(model(x) for _ in range(5)), change(), model(x))


@case
def reads_values_back():
    infer(fresh(lambda self, x, y: y * y.sum().item()))
    infer(fresh(lambda self, x, y: y * y.tolist()[0][0]))
    model = fresh(lambda self, x, y: self.log.append(1) or y if self.calls.add_(1) % 5 == 0 else y)
    infer(model)
    see(model.log)
    infer(fresh(lambda self, x, y: y.flatten()[(y.flatten() > 0).nonzero()]))


@case
def has_sizes_that_depend_on_values():
    for select in (
        lambda y: y[y > 0],
        lambda y: y.masked_select(y > 0),
        lambda y: y.round(decimals=2).unique(),
        lambda y: (y.T[:, :4] > 0).int().unique(dim=0),
        lambda y: (y.T[:, 0] > 0).int().unique_consecutive(dim=0),
        lambda y: torch.where(y > 0)[0],
        lambda y: torch.nonzero(y > 0, as_tuple=True)[0],
        lambda y: y.flatten().repeat_interleave((y.flatten() > 0).long()),
        lambda y: (y[0, :1].abs() * 99).long().bincount(),
        lambda y: nn.functional.one_hot((y[0, 0].abs() * 99).long()),
    ):
        for mode in (torch.no_grad, torch.inference_mode):  # the second shows operators before they are decomposed
            with mode():
                infer(fresh(lambda self, x, y, select=select: y * len(select(y))))


@case
def gathers_and_is_told_its_sizes():
    def then(self, x, y):
        best = y.argmax(1)
        twice = y.repeat_interleave(torch.full_like(best, 2), 0, output_size=16)
        with_ends = torch.cat([best, best.new_tensor([0, 31])])  # on a CPU, `one_hot` reads the least and the greatest
        return twice[best % 16] * nn.functional.one_hot(with_ends, 32)[:-2]

    with torch.inference_mode():
        infer(fresh(then))


@case
def changes_behaviour_late():
    def by_global(self, x, y):
        return y * SCALE

    def by_import(self, x, y):
        from settings import gain

        return y * gain

    infer(fresh(by_global), lambda: globals().update(SCALE=2.0))
    settings.gain = 1.0
    infer(fresh(by_import), lambda: setattr(settings, "gain", 3.0))
    infer(fresh(lambda self, x, y: y * getattr(settings, "ga" + "in".lower())), lambda: setattr(settings, "gain", 4.0))
    model = fresh(lambda self, x, y: y * self.log[0]["options"].scale)
    model.log.append({"options": types.SimpleNamespace(scale=0.0)})
    infer(model, lambda: setattr(model.log[0]["options"], "scale", -0.0))
    table = np.ones(3)
    infer(fresh(lambda self, x, y: y * table[1]), lambda: table.fill(5))
    infer(fresh(lambda self, x, y: y * len(os.environ.get("GAIN", "1"))), lambda: os.environ.update(GAIN="11"))
    local = threading.local()
    infer(fresh(lambda self, x, y: y * getattr(local, "gain", 1)), lambda: setattr(local, "gain", 7))
    model, forward = fresh(), nn.Tanh.forward
    infer(model, lambda: setattr(nn.Tanh, "forward", lambda self, x: x.sin()))
    nn.Tanh.forward = forward
    model = fresh(lambda self, x, y: y * (2 if time.time() > self.count else 1))
    model.count = float("inf")
    infer(model, lambda: setattr(model, "count", 0))


@case
def prints_and_warns():
    text = io.StringIO()
    infer(fresh(lambda self, x, y: print("call", file=text) or y))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        infer(fresh(lambda self, x, y: warnings.warn("careful", stacklevel=1) or y))
    see(text.getvalue(), len(caught))


class Cache:
    def __init__(self, *keys):
        self.keys = list(keys)


@case
def returns_a_cache_object():
    pair = collections.namedtuple("pair", "first cache again")
    model, results = fresh(lambda self, x, y: pair(y[:, 0], cache := Cache(y, y[1:]), cache)), []
    with torch.no_grad():
        for _ in range(STEPS):
            results.append(result := model(batch()))
            result.cache.keys[0].mul_(2)
            result.cache.keys.append(result.first)
    see(*(each for result in results for each in result.cache.keys), type(result), result.cache is result.again)


@case
def takes_a_cache_or_changes_its_input():
    class Decoder(Net):
        def forward(self, x, cache):
            keys = cache if isinstance(cache, list) else cache.keys
            keys.append(self.body(x))
            return sum(keys)

    model, cache = Decoder(), Cache()
    with torch.no_grad():
        for _ in range(STEPS):
            see(model(batch(), cache), Decoder.__call__(model, batch(), keys := []), len(keys))
        model = fresh(lambda self, x, y: y + x.mul_(2))
        for _ in range(STEPS):
            see(model(x := batch()), x)
    infer(fresh(lambda self, x, y: x))


@case
def weights_replaced_or_changed_in_place():
    changes = (
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data.add_(1),
        lambda layer: setattr(layer.weight, "data", layer.weight.data * 3),
        lambda layer: setattr(layer.weight, "data", layer.weight.data.T),
        lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight * 4)),
        lambda layer: layer.load_state_dict(nn.Linear(32, 32).state_dict()),
        lambda layer: layer.half().float(),
    )
    for change in changes:
        model = fresh()
        infer(model, lambda model=model, change=change: change(model.body[3]))
    infer(model, lambda: model.body.__setitem__(2, nn.ReLU()))


@no_region
def convolutions():
    layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout(0.2)) for _ in range(2)]
    return nn.Sequential(*itertools.chain(*layers)).to(DEVICE)


@case
def trains_with_dropout_and_batch_norm_and_evaluates():
    model = convolutions()

    def loss(step):
        images = torch.randn(4, 8, 16, 16, device=DEVICE)
        if step % 2:
            with torch.no_grad():
                see(model.eval()(images))
        if step == 13:
            torch.manual_seed(5)
        return model.train()(images).relu_().sum()

    train(model, loss, steps=20)


@case
def two_forwards_before_one_backward():
    model = fresh()
    train(model, lambda step: sum(model(batch()).square().mean() for _ in range(1 if step < LATE else 3)))


@case
def shares_weights_and_inputs_with_the_outside():
    model, first = fresh(lambda self, x, y: self.body(y * x) + x), nn.Linear(32, 32).to(DEVICE)

    def loss(step):
        x = first(batch())
        x = x + model(x) * model.body[0](x)
        return (model.body[0](x) * x).sum()

    train(nn.ModuleList([model, first]), loss)


@case
def has_hooks_on_its_weights_and_freezes_some():
    model, seen = fresh(), []
    model.body[0].weight.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
    model.body[0].bias.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
    train(model, late=lambda: model.body[3].requires_grad_(False))
    see(*seen)


@case
def returns_a_loss_and_later_gets_other_gradients():
    dropout = nn.functional.dropout
    model = fresh(lambda self, x, y: {"loss": dropout(y).square().mean(), "y": y.sin(), "best": y.argmax(1)})

    def loss(step):
        out = model(batch())
        see(out["best"], out["y"], repr(out["loss"]))
        if step == LATE + 2:
            out["loss"].backward(retain_graph=True)
        return out["loss"] if step == LATE else out["y"].sum() + out["loss"]

    train(model, loss)


@case
def returns_features_and_later_wants_their_gradient():
    model = fresh(lambda self, x, y: (self.body(y), y))
    for step in range(STEPS):
        out, features = model(batch())
        loss = out.square().sum() + features.sum()
        see(*torch.autograd.grad(loss, features if step >= LATE else list(model.parameters())))


@case
def gets_a_second_loss_or_a_second_pass_late():
    model = fresh(lambda self, x, y: (y, self.body[0].weight.abs().sum()))
    train(model, lambda step: sum(each.square().mean() for each in model(batch())[: 1 + (step >= LATE)]))

    class Towers(Net):
        def forward(self, a, b):
            return self.body(a), self.body(b)

    model, first = Towers(), block().to(DEVICE)
    for step in range(STEPS):
        losses = [each.square().sum() for each in model(first(batch()), first(batch()))]
        for loss in losses if step >= LATE else [sum(losses)]:
            loss.backward()
        see(first[0].weight.grad)


@case
def adds_two_weights_and_clips():
    model = fresh(lambda self, x, y: y @ (self.base + self.delta))
    model.base, model.delta = (nn.Parameter(torch.randn(32, 32, device=DEVICE)) for _ in range(2))
    for _ in range(STEPS):
        model.zero_grad()
        model(batch()).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        see(model.base.grad, model.delta.grad)


@case
def writes_behind_autograds_back():
    class Clamped(Net):
        def forward(self, x):
            self.body[3].weight.data.clamp_(-0.1, 0.1)
            return self.body(x)

    model = Clamped()
    train(model, lambda step: (model(batch()) - torch.no_grad()(model)(batch())).square().mean())

    def assigns(self, x, y):
        y = y * self.calls
        y.data = y.data.clamp(-2, 2)
        return y + 1

    model = fresh(assigns)
    infer(model, lambda: model.calls.fill_(10))
    model = fresh(lambda self, x, y: setattr(x, "requires_grad", True) or y * x)
    for _ in range(STEPS):
        model(x := batch()).sum().backward()
        see(x.grad)
    model = fresh(lambda self, x, y: y @ self.queue.clone())
    model.register_buffer("queue", torch.randn(32, 32, device=DEVICE))

    def loss(step):
        value = model(batch()).square().mean()
        model.queue.normal_()
        if step == LATE:
            torch.cuda.empty_cache()
        return value

    train(model, loss)


@case
def uses_an_input_thrice_under_autocast():
    model = fresh(lambda self, x, y: self.body[0](x) * self.body[3](x) + y).requires_grad_(False)
    first = nn.LayerNorm(32).to(DEVICE)

    def loss(step):
        x = first(batch())
        with torch.autocast(DEVICE, torch.bfloat16):
            return model(x).float().square().mean()

    train(first, loss)


@case
def has_an_output_that_gets_no_gradient():
    model = fresh(lambda self, x, y: (y, self.head(y)))
    model.head = nn.Linear(32, 4).to(DEVICE)
    train(model, lambda step: model(batch())[0].square().sum())


@case
def is_differentiated_twice():
    model = fresh()

    def loss(step):
        x = batch().requires_grad_()
        [slope] = torch.autograd.grad(out := model(x).sum(), x, create_graph=True)
        return out + slope.square().sum()

    train(model, loss)


@case
def is_differentiated_twice_late():
    model = fresh()
    weights = list(model.parameters())
    for step in range(STEPS):
        loss = model(batch()).square().mean()
        if step >= LATE:
            slopes = torch.autograd.grad(loss, weights, create_graph=True)
            see(*torch.autograd.grad(slopes, weights, list(map(torch.randn_like, weights)), retain_graph=True))
        see(*torch.autograd.grad(loss, weights))


@case
def gets_a_vectorized_jacobian():
    model = fresh()
    for _ in range(STEPS):
        see(torch.autograd.functional.jacobian(model, batch(2), vectorize=True))


@case
def reads_the_value_of_an_enum():
    schedule = enum.Enum("Schedule", {"WARM": {"temperature": 1.0}})
    model = fresh(lambda self, x, y: y / schedule.WARM.value["temperature"])
    infer(model, lambda: schedule.WARM.value.update(temperature=0.5))


@case
def asks_whether_its_input_is_an_attribute():
    model = fresh(lambda self, x, y: y + self.body(self.known) + (x is self.known))
    model.known = batch()
    train(model, lambda step: model(model.known if step != LATE else model.known.clone()).square().mean())


@case
def has_its_output_changed_through_data():
    model = fresh(lambda self, x, y: y.sigmoid())  # whose backward pass reads its output

    def loss(step):
        (out := model(batch())).data.clamp_(0.4, 0.6)
        return out.log().mean()

    train(model, loss)


@case
def has_its_weights_swapped_before_the_backward_pass():
    model = fresh()
    weights = [(each, each.data, each.data.clone()) for each in model.parameters()]

    def loss(step):
        for weight, full, rounded in weights:
            weight.data = rounded.copy_(full.round(decimals=1))
        value = model(batch()).square().mean()
        for weight, full, _ in weights:
            weight.data = full
        return value

    train(model, loss)


@case
def gets_pytorchs_error_for_a_weight_changed_in_place():
    model, errors = fresh(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(STEPS):
        (loss := model(batch()).square().mean()).backward(retain_graph=step >= LATE)
        optimizer.step()
        if step >= LATE:
            try:
                loss.backward()
            except RuntimeError as error:
                errors += "modified by an inplace operation" in str(error)
        optimizer.zero_grad()
    assert errors == STEPS - LATE
    see(*model.parameters())


@case
def recurses_deeply():
    class Chain(Net):
        def forward(self, x, depth):
            return self(x, depth - 1) + 1 if depth else self.body(x)

    model = Chain()
    with torch.no_grad():
        for _ in range(STEPS):
            see(model(batch(), 220))  # close to Python's limit on frames


@case
def is_checkpointed_or_has_a_backward_in_python():
    class Noisy(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: gradient * random.random())

    train(fresh(lambda self, x, y: Noisy.apply(y)))
    model = fresh()
    checkpoint = torch.utils.checkpoint.checkpoint
    for reentrant in (True, False):
        train(model, lambda _, r=reentrant: checkpoint(model, batch().requires_grad_(), use_reentrant=r).square().sum())


@gpu_case
def under_autocast():
    model = fresh()

    def loss(step):
        with torch.autocast(DEVICE, torch.bfloat16):
            return sum(model(batch()).square().mean() for _ in range(1 if step < LATE else 3))

    train(model, loss)
    with torch.autocast(DEVICE):
        infer(model, lambda: model.body[0].weight.mul_(2))  # autocast goes on with its stale copy
    tied = fresh(lambda self, x, y: self.body[0](y * self.body[0].weight[0]) * self.body[0].weight[1])
    train(tied, torch.autocast(DEVICE, torch.bfloat16)(lambda step: tied(batch()).square().mean()))


@case
def empties_the_cache():
    model = convolutions()

    def loss(step):
        value = model(torch.randn(4, 8, 16, 16, device=DEVICE)).square().mean()
        if step in (5, LATE):
            torch.cuda.empty_cache()
        return value

    train(model, loss)
    infer(fresh(), torch.cuda.empty_cache)


@case
def empties_the_cache_at_every_step():
    model = fresh()
    with torch.no_grad():
        for _ in range(200):
            see(model(batch()), torch.cuda.empty_cache())


@case
def is_copied_pickled_scripted_and_freed():
    model = block().to(DEVICE)
    infer(model)
    saved = pickle.dumps(model)
    see(b"gitm" in saved, sorted(vars(model)))
    infer(copy.deepcopy(model))
    infer(torch.jit._script.script(model))
    see(
        torch.jit._trace.trace(model, batch())(batch()), torch.vmap(model)(batch()), torch.fx.symbolic_trace(model).code
    )
    model = block().to(DEVICE)
    infer(model)
    weight = weakref.ref(model[0].weight)
    gc.disable()
    del model
    see(weight() is None)
    gc.enable()


@case
def raises_and_is_interrupted():
    model = fresh(lambda self, x, y: y / (1 / (1 - self.count)))
    try:
        infer(model, lambda: setattr(model, "count", 1))
    except ZeroDivisionError as error:
        see(error)
    model, x = fresh(), batch()
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    with torch.no_grad():
        for attempt in range(60):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0002 + attempt * 0.0001)
                while True:
                    model(x)
            except ZeroDivisionError:
                continue
        see(model(x), torch.is_grad_enabled())


@gpu_case
def uses_the_host_or_other_streams():
    gain = torch.ones(())
    infer(fresh(lambda self, x, y: y * gain), lambda: gain.fill_(2))
    infer(fresh(lambda self, x, y: y + torch.arange(32).to(DEVICE, non_blocking=True)))
    infer(fresh(lambda self, x, y: y * torch.tensor(2.0, device=DEVICE) * torch.tensor(3.0)))
    infer(fresh(lambda self, x, y: torch.linalg.solve(y.T @ y + 1, y.T)))
    model = fresh()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        infer(model)
    infer(model)
    graph, x = torch.cuda.CUDAGraph(), batch()
    with torch.no_grad(), torch.cuda.graph(graph):
        y = nn.functional.dropout(model(x))
    torch._C._CUDAGraph.replay(graph)
    see(y)


@gpu_case
def attends_and_recurs():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(DEVICE)
    train(model, lambda step: model(batch(16).view(2, 8, 32)).square().mean())
    infer(model.eval())
    model = fresh(lambda self, x, y: self.rnn(y)[0])
    model.rnn = nn.GRU(32, 32).to(DEVICE)
    train(model)


def main():
    global digest
    for case in CASES:
        if sys.argv[2:] and case.__name__ not in sys.argv[2:]:
            continue
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        digest = hashlib.sha256()
        getattr(sys.modules.get("gitm_counts"), "next_program", int)()
        case()
        see(random.random(), np.random.rand(), torch.rand(2), torch.rand(2, device=DEVICE))
        print(case.__name__, digest.hexdigest()[:16], flush=True)


if __name__ == "__main__":
    torch.backends.cudnn.deterministic = True
    main()
