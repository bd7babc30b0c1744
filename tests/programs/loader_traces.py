"""Ways in which a program could tell that its batches were made elsewhere, or that its objects are being watched."""

import enum
import os
import random
import tempfile
import warnings
import weakref

import h5py
import numpy as np
import torch
from loader_cases import SIZE, Of, case, changing, load, main
from PIL import Image

source = np.random.default_rng(0)
Kind = enum.Enum("Kind", "A B")


def row(self, n):
    return self.x[n]


def hdf5(path):
    with h5py.File(path, "w") as file:
        file["x"] = source.random((SIZE, 3))
    return h5py.File(path)["x"]


@case
def dataset_deleted():
    folder = tempfile.TemporaryDirectory(dir=".")
    np.save(path := f"{folder.name}/a.npy", np.ones(3))
    dataset = Of(lambda self, n: np.load(f"{self.folder.name}/a.npy"), folder=folder)
    yield from load(dataset)
    del dataset, folder
    yield os.path.exists(path)


@case
def file_dropped_between_epochs():
    loader = load(dataset := Of(row))
    for _ in range(2):
        dataset.x = hdf5("a.h5")
        yield from loader
        dataset.x = None


@case
def array_dropped_after_a_break():
    loader = load(dataset := Of(row, x=source.random((SIZE, 100))))
    yield from zip(range(15), loader, strict=False)
    old, dataset.x = weakref.ref(dataset.x), None
    yield old() is None


@case
def array_resized_between_epochs():
    loader = load(dataset := Of(lambda self, n: self.x[n] + len(self.x), x=source.random((SIZE, 100))))
    for epoch in range(2):
        dataset.x.resize((SIZE + epoch, 100))
        batches = iter(loader)
        yield from batches


@case
def new_objects_at_the_old_addresses():
    loader = load(dataset := Of(lambda self, n: self.pair[0] * n + self.more[0]["a"] + self.x[n]))
    for epoch in range(6):
        dataset.pair = dataset.more = dataset.x = None
        dataset.pair, dataset.more = (epoch // 2 + 0.5, 1), [{"a": (epoch + 1) // 3 + 0.5}]
        dataset.x = np.full(SIZE, epoch // 5)
        yield from loader


@case
def noise_from_the_c_library():
    yield from load(Of(lambda self, n: np.array(Image.effect_noise((8, 8), 20))))


@case
def warning_due_again():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for step, _ in enumerate(load(Of(lambda self, n: np.log(self.x[n]), x=np.zeros(SIZE)))):
            if step % 8 == 7:
                with warnings.catch_warnings():
                    pass
            yield [(str(each.message), each.category, each.lineno) for each in shown]


@case
def set_in_a_batch():
    yield from map(list, load(Of(lambda self, n: random.randrange(1000)), batch_size=6, collate_fn=set))


@case
def the_very_nan():
    for batch in load(Of(lambda self, n: np.nan), collate_fn=list):
        yield batch.count(np.nan)


@case
def dtype_with_metadata():
    for batch in load(
        Of(row, x=np.zeros((SIZE, 3), np.dtype("i1", metadata={"a": 0}))), collate_fn=lambda r: r[0].copy()
    ):
        yield batch.dtype.metadata


@case
def storage_that_numpy_owns():
    yield from load(Of(lambda self, n: np.full(3, n)), collate_fn=lambda items: torch.from_numpy(np.stack(items)))


@case
def members_and_short_strings():
    for batch in load(Of(lambda self, n: (Kind(1 + n % 2), str(n % 3))), collate_fn=list):
        yield [(kind is Kind.A, text) for kind, text in batch]


@case
def type_of_a_large_array():
    x = source.random((SIZE, 100))
    yield from load(Of(lambda self, n: x[n] * (2 if n > 200 and type(x) is np.ndarray else 1)), shuffle=False)


@case
def type_of_a_large_array_under_another_name():
    def scale(rows, n):
        return 2 if n > 200 and type(rows) in (list, np.ndarray) else 1

    x = source.random((SIZE, 100))
    yield from load(Of(lambda self, n: x[n] * scale(x, n)), shuffle=False)


@case
def dates_as_keys():
    days = np.arange(20 * SIZE).astype("datetime64[ns]")
    prices = dict.fromkeys(days, 1.0)
    yield from changing(Of(lambda self, n: prices[days[n]]), lambda: prices.update(dict.fromkeys(days, 2.0)))


@case
def rows_by_an_array():
    x = source.random((SIZE, 100))
    yield from changing(Of(lambda self, n: x[np.arange(n - 3, n)]), lambda: x.fill(1))


@case
def array_of_names():
    names = np.array([f"{n}.jpg" for n in range(SIZE)], object)
    yield from changing(Of(lambda self, n: len(names[n])), lambda: names.fill("other"))


main()
