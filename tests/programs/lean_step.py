"""Trains in ways meant to fool a leaner step, and prints all that it can observe."""

import copy
import functools
import gc
import hashlib
import io
import logging
import os
import pathlib
import sys
import time
import weakref
from unittest import mock

import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = sys.argv[1]
FOREACH = {"foreach": True} if DEVICE == "cpu" else {}  # it is the default on a GPU


def facts(value):
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8)
        return type(value), value.dtype, value.device, value.shape, value._version, value.requires_grad, dense.tolist()
    if isinstance(value, dict):
        return facts(list(value.items()))
    return list(map(facts, value)) if isinstance(value, list | tuple) else value


def see(label, *values):
    print(label, hashlib.sha256(repr(facts(values)).encode()).hexdigest()[:12])


def attempt(action):
    try:
        return action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.Sequential(nn.Tanh(), nn.Linear(6, 6)), nn.Linear(6, 2)).to(DEVICE)


def backward(model):
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)


def steps(label, model, optimizer, count=3, between=lambda: None):
    for _ in range(count):
        optimizer.zero_grad()
        backward(model)
        between()
        outcomes = attempt(lambda: clip_grad_norm_(model.parameters(), 0.5)), attempt(optimizer.step)
        weights = list(model.parameters())
        see(label, outcomes, weights, [each.grad for each in weights], attempt(optimizer.state_dict))


def optimizers():
    names = "Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop"
    settings = [(name, extra) for name in names for extra in ({}, {"foreach": True}, {"foreach": False})]
    decay = {"weight_decay": 0.1}
    for name in ("Adam", "AdamW"):
        extras = decay, {"amsgrad": True}, {"maximize": True}, {"maximize": True} | decay, {"betas": (0.0, 0.5)}
        settings += [(name, FOREACH | extra) for extra in extras]
        settings += [(name, {"fused": True} | decay), (name, {"lr": torch.tensor(0.1)})]
    settings += [("SGD", way | {"momentum": 0.9, "nesterov": True}) for way in (FOREACH, {"fused": True})]
    settings += [("RMSprop", FOREACH | {"momentum": 0.5, "centered": True})]
    settings += [("Adam", {"capturable": True})] * (DEVICE == "cuda")
    for name, extra in settings:
        model = network()
        groups = [{"params": model[0].parameters(), "lr": 0.3}, {"params": model[1:].parameters()}]
        steps(f"{name} {extra}", model, getattr(optim, name)(groups, **extra), 4)


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        Tagged.calls += 1
        return super().__torch_function__(func, types, args, kwargs)

    calls = 0


def change(name, model, optimizer):
    """Between a backward pass and its step."""
    weight, group = model[0].weight, optimizer.param_groups[0]
    state = optimizer.state[weight]
    match name:
        case "settings":
            group.update(lr=group["lr"] * 3, betas=(0.5, 0.7), weight_decay=0.2, momentum=0.3, maximize=True)
        case "amsgrad":
            group["amsgrad"] = True
        case "tensor lr":
            group["lr"] = torch.tensor(0.1)
        case "no gradient":
            weight.grad = None
        case "sparse":
            weight.grad = weight.grad.to_sparse()
        case "data":
            weight.data = torch.randn_like(weight)
        case "swap":
            torch.utils.swap_tensors(weight, nn.Parameter(torch.randn_like(weight)))
        case "double":
            model[0].double()
        case "edited state":
            for each in state.values():
                each.data.add_(5)
        case "replaced state":
            state.update({key: torch.ones_like(each) for key, each in state.items()})
        case "wrong shape":
            state.update({key: each[:1] for key, each in state.items() if each.dim()})
        case "number as step":
            state["step"] = 3
        case "emptied state":
            state.clear()
        case "no state":
            optimizer.state.clear()
        case "loaded":
            saved = copy.deepcopy(optimizer.state_dict())
            optimizer.step()
            optimizer.load_state_dict(saved)
        case "reordered":
            group["params"].reverse()
        case "twice":
            group["params"].append(weight)
        case "new group":
            for dtype in (torch.float64, torch.complex64):
                model.append(nn.Linear(2, 2, dtype=dtype, device=DEVICE))
            group["params"] += model[-2].parameters()
            optimizer.add_param_group({"params": model[-1].parameters()})
            backward(model)
        case "subclass":
            weight.grad = weight.grad.as_subclass(Tagged)


CHANGES = (
    *("settings", "amsgrad", "tensor lr", "no gradient", "sparse", "data", "swap", "double", "edited state"),
    *("replaced state", "wrong shape", "number as step", "emptied state", "no state", "loaded", "reordered"),
    *("new group", "subclass", *["twice"] * (DEVICE == "cpu")),  # on a GPU, two updates of one weight race
)


def changes():
    for cls, extra in ((optim.AdamW, FOREACH), (optim.SGD, FOREACH | {"momentum": 0.9})):
        for name in CHANGES:
            model = network()
            optimizer = cls(model.parameters(), **extra)
            steps(name, model, optimizer, 2)
            steps(name, model, optimizer, 1, lambda: change(name, model, optimizer))  # noqa: B023
            steps(name, model, optimizer, 2)
    print(Tagged.calls > 0)


def noisy(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        print(function.__name__)
        return function(*args, **kwargs)

    return wrapper


def surroundings():
    """Hooks, schedulers, closures, subclasses and replaced helpers."""

    class Halving(optim.Adam):
        def _init_group(self, group, weights, gradients, *rest):
            answer = super()._init_group(group, weights, gradients, *rest)
            gradients[:] = [each / 2 for each in gradients]
            return answer

    model = network()
    optimizer = Halving(model.parameters(), **FOREACH)
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    optimizer.register_step_pre_hook(lambda *_: print("before"))
    optimizer.register_step_post_hook(lambda *_: print("after"))
    for _ in range(3):
        steps("hooks", model, optimizer, 1)
        print(optimizer.step(torch.is_grad_enabled))
        schedule.step()
    torch.save([model, optimizer.state_dict()], checkpoint := io.BytesIO())
    print(b"gitm" in checkpoint.getvalue(), sorted(vars(optimizer)), sorted(vars(model)))

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            print(func)
            return func(*args, **(kwargs or {}))

    with Listing():
        clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    plain = optim.Adam(model.parameters(), **FOREACH)
    steps("plain", model, plain)
    for register in (plain.register_step_post_hook, register_optimizer_step_pre_hook):
        with register(lambda *_: print("late hook")):
            steps("late hook", model, plain, 1)
    print(plain.step(torch.is_grad_enabled), torch.is_grad_enabled())
    home = sys.modules["torch.optim.adam"]
    for owner, name in (
        (home, "adam"),
        (home, "_multi_tensor_adam"),
        (optim.Adam, "_init_group"),
        (plain, "_init_group"),
    ):
        with mock.patch.object(owner, name, noisy(getattr(owner, name))):
            steps(name, model, plain, 1)
    watched = [weakref.ref(each) for each in (model[0], model[0].weight, model[0].weight.grad, plain)]
    del model, optimizer, schedule, plain, owner, register
    gc.collect()
    print([each() is None for each in watched])


def gradients():
    model = network()
    optimizer, weight = optim.Adam(model.parameters()), model[0].weight
    spoilers = (
        lambda: None,
        lambda: weight.grad.fill_(float("nan")),
        lambda: setattr(weight, "grad", None),
        lambda: setattr(weight, "grad", weight.grad.to_sparse()),
        lambda: setattr(weight, "grad", weight * 2),
        lambda: setattr(model[2].bias, "grad", model[0].bias.grad[:2]),
        lambda: model[1].double(),
    )
    actions = (
        lambda: clip_grad_norm_(model.parameters(), 1),
        lambda: clip_grad_norm_(list(model.parameters()), 0.1, "inf"),
        lambda: clip_grad_norm_(model.parameters(), 0.1, 1, foreach=False),
        lambda: clip_grad_norm_(model.parameters(), 0.1, error_if_nonfinite=True),
        lambda: clip_grad_norm_(weight, torch.tensor(0.2)),
        lambda: clip_grad_norm_([], 1),
        lambda: clip_grad_value_(model.parameters(), 0.3),
        lambda: model.zero_grad(False),
        lambda: optimizer.zero_grad(set_to_none=False),
        model.zero_grad,
        optimizer.zero_grad,
    )
    for number, spoil in enumerate(spoilers):
        for action in actions:
            if number != 5 or action in actions[7:]:  # scaling overlapping gradients is a race on a GPU
                backward(model)
                spoil()
                see(number, attempt(action), [each.grad for each in model.parameters()])


def scaler():
    for extra in (FOREACH, {"fused": True}):
        model, scaling = network(), torch.amp.GradScaler(DEVICE, growth_interval=2)
        optimizer = optim.AdamW(model.parameters(), **extra)
        for step in range(8):
            optimizer.zero_grad()
            scaling.scale(model(torch.randn(3, 4, device=DEVICE)).sum()).backward()
            if step in (3, 4):
                model[0].bias.grad[0] = float("inf")
            if step % 2:
                scaling.unscale_(optimizer)
            scaling.step(optimizer)
            scaling.update()
            see("scaled", list(model.parameters()), optimizer.state_dict(), scaling.state_dict())
        backward(model.half())
        print(attempt(lambda: scaling.unscale_(optimizer)))  # noqa: B023


class Hiding(nn.Sequential):
    def named_modules(self, memo=None, prefix="", remove_duplicate=True):
        yield from list(super().named_modules(memo, prefix, remove_duplicate))[::2]


class Frozen(nn.Sequential):
    def train(self, mode=True):
        print("frozen", mode)
        return super().train(False)


class Noting:
    def __setattr__(self, name, value):
        print("set", name) if name == "training" else None
        super().__setattr__(name, value)


class Noted(nn.Linear, Noting):
    pass


class Equal(nn.Linear):
    def __eq__(self, other):
        return isinstance(other, Equal)

    def __hash__(self):
        return 1


def walks():
    shared, tied, own, childless = Frozen(nn.BatchNorm1d(2)), nn.Linear(2, 2, bias=False), network(), network()
    model = nn.Sequential(network(), shared, Hiding(network(), shared), tied, nn.Linear(2, 2), shared, own, childless)
    model.extend([Noted(2, 2), Equal(2, 2), Equal(2, 2), nn.LSTM(2, 2), nn.LazyLinear(2), nn.ParameterList([1.0])])
    model.add_module("nothing", None)
    model[4].weight = tied.weight
    own.named_modules, own.train = model[0].named_modules, lambda mode: print("own", mode)
    childless.children = lambda: iter(())
    model.zero_grad()

    def show():
        for root in (model, model[2], own):
            for options in ({}, {"prefix": "top"}, {"remove_duplicate": False}, {"recurse": False}):
                print([name for name, _ in (*root.named_parameters(**options), *root.named_buffers(**options))])
        for mode in (False, True, 1):
            print(attempt(lambda: model.train(mode) is model), [each.training for each in model.modules()])  # noqa: B023

    show()
    del model[0][1]
    model[0][0].bias = None
    show()
    late = (
        lambda: setattr(model[0], "1", nn.BatchNorm1d(2)),
        lambda: model[0][0].add_module("inner", nn.Linear(1, 1)),
        lambda: setattr(tied, "weight", nn.Parameter(torch.ones(1))),
        lambda: model[0].append(nn.Linear(1, 1)),
    )
    for action in late:
        walk = model.named_parameters()
        first = next(walk)[0]
        action()
        print(first, attempt(lambda: [name for name, _ in walk]))  # noqa: B023
    stock = nn.Module.children
    nn.Module.children = lambda module: list(stock(module))[:1]
    print([each.training for each in model.eval().modules()])
    nn.Module.children = stock
    print(type(model.parameters()), model.parameters().__qualname__)


def sameness():
    for part in (optimizers, changes, surroundings, gradients, scaler, walks):
        part()


def compiled():
    logging.disable()  # its lines carry the time
    model = network()
    optimizer = optim.Adam(model.parameters(), foreach=True)
    steps("eager", model, optimizer)

    @torch.compile(backend="eager", fullgraph=True)
    def penalty():
        return sum(each.square().sum() for each in model.parameters())

    @torch.compile(backend="eager")
    def finish():
        norm = clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    see("compiled", penalty(), finish(), list(model.parameters()))
    steps("eager again", model, optimizer)


def compiled_first():
    """The order comes when the model has been compiled, and it must not be compiled again."""

    @torch.compile(backend="eager", fullgraph=True)
    def penalty():
        return sum(each.square().sum() for each in model.parameters())

    model = network()
    penalty()
    older()
    with torch.compiler.set_stance("fail_on_recompile"):
        penalty()


def older():
    """Its optimizer and scheduler are older than the order. Prints the Python calls of a step, before and after."""
    model = nn.Sequential(*(network() for _ in range(20)))
    optimizer = optim.AdamW(model.parameters(), **FOREACH)
    optim.lr_scheduler.StepLR(optimizer, 1)

    def count():
        for _ in range(3):
            calls = []
            backward(model)
            sys.setprofile(lambda frame, event, _, calls=calls: calls.append(event))
            optimizer.step()
            sys.setprofile(None)
        return len(calls)

    before = count()
    pathlib.Path(os.environ["GITM_SPOOL"], "use.lean-step").write_text('{"speedup": 2}')
    deadline = time.monotonic() + 10
    while (after := count()) > before / 2 and time.monotonic() < deadline:
        time.sleep(0.05)
    print(before, after)


def loop():
    """Runs until the gate has timed the lever."""
    model = nn.Sequential(*(nn.Sequential(*(nn.Identity() for _ in range(50))) for _ in range(10)), network())
    optimizer = optim.Adam([{"params": [each]} for each in model.parameters()], **FOREACH)
    spool, deadline = pathlib.Path(os.environ["GITM_SPOOL"]), time.monotonic() + 30
    while not any(spool.glob("verdict.*")) and time.monotonic() < deadline:
        model.train()
        model.zero_grad()
        backward(model)
        clip_grad_norm_(model.parameters(), 1)
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    globals()[sys.argv[2]]()
