"""As `regions.py`, for state on the host that no line names: NumPy's memory and settings, loggers and late hooks."""

import contextlib
import decimal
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
def replays_a_weight_that_is_conjugated_between_the_passes():
    def rotate(x):
        return (work(x) * weight).sin().tanh() * weight

    weight = nn.Parameter(torch.randn(8, dtype=torch.cfloat, device=DEVICE))
    for step in range(STEPS):
        loss = rotate(fresh_batch().requires_grad_()).abs().sum()
        weight.data = weight.data.conj() if step == STEPS - 1 else weight.data
        see(*(each.resolve_conj() for each in torch.autograd.grad(loss, weight)))


main()
