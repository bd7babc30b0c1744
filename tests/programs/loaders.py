"""Loaders meant to fool the loader lever."""

import bisect
import collections
import dataclasses
import functools
import itertools
import logging
import os
import pathlib
import random
import sqlite3
import sys
import tempfile
import time

import numpy as np
import torch
import typing_extensions
from hidden_state import WAYS
from loader_cases import BATCH, DEVICE, SIZE, Of, case, changing, load, main
from numpy.random import default_rng, rand
from torch.utils import data

SCALE = 1
Pair = collections.namedtuple("Pair", "x y")
pathlib.Path("files").mkdir()
for n in range(SIZE):
    pathlib.Path(f"files/{n}").write_bytes(bytes([n % 251]) * 8)


def noise(self, index):
    return torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(index)) + 0.05 * (index % 10), index % 10


@case
def seeded_noise():
    loader = load(Of(noise))
    for _ in range(3):
        yield from loader


@case
def pinned():
    yield from load(Of(noise), pin_memory=DEVICE == "cuda", drop_last=True)


@case
def subset_of_tensors():
    whole = data.TensorDataset(torch.randn(SIZE, 200), torch.arange(SIZE))
    yield from load(data.random_split(whole, [300, 20])[0])


@case
def concatenated_lists():
    rows = [{"x": torch.randn(5), "y": np.float32(n), "name": str(n), "z": np.arange(3) + n} for n in range(SIZE)]
    yield from load(data.ConcatDataset([rows, rows[:20]]), shuffle=False)


@dataclasses.dataclass
class Batch:
    pair: Pair
    extra: collections.OrderedDict


@case
def own_collate():
    def collate(items):
        x = torch.stack([x for x, _ in items]).permute(0, 2, 3, 1)
        return Batch(Pair(x, x[0]), collections.OrderedDict(labels=np.array([y for _, y in items])))

    for batch in load(Of(noise), collate_fn=collate):
        batch.pair.x.add_(1)
        yield batch


@case
def large_sums():
    def total(self, index):
        return torch.randn(200_000, generator=torch.Generator().manual_seed(index)).sum()

    yield from itertools.islice(load(Of(total), batch_size=None), 12)


@case
def large_products_of_nans():
    def product(self, index):
        bits = torch.randint(1 << 22, (2, 100_010), generator=torch.Generator().manual_seed(index), dtype=torch.int32)
        a, b = (bits + (0x7FC00000 if index > 6 else 0x3F000000)).view(torch.float32)
        return a.mul(b)

    yield from itertools.islice(load(Of(product), batch_size=None, shuffle=False), 16)


@case
def flushed_denormals():
    torch.set_flush_denormal(True)
    yield from load(
        Of(lambda self, n: torch.full((70_000,), 1e-30 if n > 40 else 1.0).mul(1e-10).count_nonzero()), shuffle=False
    )
    torch.set_flush_denormal(False)


@case
def cached_type_hints():
    """Pillow's classes lead to one."""
    yield from load(Of(noise, hint=functools.cache(typing_extensions.is_typeddict)))


@case
def inference():
    with torch.inference_mode():
        yield from load(Of(noise))


@case
def worker_info():
    yield from load(Of(lambda self, n: (n, data.get_worker_info() is None, bisect.bisect([5, 9], n))))


@case
def seeded_numpy():
    yield from load(Of(lambda self, n: np.stack([default_rng(n).normal(size=4)] * 2)))


@case
def seeded_numpy_spelt_out():
    yield from load(Of(lambda self, n: np.random.default_rng(n).normal(size=4)))


@case
def own_generator():
    generator = torch.Generator().manual_seed(1)
    for batch in load(Of(noise), generator=generator):
        yield batch, generator.get_state(), torch.rand(1, generator=generator)


@case
def weighted():
    yield from load(Of(noise), sampler=data.WeightedRandomSampler(torch.rand(SIZE), SIZE))


@case
def subset_sampler():
    yield from load(Of(noise), sampler=data.SubsetRandomSampler(list(range(10, SIZE))))


@case
def distributed():
    loader = load(Of(noise), sampler=data.DistributedSampler(range(SIZE), 2, 1))
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        yield from loader


@case
def counting_sampler():
    class Counting:
        given = 0

        def __iter__(self):
            for n in list(range(SIZE)):
                self.given += 1
                yield n if self.given < 200 else random.randrange(SIZE)

    loader = load(Of(noise), sampler=Counting())
    yield from ((batch, loader.sampler.given) for batch in loader)


@case
def endless_sampler():
    yield from itertools.islice(load(Of(noise), sampler=iter(lambda: random.randrange(SIZE), None)), 20)


@case
def several_at_once():
    first, second = load(Of(noise)), load(list(range(SIZE)))
    yield from itertools.islice(first, 7)
    yield from zip(first, second, strict=True)
    yield from zip(first, first, strict=True)


@case
def attribute_changed():
    dataset = Of(lambda self, n: n + self.epoch, epoch=0)
    yield from changing(dataset, lambda: setattr(dataset, "epoch", 1))


@case
def global_changed():
    yield from changing(Of(lambda self, n: n * SCALE), lambda: globals().update(SCALE=2))


@case
def namesake_changed():
    yield from changing(Of(lambda self, n: n * self.SCALE, SCALE=1), lambda: globals().update(SCALE=3))


@case
def environment_changed():
    yield from changing(Of(lambda self, n: os.environ.get("STAGE", "a")), lambda: os.environ.update(STAGE="b"))


@case
def dtype_changed():
    yield from changing(Of(lambda self, n: torch.ones(1) * n), lambda: torch.set_default_dtype(torch.float64))
    torch.set_default_dtype(torch.float32)


@case
def small_tensor_edited():
    labels = torch.arange(SIZE)
    yield from changing(data.TensorDataset(labels), lambda: labels.numpy().fill(7))


@case
def large_tensor_edited():
    images = torch.randn(SIZE, 200)
    yield from changing(data.TensorDataset(images), lambda: images.data[:, 5].zero_())


@case
def large_array_edited():
    images = np.random.rand(SIZE, 200)
    yield from changing(Of(lambda self, n: images[n, 3:9]), lambda: images[::7].fill(0))


@case
def list_shuffled():
    rows = [(n, str(n)) for n in range(SIZE)]
    yield from changing(rows, lambda: random.shuffle(rows))


@case
def rows_edited():
    rows = {n: {"x": torch.ones(2) * n} for n in range(SIZE)}
    yield from changing(Of(lambda self, n: rows[n]), lambda: [row["x"].neg_() for row in rows.values()])


@case
def small_arrays_edited():
    rows, labels = [np.full(4, n, np.int32) for n in range(SIZE)], list(np.arange(SIZE))
    dataset = Of(lambda self, n: (rows[n] * 2, labels[n] + 1))
    yield from changing(dataset, lambda: [row.fill(7) for row in rows[::5]])
    yield from changing(dataset, lambda: [setattr(row, "dtype", np.float32) for row in rows])
    yield from changing(dataset, labels.reverse)


def read(self, index):
    with open(self.paths[index], "rb") as file:
        return np.frombuffer(file.read(), np.uint8).astype(np.float32)


@case
def files_rewritten():
    paths = [pathlib.Path(f"files/{n}") for n in range(SIZE)]

    def rewrite():
        time.sleep(0.1)
        for path in paths[::3]:
            path.write_bytes(b"replaced")

    yield from changing(Of(read, paths=paths), rewrite)


@case
def file_written_through_a_map():
    for folder in (".", "/dev/shm"):
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            labels = np.memmap(file, "f", "w+", shape=SIZE)
            labels[:] = 1
            time.sleep(0.1)
            dataset = Of(lambda self, n: np.fromfile(self.path, "f", 1, offset=4 * n), path=file.name)
            yield from changing(dataset, lambda labels=labels: (time.sleep(0.1), labels.fill(2)))


@case
def large_new_file():
    np.ones(2 << 20, "f").tofile("large")
    yield from load(Of(lambda self, n: np.fromfile("large", "f", 1, offset=4 * n)))


@case
def masked_arrays():
    for width in (2, 200):
        fields = np.ma.masked_array(np.ones((SIZE, width)), mask=False)
        dataset = Of(lambda self, n: self.fields[n].filled(0), fields=fields)
        yield from changing(dataset, lambda fields=fields: (time.sleep(0.1), fields.mask.fill(True)))
    rows = [np.ma.masked_array([1.0], mask=False) for _ in range(SIZE)]
    yield from changing(Of(lambda self, n: rows[n].filled(0)), lambda: [row.mask.fill(True) for row in rows])


@case
def prints_through_map():
    yield from load(Of(lambda self, n: len(list(map(print, [n])))))


@case
def file_appears():
    dataset = Of(lambda self, n: os.path.exists("flag"))
    yield from changing(dataset, pathlib.Path("flag").touch)


def late(action, **attributes):
    """Behaves for long enough that workers start."""

    def get(self, index):
        if index == 200:
            action(self)
        return index

    dataset = Of(get, **attributes)
    yield from load(dataset, shuffle=False)
    yield [vars(dataset)[name] for name in attributes]


@case
def late_append():
    yield from late(lambda self: self.seen.append(1), seen=[])


@case
def late_print():
    yield from late(lambda self: print("once"))


@case
def late_write():
    def get(self, index):
        with open("files/1", "ab" if index == 200 else "rb") as file:
            file.write(b"once") if index == 200 else None
        return index

    yield from load(Of(get), shuffle=False)
    yield pathlib.Path("files/1").read_bytes()


@case
def late_draw():
    yield from load(Of(lambda self, n: torch.rand(int(n == 200)).sum()), shuffle=False)


@case
def late_count():
    def get(self, index):
        self.rare += index == 200
        return self.rare

    yield from load(Of(get, rare=0), shuffle=False)


@case
def late_error():
    batches = iter(load(Of(lambda self, n: 1 / (n - 200)), shuffle=False))
    for _ in range(SIZE // BATCH):
        try:
            yield next(batches)
        except ZeroDivisionError as error:
            yield error


@case
def rare_line():
    def get(self, index):
        if index % 50 == 49:
            return -index
        return index

    yield from load(Of(get), shuffle=False, batch_size=4)


@case
def late_log():
    logger = logging.getLogger("loaders")
    logger.addHandler(logging.StreamHandler(sys.stdout))
    yield from changing(Of(lambda self, n: logger.debug("%d", n) or n), lambda: logger.setLevel(logging.DEBUG))


@case
def counter():
    def get(self, index):
        self.calls += 1
        return self.calls

    yield from load(Of(get, calls=0))


@case
def collate_with_state():
    sizes = []
    yield from load(range(SIZE), collate_fn=lambda items: sizes.append(len(items)) or sum(sizes))


@case
def hidden_counter():
    yield from load(Of(lambda self, n: next(self.count), count=itertools.count()))


@case
def cached():
    cache = functools.cache(lambda n: n * 2)
    yield from load(Of(lambda self, n: cache(n)))
    yield cache.cache_info()


@case
def edits_its_rows():
    images = torch.zeros(SIZE, 200)
    yield from load(Of(lambda self, n: images[n].add_(1)))
    yield images


@case
def edits_shared_rows():
    images = torch.zeros(SIZE, 200).share_memory_()
    yield from load(Of(lambda self, n: images[n].add_(1)))
    yield images


@case
def open_file():
    with open("files/2", "rb", buffering=0) as file:
        yield from load(Of(lambda self, n: file.seek(1, 1)))


@case
def database():
    connection = sqlite3.connect(":memory:")
    yield from load(Of(lambda self, n: connection.execute("SELECT ?", (n,)).fetchone()))
    connection.close()


@case
def torch_random():
    yield from load(Of(lambda self, n: torch.rand(2)))


@case
def numpy_random():
    yield from load(Of(lambda self, n: rand(2)))


@case
def python_random():
    yield from load(Of(lambda self, n: random.random()))


@case
def held_random_modules():
    for module in (random, np.random):
        yield from load(Of(lambda self, n: self.rng.uniform(0, 1) < 0.01, rng=module))


def is_rare(rng):
    return rng.uniform(0, 1) < 0.01


@case
def passed_random_modules():
    yield from load(Of(lambda self, n: is_rare(random)))
    yield from load(Of(lambda self, n: is_rare(np.random)))


@case
def reseeds_numpy():
    yield from changing(Of(lambda self, n: (np.random.seed(0), np.random.rand())[1]), np.random.rand)


@case
def reads_numpy_state():
    yield from changing(Of(lambda self, n: np.random.get_state()[2]), np.random.rand)


@case
def late_numpy_draw():
    yield from load(Of(lambda self, n: np.random.random() if n == 250 else 0.0), shuffle=False)


@case
def hidden_state_changed():
    for read, change in WAYS.values():
        yield from changing(Of(lambda self, n, read=read: read()), change)


@case
def held_generators():
    yield from load(Of(lambda self, n: torch.rand(2, generator=self.own), own=torch.Generator()))
    yield from load(Of(lambda self, n: self.own.normal(), own=default_rng(0)))


def augment(self, n):
    left, top = torch.randint(8, (2,)).tolist()
    return left, top, random.random() < 0.5, np.random.uniform(), self.own.random()


def rejecting(self, n):
    """Draws a number of words that depends on their values."""
    return random.randrange(5), np.random.normal(), torch.randn(()).item()


def disturbed(get, act, epochs=2):
    loader = load(Of(get, own=default_rng(1)))
    for step, batch in enumerate(batch for _ in range(epochs) for batch in loader):
        yield batch, act(step)


@case
def foreseen_draws():
    yield from disturbed(augment, lambda step: None)


@case
def foreseen_beside_the_programs():
    yield from disturbed(augment, lambda step: (torch.randn(64), random.random()))


@case
def chained_draws():
    yield from disturbed(rejecting, lambda step: None)


@case
def nearly_even_draws():
    yield from disturbed(lambda self, n: torch.rand(1 + (n % 100 == 0)).sum(), lambda step: None, epochs=5)


@case
def chained_beside_the_programs():
    yield from disturbed(rejecting, lambda step: np.random.beta(0.2, 0.2))


@case
def streams_moved_now_and_then():
    saved = torch.get_rng_state()
    acts = {10: lambda: torch.set_rng_state(saved), 25: lambda: np.random.seed(3), 33: random.random}
    for get in (augment, rejecting):
        yield from disturbed(get, lambda step: repr(acts.get(step, int)())[:5])


@case
def draws_and_puts_back():
    def peek(self, n):
        state, value = random.getstate(), random.random()
        random.setstate(state)
        return value

    yield from changing(Of(peek), random.random)


@case
def spawns_generators():
    yield from load(Of(lambda self, n: self.own.spawn(1)[0].random(), own=default_rng(0)))


@case
def pid():
    yield from (batch == os.getpid() for batch in load(Of(lambda self, n: os.getpid())))


@case
def clock():
    before = time.time()
    for batch in load(Of(lambda self, n: time.time())):
        yield batch >= before
        before = time.time()


@case
def aliased_tensor():
    images = torch.zeros(SIZE, 200)
    yield from (row.add_(1) for row in load(Of(lambda self, n: images[n]), batch_size=None))
    yield images


@case
def aliased_rows():
    rows = [[n] for n in range(SIZE)]
    yield from (batch[0].append(1) for batch in load(rows, collate_fn=list))
    yield rows


@case
def whole_container():
    values = list(range(20 * SIZE))
    yield from changing(Of(lambda self, n: n + sum(values)), lambda: values.__setitem__(0, 5))


@case
def iterable():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return iter(range(SIZE))

    yield from load(Stream(), shuffle=False)


@case
def on_the_device():
    held = torch.ones(SIZE, 2, device=DEVICE if DEVICE == "cuda" else "meta")
    yield from load(Of(lambda self, n: held[n].numel()))
    if DEVICE == "cuda":
        yield from load(Of(lambda self, n: torch.ones(2).to(DEVICE).cpu()))


main()
