"""Datasets of HDF5 files, sounds, texts and graphs."""

import fcntl
import os
import time

import h5py
import numpy as np
import soundfile
import tokenizers
import torch
import transformers
from loader_cases import BATCH, SIZE, Of, case, changing, load, main

source = np.random.default_rng(0)


def hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("images", data=source.integers(0, 255, (SIZE, 8, 8), np.uint8), compression="gzip")
        file.create_group("labels").create_dataset("fine", data=source.integers(0, 9, SIZE)).attrs["scale"] = 2
    return path


def opened_each_time(self, n):
    with h5py.File(self.path, self.mode) as file:
        return file["images"][n], file["labels/fine"][n] * file["labels/fine"].attrs["scale"]


@case
def hdf5_opened_each_time():
    """The program's own opening for writing needs the file's lock."""
    yield from changing(Of(opened_each_time, path=hdf5("a.h5"), mode="r"), lambda: hdf5("a.h5"))


@case
def hdf5_kept_open():
    with h5py.File(hdf5("b.h5")) as file:
        yield from load(Of(lambda self, n: (self.x[n], file["labels"]["fine"][n]), x=file["images"]))
    with open("b.h5") as closed:
        yield fcntl.flock(closed, fcntl.LOCK_EX | fcntl.LOCK_NB)


@case
def hdf5_opened_by_each_worker():
    def get(self, n):
        if self.file is None:
            self.file = h5py.File(self.path)
        return self.file["images"][n]

    yield from load(Of(get, path=hdf5("c.h5"), file=None), num_workers=1, batch_size=4)


@case
def hdf5_closed_midway():
    file = h5py.File(hdf5("d.h5"))
    try:
        yield from changing(Of(lambda self, n: self.x[n], x=file["images"]), file.close)
    except OSError as error:
        yield str(error)


@case
def hdf5_open_for_writing():
    with h5py.File(hdf5("e.h5"), "r+") as file:
        yield from changing(Of(lambda self, n: file["images"][n]), lambda: file["images"].__setitem__(..., 1))


@case
def hdf5_opened_for_writing_each_time():
    yield from load(Of(opened_each_time, path=hdf5("f.h5"), mode="r+"))


@case
def hdf5_external_link():
    with h5py.File("g.h5", "w") as file:
        file["images"], file["labels"] = (h5py.ExternalLink(hdf5("h.h5"), name) for name in ("images", "labels"))
    yield from changing(Of(opened_each_time, path="g.h5", mode="r"), lambda: hdf5("h.h5"))


@case
def hdf5_virtual():
    layout = h5py.VirtualLayout((SIZE, 8, 8), np.uint8)
    layout[:] = h5py.VirtualSource(hdf5("j.h5"), "images", (SIZE, 8, 8))
    with h5py.File("i.h5", "w") as file:
        file.create_virtual_dataset("images", layout)

    def get(self, n):
        with h5py.File("i.h5") as file:
            return file["images"][n]

    yield from changing(Of(get), lambda: hdf5("j.h5"))


def sounds(suffix):
    os.makedirs(suffix, exist_ok=True)
    paths = [f"{suffix}/{n}.{suffix}" for n in range(SIZE)]
    for path in paths:
        soundfile.write(path, source.random(200) - 0.5, 16000)
    return paths


@case
def sound_files():
    yield from changing(Of(lambda self, n: soundfile.read(self.paths[n]), paths=sounds("wav")), lambda: sounds("wav"))


@case
def sound_excerpts():
    def get(self, n):
        with soundfile.SoundFile(self.paths[n]) as file:
            file.seek(int(torch.randint(file.frames - 50, ())))
            return torch.from_numpy(file.read(50, dtype="float32"))

    yield from load(Of(get, paths=sounds("flac")))


@case
def sound_written():
    yield from load(Of(lambda self, n: soundfile.write(f"out{n}.wav", np.zeros(9), 8000) or n), sampler=range(200))
    time.sleep(0.1)
    yield sum(name.startswith("out") for name in os.listdir())


def tokenizer(model=None):
    inner = tokenizers.Tokenizer(model or tokenizers.models.WordLevel({"?": 0, "a": 1, "1": 2, "c": 3}, "?"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="?")


def encoded(self, n):
    found = self.tokenizer(f"A a {n} b c", max_length=8, padding="max_length", truncation=True, return_tensors="pt")
    return found["input_ids"].flatten(), found["attention_mask"].flatten()


@case
def tokens_added():
    yield from changing(dataset := Of(encoded, tokenizer=tokenizer()), lambda: dataset.tokenizer.add_tokens(["b"]))


@case
def tokenizer_gets_a_normalizer():
    inner = (dataset := Of(encoded, tokenizer=tokenizer())).tokenizer.backend_tokenizer
    yield from changing(dataset, lambda: setattr(inner, "normalizer", tokenizers.normalizers.Lowercase()))


@case
def tokenizer_gets_another_vocabulary():
    inner = (dataset := Of(encoded, tokenizer=tokenizer())).tokenizer.backend_tokenizer
    other = tokenizers.models.WordLevel({"?": 0, "a": 1, "1": 2, "b": 3}, "?")
    yield from changing(dataset, lambda: setattr(inner, "model", other))


@case
def tokenizer_in_collate():
    own = tokenizer()
    own(["a"] * 99)  # which starts its threads
    collate = lambda texts: own(texts, padding=True, return_tensors="pt")  # noqa: E731
    for batch in load(Of(lambda self, n: "a c " * (n % 5 + 1)), collate_fn=collate):
        yield dict(batch), batch.word_ids(1)


@case
def padding_collator():
    collate = transformers.DataCollatorWithPadding(own := tokenizer())
    yield from map(dict, load(Of(lambda self, n: own("a c " * (n % 5 + 1))), collate_fn=collate))


@case
def graphs():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader

    sizes = source.integers(3, 9, SIZE).tolist()
    dataset = [Data(x=torch.rand(n, 4), edge_index=torch.randint(n, (2, 2 * n)), y=torch.tensor([n])) for n in sizes]
    for step, batch in enumerate(DataLoader(dataset, BATCH, shuffle=True)):
        yield type(batch), batch.to_dict(), batch.num_graphs, batch[1].to_dict(), batch._store._parent() is batch
        if step == 9:
            for each in dataset:
                each.x += 1


main()
