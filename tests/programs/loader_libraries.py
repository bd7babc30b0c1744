"""Datasets as each library's users write them."""

import csv
import glob
import gzip
import json
import os
import pickle
import sys
import threading
import time
import typing
import warnings
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import torch
from loader_cases import BATCH, SIZE, Of, case, changing, load, main

source = np.random.default_rng(0)


def files(suffix, write):
    os.mkdir(suffix)
    paths = [f"{suffix}/{n}.{suffix}" for n in range(SIZE)]
    for path in paths:
        write(path)
    return paths


def pixels():
    return source.integers(0, 255, (20, 24, 3), dtype=np.uint8)


@case
def json_files():
    def get(self, index):
        with open(self.paths[index]) as file:
            record = json.load(file)
        return torch.tensor(record["box"]), record["name"]

    paths = files("json", lambda path: Path(path).write_text(json.dumps({"box": [source.random()], "name": path})))
    yield from load(Of(get, paths=paths))


@case
def json_lines():
    lines = [json.dumps({"ids": [n, 1], "text": "é"}) for n in range(SIZE)]
    yield from changing(Of(lambda self, n: json.loads(self.lines[n]), lines=lines), lines.reverse)


def unpickled(self, index):
    with open(self.paths[index], "rb") as file:
        return pickle.load(file)


@case
def pickles():
    paths = files("pkl", lambda path: Path(path).write_bytes(pickle.dumps({"x": pixels(), "y": np.float32(1)})))
    yield from load(Of(unpickled, paths=paths))


@case
def torch_files():
    paths = files("pt", lambda path: torch.save({"x": torch.from_numpy(pixels()), "y": 1}, path))
    yield from load(Of(lambda self, n: torch.load(self.paths[n]), paths=paths))


@case
def npy_files():
    yield from load(Of(lambda self, n: np.load(self.paths[n]), paths=files("npy", lambda p: np.save(p, pixels()))))


@case
def npz_files():
    paths = files("npz", lambda path: np.savez_compressed(path, image=pixels()))
    yield from load(Of(lambda self, n: np.load(self.paths[n])["image"], paths=paths))


@case
def memory_map():
    np.save("tokens.npy", np.arange(SIZE * 200, dtype=np.uint16))

    def get(self, index):
        return torch.from_numpy(self.tokens[index * 64 : index * 64 + 65].astype(np.int64))

    dataset = Of(get, tokens=np.load("tokens.npy", mmap_mode="r"))
    yield from changing(dataset, lambda: np.load("tokens.npy", mmap_mode="r+").fill(7))


@case
def memory_map_written_just_after_a_worker_fetched():
    """The worker that has the next batch waits for the write, between its fetch and its copy of the rows."""
    np.save("rows.npy", np.zeros((SIZE, 100)))
    rows, tracking, program = (
        np.load("rows.npy", mmap_mode="r"),
        sys.modules.get("_gitm.loader.row_tracking"),
        os.getpid(),
    )

    def gather(containers, keys, original=tracking and tracking.gather):
        if os.getpid() != program and 10 * BATCH in keys[id(rows)]:
            Path("fetched").touch()
            while not rows[-1, -1]:
                time.sleep(0.01)
        return original(containers, keys)

    def write():
        for _ in range(1000 if tracking else 0):
            if not Path("fetched").exists():
                time.sleep(0.01)
        np.load("rows.npy", mmap_mode="r+").fill(7)

    with mock.patch.object(tracking or mock.Mock(), "gather", gather):
        yield from changing(Of(lambda self, n: self.rows[n].sum(), rows=rows), write, shuffle=False)


@case
def folder_gets_another_file():
    def get(self, index):
        return len(os.listdir("frames")), sorted(glob.glob("frames/*.png"))[-1]

    os.mkdir("frames")
    Path("frames/0.png").touch()
    yield from changing(Of(get), Path("frames/1.png").touch)


@case
def file_comes_and_goes_between_batches():
    def get(self, index):
        np.sort(np.sin(np.arange(60000.0)))
        return len(os.listdir("busy"))

    os.mkdir("busy")
    for step, batch in enumerate(load(Of(get))):
        yield batch
        if step > 13:
            time.sleep(0.004)
            Path("busy/lock").touch()
            time.sleep(0.004)
            os.remove("busy/lock")


@case
def resolved_file_is_removed():
    def get(self, index):
        try:
            return Path("brief").resolve(strict=True).name
        except FileNotFoundError:
            return "gone"

    Path("brief").touch()
    yield from changing(Of(get), Path("brief").unlink)


@case
def dialect_is_registered_again():
    csv.register_dialect("ours", delimiter=",")
    dataset = Of(lambda self, n: next(csv.reader(["a,b;c"], "ours"))[0])
    yield from changing(dataset, lambda: csv.register_dialect("ours", delimiter=";"))


@case
def warnings_are_forgotten_between_items():
    def get(self, index):
        with warnings.catch_warnings():
            pass
        return np.float64(1) / (index < 200 or index % 4)

    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        yield from load(Of(get), shuffle=False)
    yield len(shown)


@case
def file_grows():
    Path("growing").touch()
    yield from changing(Of(lambda self, n: os.path.getsize("growing")), lambda: Path("growing").write_text("more"))


@case
def link_gets_another_target():
    def relink():
        os.remove("latest")
        os.symlink("second", "latest")

    os.symlink("first", "latest")
    yield from changing(Of(lambda self, n: os.path.basename(os.path.realpath("latest"))), relink)


@case
def working_folder_changes():
    os.mkdir("elsewhere")
    yield from changing(Of(lambda self, n: "elsewhere" in os.path.abspath("x")), lambda: os.chdir("elsewhere"))
    os.chdir("..")


@case
def stat_by_a_bound_name():
    ask = os.stat
    Path("bound").touch()
    yield from changing(Of(lambda self, n: ask("bound").st_size), lambda: Path("bound").write_text("more"))


@case
def annotations_and_tables_as_text():
    def get(self, index):
        with gzip.open(self.tables[index], "rt") as file:
            rows = list(csv.reader(file))
        return (
            rows,
            np.loadtxt(self.numbers[index]),
            [each.text for each in ElementTree.parse(self.trees[index]).iter("x")],
        )

    trees = files("xml", lambda path: Path(path).write_text(f"<box><x>{source.random()}</x></box>"))
    tables = files("gz", lambda path: Path(path).write_bytes(gzip.compress(b"%f,2" % source.random())))
    numbers = files("txt", lambda path: np.savetxt(path, source.random(3)))
    dataset = Of(get, trees=trees, tables=tables, numbers=numbers)
    yield from changing(dataset, lambda: [Path(path).write_text("<box><x>0</x></box>") for path in trees])


@case
def neighbours_and_rotations():
    from scipy import ndimage
    from scipy.spatial import distance, transform

    def get(self, index):
        cloud = transform.Rotation.from_euler("z", index).apply(self.clouds[index])
        return ndimage.rotate(distance.cdist(cloud, cloud), index, reshape=False)

    yield from load(Of(get, clouds=source.random((SIZE, 20, 3))))


@case
def filter_bank_used_whole():
    bank = source.random((200, 80))
    yield from changing(Of(lambda self, n: np.full(200, n) @ bank), lambda: bank.fill(1))


@case
def warns_from_python():
    def get(self, index):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.warn("unheard", stacklevel=1)
        return index

    yield from load(Of(get))


@case
def pillow():
    from PIL import Image

    paths = files("jpg", lambda path: Image.fromarray(pixels()).save(path))
    yield from load(Of(lambda self, n: np.array(Image.open(self.paths[n]).convert("RGB").resize((8, 8))), paths=paths))


@case
def subscripted_type_beside_another_packages_cache():
    typing._tp_cache(lambda: None)  # as optree does, which PyTorch imports if it is installed
    yield from load(Of(lambda self, n: typing.cast(typing.IO[bytes], n)))


@case
def opencv():
    import cv2

    def get(self, index):
        image = cv2.cvtColor(cv2.imread(self.paths[index]), cv2.COLOR_BGR2RGB)
        return (
            cv2.GaussianBlur(cv2.resize(image, (400, 400), interpolation=cv2.INTER_LINEAR), (3, 3), 0)[::50, ::50] / 255
        )

    paths = files("png", lambda path: cv2.imwrite(path, pixels()))
    yield from changing(Of(get, paths=paths), lambda: [cv2.imwrite(path, pixels()) for path in paths])


@case
def opencv_beside_numpys_namesakes():
    import cv2

    cv2.imwrite("one.png", pixels())
    yield from load(Of(lambda self, n: cv2.imread("one.png").reshape(-1, 3).max(0).mean() + n))


@case
def opencv_by_a_bound_name():
    from cv2 import imread, imwrite

    paths = files("bmp", lambda path: imwrite(path, pixels()))
    yield from changing(Of(lambda self, n: imread(paths[n])), lambda: [imwrite(path, pixels()) for path in paths])


@case
def decoder_warns():
    import cv2

    paths = files("jpeg", lambda path: cv2.imwrite(path, pixels()))
    whole = Path(paths[250]).read_bytes()
    Path(paths[250]).write_bytes(whole[:-40])
    yield from load(Of(lambda self, n: cv2.imread(paths[n])), shuffle=False)


class Pid:
    def __reduce__(self):
        return os.getpid, ()


class Sample:
    scale = 1


@case
def pickle_calls_a_function():
    blobs = [pickle.dumps(Pid() if n == 250 else 0) for n in range(SIZE)]
    yield from (batch == os.getpid() for batch in load(Of(lambda self, n: pickle.loads(blobs[n])), shuffle=False))


@case
def unpickled_class_changes():
    blob = pickle.dumps(Sample())
    yield from changing(Of(lambda self, n: pickle.loads(blob).scale), lambda: setattr(Sample, "scale", 2))


@case
def json_hook_prints():
    decoder = json.JSONDecoder(object_hook=print)
    yield from load(Of(lambda self, n: len(decoder.decode("[{}]"))))


@case
def thread_local_set_later():
    local = threading.local()
    yield from changing(Of(lambda self, n: getattr(local, "scale", 1)), lambda: setattr(local, "scale", 2))


main()
