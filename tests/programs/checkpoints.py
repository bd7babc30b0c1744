"""`checkpoints.py DEVICE [CASE...]`: checkpointed training that tries to make a skipped recomputation show.

Each case prints a digest of its losses, gradients, buffers and random state, in both forms of the checkpoint.
"""

import contextlib
import functools
import gc
import hashlib
import os
import sys
import weakref

import silent_writes
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

DEVICE = sys.argv[1]
WIDTH, STEPS, LATE = 16, 8, 6
CASES = {}
digest = hashlib.sha256()
settings = {"scale": 1.0}


def note(*tensors):
    for each in tensors:
        if each is not None:
            digest.update(bytes(each.detach().cpu().contiguous().view(-1).view(torch.uint8).tolist()))


def case(function):
    CASES[function.__name__] = function
    return function


class Block(nn.Module):
    def __init__(self, extra=None):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.extra, self.scale, self.calls = nn.BatchNorm1d(WIDTH), extra, 1.0, 0
        self.register_buffer("count", torch.ones(()))

    def forward(self, x, shift=None):
        y = functional.dropout(functional.gelu(self.first(x) * self.scale * settings["scale"]), 0.25)
        if self.extra:
            y = self.extra(self, y)
        return torch.tanh(self.second(y if shift is None else y + shift) + x)


def train(wrap, extra=None, between=None, forward=None, rows=lambda step: 4, backward=None, context=None):
    """`between` acts once, late, between the two passes."""
    blocks = nn.ModuleList([Block(extra), Block(extra)]).to(DEVICE)
    for step in range(STEPS):
        leaf = torch.randn(rows(step), WIDTH, device=DEVICE, requires_grad=True)
        x = leaf * 2
        with context() if context else contextlib.nullcontext():
            y = forward(blocks, x) if forward else wrap(blocks[1], wrap(blocks[0], x))
        loss = (y.float() * leaf).sum()
        if between and step == LATE:
            with torch.no_grad():
                between(blocks[0], x)
        try:
            backward(loss, blocks, step) if backward else loss.backward()
        except RuntimeError as error:
            print(type(error).__name__, str(error)[:60])
        note(loss, leaf.grad, *(each.grad for each in blocks.parameters()), *blocks.buffers())
        digest.update(repr([each.calls for each in blocks]).encode())
        with torch.no_grad():
            for each in blocks.parameters():
                if each.grad is not None:
                    each.sub_(each.grad, alpha=0.01)
                each.grad = None
    note(torch.rand(2), torch.rand(2, device=DEVICE))


def changes(name, between):
    CASES[name] = functools.partial(train, between=between)


def acts(name, extra, **options):
    CASES[name] = functools.partial(train, extra=extra, **options)


@case
def kept_between_rnns_with_dropout(wrap):
    """On a GPU, each recomputation makes the next RNN draw a new state for its dropout."""
    rnn = nn.LSTM(WIDTH, WIDTH, 2, dropout=0.5).to(DEVICE)
    train(wrap, forward=lambda blocks, x: rnn(wrap(blocks[1], rnn(wrap(blocks[0], x))[0]))[0])


def counts(block, y):
    block.calls += 1
    return y


def counts_when_long(block, y):
    if len(y) == 3:
        block.calls += 1
    return y


def overwrites_what_it_saved(block, y):
    z = y.sigmoid()
    z.data.mul_(2)
    return z


def late_rows(step):
    return 3 if step >= LATE - 1 else 4


def attends(block, y):
    heads = y.view(1, -1, 2, WIDTH // 2).transpose(1, 2)
    return functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)[0]


CASES["kept_plain"] = train
CASES["kept_running_out"] = train  # the test's runner makes some of its kept calls run out of memory midway
CASES["kept_ragged"] = functools.partial(train, rows=lambda step: [8, 8, 8, 8, 5, 8, 12, 3][step])
CASES["kept_autocast"] = functools.partial(train, context=lambda: torch.autocast(DEVICE, torch.bfloat16))
acts("kept_attention", attends)
acts("kept_in_place", lambda block, y: (y + 1).relu_()[:, : WIDTH // 2].repeat(1, 2))
acts("kept_frozen_norm", lambda block, y: functional.batch_norm(y, block.norm.running_mean, block.norm.running_var))
changes("kept_weight", lambda block, x: block.first.weight.mul_(2))
changes("kept_weight_data", lambda block, x: block.first.bias.data.add_(1))
changes("kept_weight_swap", lambda block, x: setattr(block.first.bias, "data", block.first.bias + 1))
changes("kept_new_weight", lambda block, x: setattr(block.first, "bias", nn.Parameter(block.first.bias + 1)))
changes("kept_attribute", lambda block, x: setattr(block, "scale", 2.0))
changes("kept_global", lambda block, x: settings.update(scale=settings["scale"] + 1))
changes("kept_hook", lambda block, x: block.first.register_forward_hook(lambda *_: print("hook")))
changes("kept_input", lambda block, x: x.add_(1))
changes("kept_input_data", lambda block, x: x.data.add_(1))
changes("kept_emptied_cache", lambda block, x: torch.cuda.empty_cache())
acts("kept_late_count", counts_when_long, rows=late_rows)
acts("kept_late_write", lambda block, y: y * block.count.data.add_(1) if len(y) == 3 else y, rows=late_rows)
acts("norm", lambda block, y: block.norm(y))
acts("bare_norm", lambda block, y: functional.batch_norm(y, *list(block.norm.buffers())[:2], training=True))
acts("counter", counts)
acts("buffer", lambda block, y: y * block.count.data.clamp_(max=2))
acts("printing", lambda block, y: print("forward") or y)
acts("reading", lambda block, y: y * 2 if y.sum() > 0 else y)
acts("overwriting", overwrites_what_it_saved)


@case
def kept_partials_and_closures(wrap):
    def forward(blocks, x):
        shift = torch.randn(WIDTH, device=DEVICE)
        x = wrap(functools.partial(blocks[0].__call__, shift=shift), x)
        return wrap(lambda x, scale: blocks[1](x, shift) * scale, x, 0.5)

    train(wrap, forward=forward)


@case
def kept_shared_weights(wrap):
    def forward(blocks, x):
        first, second = wrap(lambda x: (blocks[0](x), x.sin()), x)
        return blocks[0](wrap(blocks[0], wrap(blocks[0], first)) + second) + blocks[0](x)

    train(wrap, forward=forward)
    train(wrap, forward=forward, context=lambda: torch.autocast(DEVICE, torch.bfloat16))


@case
def kept_rebound_closure(wrap):
    def forward(blocks, x):
        for block in blocks:
            x = wrap(lambda x: block(x), x)  # noqa: B023
        return x

    train(wrap, forward=forward)


@case
def kept_changed_output(wrap):
    def forward(blocks, x):
        y = wrap(blocks[0], x)
        if len(x) == 3:
            y.data.mul_(2)
        z = wrap(blocks[1], y)
        return z.mul_(2) if len(x) == 2 else z

    train(wrap, forward=forward, rows=lambda step: [4, 3, 2, 4, 3, 2, 3, 2][step])


@case
def kept_held_alias(wrap):
    aliases = []

    def backward(loss, blocks, step):
        if step == LATE - 1:
            aliases.append(blocks[0].first.bias.data)
        if step == LATE:
            aliases[0].add_(1)
        loss.backward()

    train(wrap, backward=backward)


@case
def kept_alias_of_an_input(wrap):
    aliases = []

    def forward(blocks, x):
        aliases.append(x.data if len(aliases) == LATE else None)
        return wrap(blocks[1], wrap(blocks[0], x))

    train(wrap, forward=forward, between=lambda block, x: aliases[-1].add_(1))


@case
def kept_until_a_batched_pass(wrap):
    def backward(loss, blocks, step):
        if step != LATE:
            return loss.backward()
        try:
            note(*torch.autograd.grad(loss, blocks[0].first.bias, torch.ones(2, device=DEVICE), is_grads_batched=True))
        except RuntimeError as error:
            digest.update(str(error)[:40].encode())

    train(wrap, backward=backward)


def writes_late(wrap, prepare, write=lambda writer: writer(), prepared_at=0):
    """`prepare` gets a bias before a step, and `write` gets its result between the passes of a late one."""
    held, steps = [], iter(range(STEPS))

    def forward(blocks, x):
        held.extend([prepare(blocks[0].first.bias)] if next(steps) == prepared_at else [])
        return wrap(blocks[1], wrap(blocks[0], x))

    train(wrap, forward=forward, between=lambda block, x: write(held[0]))


def into_a_flat_buffer(bias):
    flat = torch.zeros(2 * WIDTH, device=DEVICE)
    bias.data = flat[WIDTH:]
    return flat


def fused_step(bias):
    bias.grad = torch.ones_like(bias)
    torch.optim.SGD([bias], 0.5, fused=True).step()


def through_dlpack(bias):
    return torch.from_dlpack(bias.detach())


def gathered_into(bias):
    if not distributed.is_initialized():
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    distributed.all_to_all_single(bias, bias + 1)


for name, prepare, write in (
    ("kept_flat_buffer", into_a_flat_buffer, lambda flat: flat.add_(1)),
    ("kept_held_export", through_dlpack, lambda twin: twin.add_(1)),
    ("kept_late_export", lambda bias: bias, lambda bias: through_dlpack(bias).add_(1)),
    ("kept_fused_step", lambda bias: bias, fused_step),
    *[("kept_collective", lambda bias: bias, gathered_into)] * (DEVICE == "cpu"),
):
    CASES[name] = functools.partial(writes_late, prepare=prepare, write=write)
for name, way in silent_writes.ways(DEVICE).items():
    CASES[f"kept_{name}"] = functools.partial(writes_late, prepare=way)
for name, way in silent_writes.aliases(DEVICE).items():
    CASES[f"kept_{name}"] = functools.partial(writes_late, prepare=way, prepared_at=LATE)
acts(
    "kept_updated_statistics",
    lambda block, y: functional.batch_norm(y, block.norm.running_mean, block.norm.running_var),
    between=lambda block, x: functional.batch_norm(x, block.norm.running_mean, block.norm.running_var, training=True),
)


@case
def kept_two_passes(wrap):
    def backward(loss, blocks, step):
        loss.backward(retain_graph=True)
        blocks[0].scale = 2.0
        loss.backward()
        blocks[0].scale = 1.0

    train(wrap, backward=backward)


@case
def kept_second_order(wrap):
    def backward(loss, blocks, step):
        if step >= LATE:
            loss = torch.autograd.grad(loss, blocks[1].second.weight, create_graph=True)[0].square().sum()
        loss.backward()

    train(wrap, backward=backward)


@case
def kept_late_setting(wrap):
    def backward(loss, blocks, step):
        torch.set_default_dtype(torch.float64 if step == LATE else torch.float32)
        loss.backward()
        torch.set_default_dtype(torch.float32)

    train(wrap, lambda block, y: y * (torch.ones(WIDTH, device=DEVICE) / 3).sin().float(), backward=backward)


@case
def kept_nothing_alive(wrap):
    inputs = []
    gc.disable()
    train(wrap, forward=lambda blocks, x: inputs.append(weakref.ref(x.untyped_storage())) or wrap(blocks[0], x))
    print([each() is None for each in inputs])
    gc.enable()


@case
def kept_error(wrap):
    def forward(blocks, x):
        with contextlib.suppress(RuntimeError):
            wrap(blocks[0], x[:, 1:])
        print(sys.gettrace(), gc.isenabled(), torch.is_grad_enabled())
        return wrap(blocks[1], x)

    train(wrap, forward=forward)


@case
def fresh_draws(wrap):
    train(functools.partial(wrap, preserve_rng_state=False))


@case
def nested(wrap):
    train(wrap, forward=lambda blocks, x: wrap(lambda x: wrap(blocks[1], blocks[0](x)), x))


@case
def offloaded(wrap):
    train(wrap, context=torch.autograd.graph.save_on_cpu)


@case
def compiled_afterwards(wrap):
    def scale(x):
        return wrap(torch.sin, x) * x.data

    x = torch.randn(4, device=DEVICE, requires_grad=True)
    torch.compile(scale, backend="eager", fullgraph=True)(x).sum().backward()
    note(x.grad)


@case
def kept_until_an_extension_is_loaded(wrap):
    """It comes last, since nothing is kept once one is loaded."""
    writes_late(wrap, silent_writes.extension)


def crowded(wrap):
    """Late in the job, nearly the whole card is taken between the two passes, and then in the middle of the first."""
    blocks = [nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Dropout(), nn.Tanh()).cuda() for _ in range(16)]
    for step in range(12):
        x = torch.randn(1 << 15, 1024, device="cuda", requires_grad=True)
        for index, block in enumerate(blocks):
            x = wrap(block, x)
            if (step, index) in ((7, 15), (10, 8)):
                free, total = torch.cuda.mem_get_info()
                baseline = (index + 4) * x.nbytes + (1 << 29)
                torch.empty(
                    int(free + torch.cuda.memory_reserved() - baseline - 0.04 * total), dtype=torch.uint8, device="cuda"
                )
                torch.cuda.empty_cache()  # or later tensors would split that block, and pin it
        x.square().mean().backward()
        note(*(block[0].bias.grad for block in blocks))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[2:] or CASES:
        for is_reentrant in (False, True):
            os.environ["CASE"] = name + " reentrant" * is_reentrant
            torch.manual_seed(0)
            (CASES | {"crowded": crowded})[name](functools.partial(checkpoint, use_reentrant=is_reentrant))
            print(os.environ["CASE"], digest.hexdigest()[:16])
            digest = hashlib.sha256()
