"""Calls functions that keep state in unusual places, and prints a digest of all that each case can observe.

A case whose name begins with `replays_` defines a function that must be replayed.
"""

import abc
import collections
import contextlib
import contextvars
import copy
import decimal
import functools
import gc
import hashlib
import importlib
import io
import itertools
import logging
import operator
import os
import random
import sys
import threading
import types
import warnings
import weakref
from operator import attrgetter as getter

import numpy as np
import torch
import torch.utils.checkpoint
from no_region import no_region
from torch import nn

DEVICE = sys.argv[1]
STEPS, LATE = 11, 8
CASES, digest = [], hashlib.sha256()
KEY, TEMPLATE = "gain", "{0.gain}"  # no reader spells the name
options = sys.modules["region_options"] = types.ModuleType("region_options")


def case(function):
    CASES.append(function)
    return function


@no_region
def see(*values):
    for value in values:
        if torch.is_tensor(value):
            digest.update(repr((value.dtype, value.shape, value.stride(), value.requires_grad)).encode())
            digest.update(value.detach().cpu().numpy().tobytes())
        else:
            digest.update(repr(value).encode())


def batch(rows=4):
    return torch.randn(rows, 8, device=DEVICE)


def fresh_batch():
    """Its caller cannot be replayed, so the functions that the caller calls are."""
    return torch.tensor(batch().tolist(), device=DEVICE)


def work(x):
    return x.sin().cos().tanh().exp().sqrt()


@no_region
def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()).to(DEVICE)


@no_region
def module(forward, *bases, **attributes):
    """Of a class of its own, so that no case is judged by another."""
    model = type("Model", (nn.Module, *bases), {"forward": forward})()
    vars(model).update(attributes)
    return model


@no_region
def repeat(call, late=lambda: None, steps=STEPS):
    with torch.no_grad():
        for step in range(steps):
            if step == LATE:
                late()
            see(call(batch()))


@no_region
def reads(read, change):
    repeat(module(lambda self, x: work(x) * read()), change)


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


@case
def default_factory_changes():
    table = collections.defaultdict(lambda: 1)
    reads(lambda: table.default_factory(), lambda: setattr(table, "default_factory", lambda: 2))


@case
def default_of_a_context_variable_changes():
    variable = contextvars.ContextVar("gains", default=[1])  # noqa: B039
    reads(lambda: variable.get()[0], lambda: variable.get().insert(0, 2))


@case
def context_variable_becomes_none():
    variable = contextvars.ContextVar("gain", default=2)
    reads(lambda: variable.get() or 1, lambda: variable.set(None))


@case
def module_is_found_under_a_computed_name():
    name = options.__name__
    for find in (lambda: sys.modules[name], lambda: importlib.import_module(name), lambda: __import__(name)):
        options.gain = 1
        reads(lambda find=find: find().gain, lambda: setattr(options, "gain", 2))


@case
def template_names_an_attribute():
    thing = Thing(gain=1)
    reads(lambda: int(TEMPLATE.format(thing)), lambda: setattr(thing, KEY, 2))


@case
def attributes_are_read_without_their_names():
    thing, other = Thing(gain=1), type("Other", (), {})()
    reads(lambda: getter(KEY)(thing), lambda: setattr(thing, KEY, 2))
    if sys.version_info >= (3, 11):  # noqa: UP036
        reads(lambda: thing.__getstate__()[KEY], lambda: setattr(thing, KEY, 3))
    reads(lambda a=thing, b=other: (a if KEY else b).__dict__[KEY], lambda: setattr(thing, KEY, 4))


@case
def attributes_are_read_through_super():
    class Own(Thing):
        def one(self, name):
            return super().__getattribute__(name)

        def all(self):
            return super().__getattribute__("__dict__")

        def of(self, other):
            return super(Own, other).__getattribute__("__dict__")

    own, other = Own(gain=1), type("Other", (Own,), {})(gain=1)
    reads(lambda: own.one(KEY), lambda: setattr(own, KEY, 2))
    reads(lambda: own.all()[KEY], lambda: setattr(own, KEY, 3))
    reads(lambda a=type("Third", (Own,), {})(): a.of(other)[KEY], lambda: setattr(other, KEY, 4))  # noqa: B008


@case
def inherited_state_is_read_through_super():
    class Base:
        gain = [1]  # noqa: RUF012

    class Own(Base):
        def one(self, name):
            return super().__getattribute__(name)

    own = Own()
    reads(lambda: own.one(KEY)[0], lambda: getattr(Base, KEY).insert(0, 2))


@case
def a_known_line_opens_an_object_of_another_class():
    class Own(Thing):
        def one(self, name):
            return super().__getattribute__(name)

    for read in (Own.one, lambda thing, name: thing.__dict__[name]):
        things = [type("Kind", (Own,), {})(gain=1) for _ in range(2)]
        model = module(lambda self, x, at: work(x) * self.read(self.things[at], KEY), things=things, read=read)
        with torch.no_grad():
            for step in range(16):
                setattr(things[1], KEY, 1 + step // 14)
                see(model(batch(), int(step > 5)))


@case
def replays_with_a_large_argument_that_it_ignores():
    class Output(dict):
        def __setitem__(self, key, value):
            super().__setattr__(key, value)

        def __getattribute__(self, name):
            return super().__getattribute__("__dict__").get(name) if name == "y" else super().__getattribute__(name)

    def forward(x, _):
        (output := Output())["y"] = (x.sin() + x.cos()).tanh().exp()
        return output.y

    ignored = type("Tokenizer", (), {})()
    ignored.vocabulary = [0] * 300_000
    repeat(lambda x: forward(x, ignored))


@case
def special_method_is_not_a_function():
    gains = [1]
    table = type("Table", (), {"__getitem__": gains.__getitem__})()
    reads(lambda: table[0], lambda: gains.insert(0, 2))


@case
def class_of_a_mapping_changes():
    first, second = (type("Table", (dict,), {"gain": gain}) for gain in (1, 2))
    table = first(size=1)
    reads(lambda: table.gain, lambda: setattr(table, "__class__", second))


@case
def slot_of_a_mapping_changes():
    table = type("Table", (dict,), {"__slots__": ("gain",)})()
    table.gain = 1
    reads(lambda: table.gain, lambda: setattr(table, "gain", 2))


@case
def value_moves_to_another_slot():
    thing = type("Slots", (), {"__slots__": ("gain", "offset")})()
    thing.offset = 2
    reads(lambda: getattr(thing, "gain", 1), lambda: (delattr(thing, "offset"), setattr(thing, "gain", 2)))


@case
def bases_of_a_class_change():
    first, second = (type("Base", (Thing,), {"gain": gain}) for gain in (1, 2))
    cls = type("Derived", (first,), {})
    reads(lambda: cls.gain, lambda: setattr(cls, "__bases__", (second,)))


@case
def class_is_registered_or_derived_late():
    base, kept = abc.ABCMeta("Base", (), {}), []
    reads(lambda: 1 + isinstance(KEY, base), lambda: base.register(str))
    reads(lambda: 1 + len(base.__subclasses__()), lambda: kept.append(type("Derived", (base,), {})))


@case
def model_gets_another_table_of_attributes():
    model = module(lambda self, x: work(x) * self.gain, gain=1)
    repeat(model, lambda: setattr(model, "__dict__", vars(model) | {"gain": 2}))


@case
def model_has_slots():
    model = type("Model", (nn.Module,), {"__slots__": ("gain",), "forward": lambda self, x: work(x) * self.gain})()
    model.gain = 1
    repeat(model, lambda: setattr(model, "gain", 2))


@case
def context_manager_is_a_decorator():
    gains, scale = [1], Thing(gain=1)

    @contextlib.contextmanager
    def nothing():
        yield

    reads(nothing()(lambda: gains[0]), lambda: gains.insert(0, 2))
    held = contextlib.nullcontext(scale)

    def read():
        with held as found:
            return found.gain

    reads(read, lambda: setattr(scale, "gain", 2))


@case
def prints_through_another_function():
    def through_a_stack(self, x):
        with contextlib.ExitStack() as stack:
            stack.callback(print, "done")
            return work(x)

    with contextlib.redirect_stdout(io.StringIO()) as text:
        repeat(module(through_a_stack))
        repeat(module(lambda self, x: functools.partial(print, end=".")("call") or work(x)))
    see(text.getvalue())


@case
def takes_a_lock_that_the_caller_releases():
    lock = threading.Lock()
    model = module(lambda self, x: work(x) * lock.acquire(blocking=False))
    repeat(lambda x: (model(x).tolist(), lock.release()))
    reads(lambda: 1 + lock.locked(), lock.acquire)


@case
def counter_is_read_with_all_attributes():
    def forward(self, x):
        self.clock.ticks += 1
        return work(x) * (1 + (max(vars(self.clock).values()) > 14))

    repeat(module(forward, clock=Thing(ticks=0)), steps=18)


@case
def entry_has_the_name_of_a_counter():
    def forward(self, x):
        self.ticks += 1
        return work(x) * (1 + (max(self.totals.values()) > 14))

    model = module(forward, ticks=0, totals={"ticks": 0})
    with torch.no_grad():
        for model.totals["ticks"] in range(18):
            see(model(batch()))


@case
def number_in_a_slot_changes_twice():
    class Clock:
        __slots__ = ("time",)

    def forward(self, x, clock):
        clock.time += 0.5
        clock.time += 0.5
        return work(x)

    model = module(forward)
    with torch.no_grad():
        for step in range(STEPS):
            clock = Clock()
            clock.time = step * 0.0
            see(model(batch(), clock), clock.time)


@case
def queue_has_another_limit():
    model = module(lambda self, x, queue: work(x) * queue.maxlen)
    with torch.no_grad():
        for step in range(STEPS):
            see(model(batch(), collections.deque([1], 2 + (step >= LATE))))


@case
def result_is_its_own_table_of_attributes():
    model = module(lambda self, x: Attributes(y=work(x)))
    with torch.no_grad():
        for _ in range(STEPS):
            result = model(batch())
            result.extra = 1
            see(list(result))


@case
def returns_or_replaces_the_attributes_of_an_argument():
    def replaces(self, x, thing):
        thing.__dict__ = {"gain": 2}
        return work(x), None

    for model in (module(lambda self, x, thing: (work(x), vars(thing))), module(replaces)):
        with torch.no_grad():
            for _ in range(STEPS):
                y, table = model(batch(), thing := Thing(gain=1))
                see(y, table is vars(thing), thing.gain)


@case
def entries_change_their_order():
    model = module(lambda self, x: work(x) * next(iter(self.parts.values())), parts={})
    with torch.no_grad():
        for step in range(18):
            model.parts.clear()
            model.parts.update({name: batch() for name in ("ab" if step < 15 else "ba")})
            see(model(batch()))


@case
def moves_an_entry_to_the_end():
    def forward(self, x):
        del self.parts["a"]
        self.parts["a"] = y = work(x)
        return y

    model = module(forward, parts={"a": None, "b": None})
    with torch.no_grad():
        for _ in range(18):
            model.parts["b"] = model.parts.pop("b")
            see(model(batch()), list(model.parts))


@case
def cache_is_emptied_at_every_step():
    for limit in (None, 2):
        gain = functools.lru_cache(limit)(lambda name: len(name))
        model = module(lambda self, x, gain=gain: work(x) * gain("ab"))
        with torch.no_grad():
            for _ in range(18):
                gain.cache_clear()
                see(model(batch()), gain.cache_info())


@case
def assigns_data_by_name():
    def forward(self, x):
        y = work(x) * self.gain
        setattr(y, "data", y.data.clamp(-9, 9))  # noqa: B010
        return y + 1

    model = module(forward, gain=torch.ones((), device=DEVICE))
    repeat(model, lambda: model.gain.fill_(99))


@case
def asks_for_the_exception_being_handled():
    model = module(lambda self, x: work(x) * (1 + (sys.exc_info()[0] is None)))
    repeat(model)
    try:
        raise KeyError
    except KeyError:
        repeat(model, steps=1)


@case
def method_of_tensors_is_replaced():
    for name in ("sin", "__mul__"):
        stand_in = torch.Tensor.cos if name == "sin" else torch.Tensor.add
        reads(lambda: 2, functools.partial(setattr, torch.Tensor, name, stand_in))
        delattr(torch.Tensor, name)


@case
def weakly_held_object_dies():
    owner = [Thing()]
    reference = weakref.ref(owner[0])
    reads(lambda: 1 + (reference() is None), owner.clear)


@case
def reads_the_environment_through_a_held_module():
    reads(lambda system=os: len(system.environ.get("GAIN", "1")), lambda: os.environ.update(GAIN="11"))


@case
def reads_a_context_that_is_kept_in_c():
    reads(lambda: len(str(decimal.Decimal(1) / 3)), lambda: setattr(decimal.getcontext(), "prec", 5))


@case
def takes_addresses_without_calling_id():
    known = Thing()
    model = module(lambda self, x, thing: work(x) * (1 + (self.known in map(id, [thing]))), known=id(known))
    with torch.no_grad():
        for step in range(STEPS):
            see(model(batch(), known if step < LATE else Thing()))


@case
def compares_a_hash():
    known = Thing()
    model = module(lambda self, x, thing: work(x) * (1 + (hash(thing) == self.known)), known=hash(known))
    with torch.no_grad():
        for step in range(STEPS):
            see(model(batch(), known if step < LATE else Thing()))


@case
def is_traced_by_fx_with_spare_parameters():
    def forward(self, x, *rest, **options):
        return work(x)

    repeat(model := module(forward))
    see(torch.fx.symbolic_trace(model).code)


@case
def is_copied_and_then_freed():
    def make(gain):
        return lambda x: work(x) * gain

    repeat(step := make(2))
    twin = types.FunctionType(step.__code__, step.__globals__, closure=step.__closure__)
    del step
    gc.collect()
    repeat(twin, steps=2)


@case
def is_copied_with_other_globals():
    def step(x):
        return work(x) * len(KEY)

    repeat(step)
    repeat(types.FunctionType(step.__code__, globals() | {"KEY": "a"}), steps=2)


@case
def is_traced_line_by_line_later():
    def forward(self, x):
        y = work(x)
        return y + 1

    def trace(frame, event, _):
        if event == "return" and frame.f_code.co_name == "forward" and "y" in frame.f_locals:
            see(frame.f_locals["y"])
        return trace

    repeat(module(forward), lambda: sys.settrace(trace))
    sys.settrace(None)


@case
def closure_is_freed_with_its_model():
    def run():
        models = layers(), layers()

        def step(x, parts=models):
            return parts[1](parts[0](x))

        repeat(step)
        return weakref.ref(step.__defaults__[0][1][0].weight)

    weight = run()
    gc.collect()
    see(weight() is None)


@case
def is_pickled_by_value():
    def step(x, *rest, gain=2, **options):
        return work(x) * gain

    repeat(step)
    for name in step.__code__.co_names:
        if callable(value := globals().get(name)) and not isinstance(value, types.FunctionType):
            make, arguments = value.__reduce__()
            step = types.FunctionType(step.__code__, globals() | {name: make(*arguments)})
    see(step(batch(), 1, gain=3, other=4))


@no_region
def train(model, loss, steps=STEPS):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        (value := loss()).backward()
        optimizer.step()
        optimizer.zero_grad()
        see(value)
    see(*model.parameters())


@case
def replays_a_plain_function():
    def step(model, x):
        return model(x).softmax(-1)

    model = layers()
    repeat(functools.partial(step, model))


@case
def replays_a_checked_value():
    def forward(self, x):
        if not x.isfinite().all():
            raise ValueError("not finite")
        return torch.distributions.Normal(work(x), 1.0).log_prob(x)

    repeat(module(forward))


@case
def replays_a_draw_that_is_switched_off():
    for draw in (random.random, np.random.rand, functools.partial(random.uniform, 0, 1)):

        def forward(self, x):
            return work(x) * 2 if self.rate and self.draw() < self.rate else work(x)

        random.seed(0), np.random.seed(0)
        model = module(forward, rate=0, draw=draw)
        repeat(model, functools.partial(setattr, model, "rate", 0.5), steps=20)
        see(random.random(), np.random.rand())


@case
def draws_on_a_known_line_and_raises():
    def forward(self, x, rate):
        return work(x) * self.gains[rate and 2 + int(np.random.rand())]

    np.random.seed(0)
    model = module(forward, gains=(1, 2))
    for step in range(STEPS):
        with torch.no_grad(), contextlib.suppress(IndexError):
            see(model(fresh_batch(), step >= LATE))
    see(np.random.rand())


@case
def seeds_a_library_that_it_holds():
    def forward(self, x):
        self.library.seed(0)
        return work(x) + self.library.rand()

    repeat(module(forward, library=np.random), np.random.rand)
    see(np.random.rand())


@case
def replays_constants_from_numpy():
    def forward(self, x):
        grid = np.stack(np.meshgrid(np.linspace(0, self.end, 8), np.arange(4))).mean(0)
        return work(x + torch.tensor(grid.tolist(), device=DEVICE)) / np.sqrt(self.end).item()

    model = module(forward, end=2)
    repeat(model, lambda: setattr(model, "end", 3))


@case
def replays_a_list_of_sizes():
    def replays_a_list_of_sizes(x, sizes):
        axes = torch.arange(1, x.dim()).tolist()
        return torch.cat([work(each).sum(axes) for each in x.split(sizes.tolist()[0], 1)])

    for device in ("cpu", DEVICE):
        sizes = torch.tensor([[2, 6]], device=device)
        repeat(
            functools.partial(replays_a_list_of_sizes, sizes=sizes), functools.partial(sizes.data.copy_, sizes.flip(1))
        )


@case
def reads_a_list_past_the_method():
    sizes, stock = torch.tensor([2]), torch._C.TensorBase
    held, caller = torch.Tensor.numpy, operator.methodcaller("numpy")
    for read in (
        lambda: stock.tolist(sizes)[0],
        lambda: sum(*map(torch.Tensor.tolist, [sizes])),
        lambda: sum(*map(stock.tolist, [sizes])),
        lambda: sum(*map(torch.Tensor.numpy, [sizes])).item(),
        lambda: sum(*map(held, [sizes])).item(),
        lambda: caller(sizes).item(),
        lambda: operator.methodcaller("numpy")(sizes).item(),
    ):
        getattr(sys.modules.get("gitm_counts"), "next_program", int)()
        reads(read, lambda: sizes.data.add_(1))


@case
def replays_weights_that_get_new_memory():
    def replays_weights_that_get_new_memory(model, x):
        return model(x).softmax(-1)

    student, teacher, counts = layers(), layers(), getattr(sys.modules.get("gitm_counts"), "regions", {})

    @no_region
    def loss():
        for theirs, ours in zip(student.parameters(), teacher.parameters(), strict=True):
            ours.data = 0.5 * ours.data + 0.5 * theirs.data
        with torch.no_grad():
            target = replays_weights_that_get_new_memory(teacher, fresh_batch())
        return (student(fresh_batch()) * target).sum()

    train(student, loss, steps=20)
    assert not counts or max(count for name, count in counts.items() if "new_memory" in name) > 10


@case
def replays_a_store():
    def forward(self, x):
        self.calls += 1
        self.last = work(x + self.last)
        return self.last

    repeat(model := module(forward, last=batch(), calls=0), steps=16)
    see(model.last, model.calls)


@case
def replays_an_array():
    def act(x):
        return work(torch.as_tensor(x, device=DEVICE))

    for step in range(STEPS):
        see(act(np.full(4, step, "f4")))


@case
def writes_to_a_view_of_an_array():
    def act(x):
        x = torch.from_numpy(x)
        x[0].add_(1)
        return work(x.to(DEVICE))

    for step in range(STEPS):
        see(act(array := np.full((4, 8), step, np.float32)), array.tolist())


@case
def replays_a_saved_view_of_an_array():
    def replays_a_saved_view_of_an_array(x):
        return work(model(torch.from_numpy(x).to(DEVICE)))

    model = layers()
    train(model, lambda: replays_a_saved_view_of_an_array(fresh_batch().cpu().numpy()[0].copy()).sum(), steps=20)


@case
def replays_many_lengths():
    def forward(self, x):
        return work(x).cumsum(0)

    model = module(forward)
    with torch.no_grad():
        for rows in 4 * list(range(1, 20)):
            see(model(batch(rows)))


@case
def replays_logits_beside_a_loss():
    def step(model, x):
        logits = model(x)
        return logits, logits.square().mean()

    model = layers()
    train(model, lambda: step(model, fresh_batch())[1])


@case
def replays_several_calls_before_one_backward():
    def cell(model, x):
        return model(x) + x

    model = layers()
    train(model, lambda: cell(model, cell(model, fresh_batch())).sum())


@case
def replays_an_autograd_function():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, gradient: gradient * 2)

    def step(model, x):
        return Double.apply(model(x))

    model = layers()
    train(model, lambda: step(model, fresh_batch()).sum())


@case
def replays_a_recurrent_layer():
    def step(model, x):
        return model(x)[0]

    model = nn.GRU(8, 8).to(DEVICE)
    train(model, lambda: step(model, fresh_batch()).sum())


@case
def replays_a_loss():
    def loss(y, target):
        return (y.log_softmax(-1) * target.softmax(-1)).sum(-1).neg().mean()

    model = layers()
    train(model, lambda: loss(model(batch()), fresh_batch()))


@case
def replays_a_checkpoint():
    def step(model, x):
        return torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False) + 1

    model = layers()
    train(model, lambda: step(model, fresh_batch()).sum(), 24)


@case
def replays_checkpoints_that_an_optimizer_changes_between_the_passes():
    def step(first, second, x):
        x = torch.utils.checkpoint.checkpoint(first, x, use_reentrant=False)
        return torch.utils.checkpoint.checkpoint(second, x, use_reentrant=False) + 1

    first, second = layers(), layers()
    weights = [*first.parameters(), *second.parameters()]
    optimizer = torch.optim.SGD(weights, lr=0.1)
    for count in range(30):
        loss = step(first, second, fresh_batch()).sum()
        if count >= 24:
            optimizer.step()
        optimizer.zero_grad()
        loss.backward()
        see(loss, *(each.grad for each in weights))


@case
def has_a_checkpoint_with_effects_and_cannot_be_undone():
    def step(model, x):
        return torch.utils.checkpoint.checkpoint(model, x.requires_grad_(), use_reentrant=False) + 1

    model = layers().append(nn.BatchNorm1d(8, device=DEVICE))
    for _ in range(20):
        step(model, fresh_batch()).square().sum().backward()
        see(*model.buffers())


@case
def has_a_checkpoint_with_effects_and_takes_a_new_path():
    def step(model, x, sign):
        y = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
        if sign.sum() > 0:
            y = y * 2
        return y + 1

    for first, is_counted in ((first, is_counted) for first in range(2, 10) for is_counted in (True, False)):
        model = type("Model", (nn.Sequential,), {})(*layers(), norm := nn.BatchNorm1d(8, device=DEVICE), nn.Tanh())
        norm.num_batches_tracked = norm.num_batches_tracked if is_counted else None
        for count in range(12):
            step(model, fresh_batch(), torch.full((1,), float(count >= first), device=DEVICE)).sum().backward()
        see(*model.buffers())


@case
def has_its_input_swapped_after_a_recording_that_stands():
    def step(model, x, probe):
        return model(x) * probe.requires_grad_()

    model, stem = layers(), layers()
    for _ in range(20):
        loss = step(model, x := stem(fresh_batch()), fresh_batch()).sum()
        x.data = x.data * 2
        loss.backward()
        see(model[0].weight.grad)


@case
def closure_of_the_region_changes():
    gain = 1

    def step(x):
        return work(x) * gain

    def change():
        nonlocal gain
        gain = 2

    repeat(step, change)


@case
def closure_of_the_region_is_written():
    calls, log = 0, []

    def step(x):
        nonlocal calls
        calls += 1
        log.append(1)
        return work(x)

    repeat(step)
    see(calls, log)


@case
def catches_the_error_of_an_operator():
    def forward(self, x):
        try:
            return work(x) @ torch.linalg.cholesky(self.matrix)
        except RuntimeError:
            return work(x)

    model = module(forward, matrix=-2 * torch.eye(8, device=DEVICE))
    repeat(model, model.matrix.neg_)


@case
def warnings_become_errors():
    model = module(lambda self, x: torch.tensor(work(x)) + work(x)[:1].var(0).isnan())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            repeat(model, lambda: warnings.simplefilter("error"))
        except Warning as error:
            see(type(error))


@case
def replays_a_warning_that_was_shown():
    def forward(self, x):
        return nn.functional.softmax(work(x))

    def forget():
        with warnings.catch_warnings():
            pass

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        repeat(module(forward), forget, steps=16)
    see([(each.category, str(each.message), each.lineno) for each in shown])


@case
def warns_at_every_call_or_about_its_caller():
    def forward(self, x):
        warnings.warn("careful", stacklevel=self.level)
        return work(x)

    for action, level in (("always", 1), ("default", 2)):
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter(action)
            repeat(module(forward, level=level))
        see(len(shown) if level == 1 else bool(shown))


@case
def replays_a_message_below_the_level():
    def forward(self, x):
        self.log.debug("rows: %d", len(x))
        return work(x)

    (parent := logging.getLogger("regions")).addHandler(logging.StreamHandler(text := io.StringIO()))
    repeat(module(forward, log=logging.getLogger("regions.model")), lambda: parent.setLevel(logging.DEBUG), steps=12)
    see(text.getvalue())


@case
def replays_questions_about_the_installation():
    def forward(self, x):
        is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
        sizes = list(itertools.chain.from_iterable([x.shape, [is_shared, torch.__version__ >= "2.0"]]))
        return work(x) * sum(sizes) * (threading.get_ident() == self.owner)

    model = module(forward, owner=threading.get_ident())
    repeat(model)
    (other := threading.Thread(target=repeat, args=(model,))).start()
    other.join()


@case
def reads_a_version_in_a_method():
    class Reader:
        def read(self, tensor):
            return self._version + tensor._version

        _version = 1

    counted = torch.zeros((), device=DEVICE)
    reads(lambda: Reader().read(counted), lambda: counted.add_(0))


@case
def asks_for_a_rare_setting():
    reads(lambda: 1 + torch.is_warn_always_enabled(), lambda: torch.set_warn_always(True))
    torch.set_warn_always(False)


@case
def autograd_function_keeps_a_list():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x, factors):
            context.factors = factors
            return x * 2

        @staticmethod
        def backward(context, gradient):
            return gradient * context.factors[0], None

    factors = [1.0]
    model = module(lambda self, x: Scaled.apply(work(x), factors))
    for step in range(STEPS):
        factors[0], x = 1.0, batch().requires_grad_()
        y = model(x)
        factors[0] += step >= LATE
        see(*torch.autograd.grad(y.sum(), x))


@case
def embedding_grows_while_a_graph_runs_ahead():
    model = module(lambda self, tokens: work(self.body(self.table(tokens))))
    model.table = nn.Embedding(8, 8).to(DEVICE)
    model.body = nn.Sequential(*(nn.Tanh() for _ in range(40)))
    with torch.no_grad():
        for step in range(STEPS):
            if step == LATE:
                model.table = nn.Embedding(100, 8).to(DEVICE)
            see(model(torch.randint(len(model.table.weight), (4,), device=DEVICE)))


@case
def indices_outgrow_their_source_while_a_graph_runs_ahead():
    def forward(self, x, at):
        at = at % 8 if self.wraps else at
        return work(self.body(x.index_select(1, at) + x.gather(-1, at.expand(len(x), -1))))

    model = module(forward)
    model.body, model.wraps = nn.Sequential(*(nn.Tanh() for _ in range(40))), False
    with torch.no_grad():
        for step in range(STEPS):
            model.wraps = step >= LATE
            see(model(batch(), torch.randint(8, (3,), device=DEVICE) + 100 * model.wraps))


@case
def makes_a_constant_whose_memory_could_be_reused():
    model = module(lambda self, x: work(x)[:, [-1]] * torch.tensor([2.0, 3.0], device=DEVICE))
    with torch.no_grad():
        for _ in range(STEPS):
            see(model(batch()), len([torch.full((2,), 99, device=DEVICE) for _ in range(200)]))


@case
def replays_objects_that_have_data_of_their_own():
    def replays_objects_that_have_data_of_their_own(x):
        table = collections.UserDict(hidden=work(x))
        table["more"] = collections.UserList([table["hidden"].sin()])
        return table

    for _ in range(STEPS):
        table = replays_objects_that_have_data_of_their_own(fresh_batch())
        see(type(table), list(table), table["hidden"], *table["more"])


@case
def is_exported_scripted_and_compiled():
    """Comes last, since the lever ends once a program has compiled."""

    class Net(nn.Module):
        def forward(self, x, gain: int = 2):
            return work(x) * gain

    repeat(model := Net())
    sys.setprofile(None)  # the survey, which never ends in a test
    see(torch.jit._script.script(model)(batch()), copy.copy(model)(batch()))
    see(torch.export.export(model, (batch(),)).module()(batch()))
    see(torch.export.export(model, (batch(),), strict=True).module()(batch()))
    see(torch.compile(model, backend="eager", fullgraph=True)(batch()))
    see(torch.compile(lambda x: model(x).sum().item() + model(x), backend="eager")(batch()))


def main():
    global digest
    for case in CASES:
        if sys.argv[2:] and case.__name__ not in sys.argv[2:]:
            continue
        torch.manual_seed(0)
        digest = hashlib.sha256()
        getattr(sys.modules.get("gitm_counts"), "next_program", int)()
        case()
        see(torch.rand(2), torch.rand(2, device=DEVICE))
        print(case.__name__, digest.hexdigest()[:16], flush=True)


if __name__ == "__main__":
    main()
