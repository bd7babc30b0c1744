"""As `regions.py`, for state on the host that no line names: NumPy's memory and settings, loggers and late hooks."""

import contextlib
import decimal
import functools
import logging
import operator
import warnings

import numpy as np
import torch
from no_region import no_region
from regions import CASES, DEVICE, LATE, STEPS, case, fresh_batch, layers, main, module, reads, repeat, see, work
from torch import nn

CASES.clear()


@no_region
def aligned_array(seed):
    """All get the same graph."""
    return torch.rand(4, 8, generator=torch.Generator().manual_seed(seed)).numpy()


@case
def array_is_given_twice_or_also_held():
    def twice(first, second):
        return work(torch.from_numpy(first).to(DEVICE)) - work(torch.from_numpy(second).to(DEVICE))

    def forward(self, given):
        return work(torch.from_numpy(given).to(DEVICE)) - work(torch.from_numpy(self.held).to(DEVICE))

    model = module(forward, held=(held := aligned_array(0)))
    for step in range(2 * STEPS):
        given = held if step < LATE else aligned_array(step)
        see(twice(given, held), model(given))


@case
def array_is_only_part_of_what_is_converted():
    shift, row, host = np.ones(8, np.float32), 1, "cpu"
    for act in (
        lambda given: work(torch.as_tensor(given - shift).to(DEVICE)),
        lambda given: work(torch.from_numpy(given[row]).to(DEVICE)),
        lambda given: work(torch.tensor(given + shift, device=host).to(DEVICE)),
        lambda given: work(torch.tensor([given, given]).to(DEVICE)),
    ):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            see(*(act(aligned_array(step)) for step in range(STEPS)))


@case
def cache_gives_another_result_for_its_key():
    for size in (1, 2):
        noise = functools.lru_cache(size)(lambda name: torch.randn(8, device=DEVICE))

        def add(x):
            return work(x + noise("training"))  # noqa: B023

        for step in range(16):
            for name in ("probe",) * (size > 1) + ("test",) * (step == 12):
                noise(name)
            see(add(fresh_batch()))


@case
def class_of_a_held_library_changes():
    library = torch.distributions

    def switch(is_on):
        library.Distribution.set_default_validate_args(is_on)

    switch(False)
    with contextlib.suppress(ValueError):
        repeat(lambda x: library.Normal(work(x), -x.abs()).entropy(), lambda: switch(True))


@case
def special_method_has_a_decorator_with_state():
    class Scaled:
        gain = 1

        def __get__(self, owner, cls):
            return self.run

        def run(self):
            return self.gain

    scaled = Scaled()
    gain = type("Gain", (), {"__call__": scaled})()
    reads(lambda: gain(), lambda: setattr(scaled, "gain", 2))


@case
def generator_or_closure_is_held_by_c():
    advance, options = (1 + (step > LATE) for step in range(99)).send, {"gain": 1}
    reads(lambda: advance(None), int)
    gain = np.frompyfunc(lambda _: options["gain"], 1, 1)
    reads(lambda: gain(0), lambda: options.update(gain=2))


@case
def takes_an_item_from_a_set_and_puts_it_back():
    free = set(range(4))
    reads(lambda: (slot := free.pop(), free.add(slot))[0], int)


@case
def branches_on_a_setting_of_the_host():
    reads(lambda: 1 + torch.backends.mkldnn.enabled, lambda: setattr(torch.backends.mkldnn, "enabled", False))
    torch.backends.mkldnn.enabled = True


@case
def places_to_split_are_read_unseen():
    cuts, split = torch.tensor([2]), functools.partial(torch.tensor_split, dim=0)

    class NegatedTail(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)

        @staticmethod
        def backward(_, gradient):
            head, tail = gradient.tensor_split(cuts)
            return torch.cat([head, -tail])

    for function in (lambda x: work(split(x, cuts)[0]), lambda x: work(NegatedTail.apply(x))):
        for step in range(20):
            cuts.fill_(1 + (step < 16))
            see(*torch.autograd.grad(function(x := fresh_batch().requires_grad_()).sum(), x))


@case
def gradient_formula_depends_on_values():
    fill = torch.tensor(0.3, device=DEVICE, requires_grad=True)
    for function in (lambda x: work(x.relu().prod(1) * fill), lambda x: work(x.masked_fill(x > 1, fill) * x)):
        for step in range(20):
            x = torch.rand(64, 8, device=DEVICE) + (0.3 if step > 12 else -0.5)
            see(*torch.autograd.grad(function(x.requires_grad_()).sum(), [x, fill]))


@case
def array_is_filled_after_a_tensor_shares_it():
    def attend(x):
        shared = torch.from_numpy(mask := np.zeros((len(x), len(x)), np.float32))
        mask[np.triu_indices(len(x), 1)] = -9
        return (work(x) @ x.T + shared.to(DEVICE)).softmax(1)

    for step in range(2 * STEPS):
        see(attend(fresh_batch()[: 1 if step < LATE else 4]))


@case
def numpy_begins_to_raise():
    def scale(x, share):
        return work(x) * float(np.exp(np.log(share)))

    for step in range(STEPS):
        with np.errstate(divide="ignore" if step < LATE else "raise"), contextlib.suppress(FloatingPointError):
            see(scale(fresh_batch(), 0.0))


@case
def time_has_another_unit():
    def scale(x, span):
        return work(x) * float(span / np.timedelta64(1, "s"))

    for step in range(STEPS):
        see(scale(fresh_batch(), np.timedelta64(1, "s" if step < LATE else "m")))


@case
def decimal_has_another_name():
    number = decimal.Decimal
    reads(lambda: float(number(1) / 3), lambda: setattr(decimal.getcontext(), "prec", 2))


@case
def reads_the_level_of_a_loggers_parent():
    parent, log = logging.getLogger("hosts"), logging.getLogger("hosts.model")
    reads(lambda: 1 + log.parent.level, lambda: parent.setLevel(logging.DEBUG))


@case
def gradient_is_read_as_an_attribute_of_self():
    class Extras:
        grad = property(operator.attrgetter("weight.grad"))

        def has_gradient(self):
            return self.grad is not None

    torch.Tensor.has_gradient, extras = Extras.has_gradient, Extras()
    for read in (lambda: 1 + extras.weight.has_gradient(), lambda: 1 + extras.has_gradient()):
        extras.weight = torch.ones((), device=DEVICE, requires_grad=True)
        reads(read, lambda: setattr(extras.weight, "grad", torch.ones((), device=DEVICE)))
    del torch.Tensor.has_gradient


@case
def warns_in_a_branch_that_is_no_longer_taken():
    def forward(self, x):
        if self.size > 50:
            warnings.warn("too large", stacklevel=1)
        return work(x)

    def shrink():
        model.size.zero_()
        warnings.simplefilter("default")

    model = module(forward, size=torch.full((), 99.0, device=DEVICE))
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        repeat(model, shrink)
    see(len(shown))


@no_region
def add_noise(model):
    for each in model.parameters():
        each.register_hook(lambda gradient: gradient + torch.randn_like(gradient))


@case
def replays_weights_that_get_hooks_late():
    for do_they_move, is_between_the_passes in ((True, False), (False, True), (True, True)):

        def replays_weights_that_get_hooks_late(model, x):
            return work(model(x))

        model = layers()
        for step in range(16):
            if step == 14 and not is_between_the_passes:
                add_noise(model)
            loss = replays_weights_that_get_hooks_late(model, fresh_batch()).sum()
            if step == 14 and is_between_the_passes:
                add_noise(model)
            loss.backward()
            for each in model.parameters():
                see(each.grad)
                each.data = each.data.clone() if do_they_move else each.data


@case
def replays_a_weight_that_grows():
    def replays_a_weight_that_grows(x):
        return work(model(x) @ prototypes.t()).sum()

    model, prototypes = layers(), nn.Parameter(torch.randn(1, 8, device=DEVICE))
    for step in range(24):
        prototypes.grad = None
        if step in (LATE, 2 * LATE):
            prototypes.data = torch.cat([prototypes.data, fresh_batch()])
        replays_a_weight_that_grows(fresh_batch()).backward()
        see(prototypes.grad)


@case
def module_gets_a_backward_hook_of_the_older_kind():
    model = layers()
    for step in range(STEPS):
        if step == LATE:
            model.register_backward_hook(lambda _, into, out: (into[0].clamp(min=0),))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            see(*torch.autograd.grad(model(x := fresh_batch().requires_grad_()).sum(), x))


@case
def replays_a_call_whose_backward_pass_looks_for_nan():
    def leak(x):
        return torch.where((hidden := model(x)) > 0, hidden.sqrt(), 0.0).sum()

    model = layers()
    for _ in range(STEPS):
        loss = leak(fresh_batch())
        try:
            with torch.autograd.set_detect_anomaly(True):
                loss.backward()
        except RuntimeError as error:
            see(str(error))


@case
def replays_a_weight_that_is_conjugated_between_the_passes():
    def rotate(x):
        return (work(x) * weight).sin().tanh() * weight

    weight = nn.Parameter(torch.randn(8, dtype=torch.cfloat, device=DEVICE))
    for step in range(STEPS):
        loss = rotate(fresh_batch().requires_grad_()).abs().sum()
        weight.data = weight.data.conj() if step == STEPS - 1 else weight.data
        see(*(each.resolve_conj() for each in torch.autograd.grad(loss, weight)))


main()
