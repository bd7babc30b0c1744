"""A dataset for each library, as its tutorials write one, over synthetic files in the working directory."""

import json
import pickle
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

SIZE, FILES, BATCH = 200_000, 256, 64
WORDS = [f"w{n}" for n in range(5000)]
PIPELINES: dict[str, Callable[[], Any]] = {}
source = np.random.default_rng(0)


class Items(Dataset):
    def __init__(self, get: Callable[[int], Any], rows: int = FILES) -> None:
        self.get, self.rows = get, rows

    def __len__(self) -> int:
        return SIZE

    def __getitem__(self, index: int) -> Any:
        return self.get(index % self.rows)


def pipeline(make: Callable[[], Any]) -> None:
    PIPELINES[make.__name__.removesuffix("_")] = make


def load(dataset: Any, **options: Any) -> DataLoader:
    return DataLoader(dataset, BATCH, shuffle=True, **options)


def file(name: str, write: Callable[[str], object]) -> str:
    if not Path(name).exists():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write(name)
    return name


def files(suffix: str, write: Callable[[str], object]) -> list[str]:
    return [file(f"{suffix}/a/{n}.{suffix}", write) for n in range(FILES)]


def pixels(*shape: int) -> Any:
    return source.integers(0, 255, shape, np.uint8)


def photos() -> list[str]:
    return files("jpg", lambda path: Image.fromarray(pixels(60, 80, 3)).resize((320, 240)).save(path))


@pipeline
def json_() -> DataLoader:
    def get(n: int) -> Any:
        with open(paths[n]) as opened:
            return torch.tensor(json.load(opened)["points"])

    paths = files("json", lambda path: Path(path).write_text(json.dumps({"points": source.random((200, 3)).tolist()})))
    return load(Items(get))


@pipeline
def pickle_() -> DataLoader:
    def get(n: int) -> Any:
        with open(paths[n], "rb") as opened:
            return torch.tensor(pickle.load(opened)["points"])

    paths = files(
        "pkl", lambda path: Path(path).write_bytes(pickle.dumps({"points": source.random((400, 3)).tolist()}))
    )
    return load(Items(get))


@pipeline
def torch_load() -> DataLoader:
    paths = files("pt", lambda path: torch.save({"x": torch.from_numpy(source.random((50, 40)))}, path))
    return load(Items(lambda n: torch.load(paths[n])["x"].float()))


@pipeline
def memory_map() -> DataLoader:
    rows = np.load(file("rows.npy", lambda path: np.save(path, pixels(4000, 4096))), mmap_mode="r")
    return load(Items(lambda n: torch.from_numpy(np.log1p(np.abs(np.fft.rfft(rows[n]))).astype("f")), len(rows)))


@pipeline
def pandas_() -> DataLoader:
    import pandas as pd

    table = pd.DataFrame(np.random.rand(5000, 20)).assign(name=WORDS)
    return load(Items(lambda n: (table.iloc[n, :20].to_numpy("f"), table.iloc[n, 20]), len(table)))


@pipeline
def scipy_sparse() -> DataLoader:
    from scipy import sparse

    rows = sparse.random(2000, 2000, 0.02, "csr", "f", random_state=0)
    return load(Items(lambda n: torch.from_numpy(rows[n].toarray().squeeze()), rows.shape[0]))


@pipeline
def h5py_() -> DataLoader:
    import h5py

    def write(path: str) -> None:
        with h5py.File(path, "w") as opened:
            opened.create_dataset("x", data=pixels(2000, 64, 64) // 16, chunks=(1, 64, 64), compression="gzip")

    def get(n: int) -> Any:
        with h5py.File(path) as opened:
            return torch.from_numpy(opened["x"][n])

    path = file("images.h5", write)
    return load(Items(get, 2000))


@pipeline
def opencv() -> DataLoader:
    import cv2

    paths = photos()
    return load(Items(lambda n: cv2.resize(cv2.cvtColor(cv2.imread(paths[n]), cv2.COLOR_BGR2RGB), (64, 64))))


@pipeline
def pillow() -> DataLoader:
    paths = photos()
    return load(Items(lambda n: np.array(Image.open(paths[n]).convert("RGB").resize((64, 64)))))


@pipeline
def arrow() -> DataLoader:
    import pyarrow as pa

    table = pa.table({"ids": np.random.randint(0, 999, (2000, 256)).tolist()})
    return load(Items(lambda n: torch.tensor(table["ids"][n].as_py()), len(table)))


@pipeline
def datasets_() -> DataLoader:
    import datasets

    def write(path: str) -> None:
        datasets.Dataset.from_dict({"ids": pixels(SIZE // 4, 64), "label": pixels(SIZE // 4)}).save_to_disk(path)

    datasets.disable_progress_bars()
    return load(datasets.load_from_disk(file("saved", write)).with_format("torch"))


@pipeline
def tokenizers_() -> DataLoader:
    import tokenizers
    import transformers

    inner = tokenizers.Tokenizer(tokenizers.models.WordPiece({word: n for n, word in enumerate(WORDS)}, unk_token="w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="w1")
    texts = [" ".join(random.choices(WORDS, k=100)) for _ in range(FILES)]
    options = {"max_length": 128, "padding": "max_length", "truncation": True, "return_tensors": "pt"}
    return load(Items(lambda n: tokenizer(texts[n], **options)["input_ids"].flatten()))


@pipeline
def soundfile_() -> DataLoader:
    import soundfile

    paths = files("flac", lambda path: soundfile.write(path, source.random(16000) - 0.5, 16000))
    return load(Items(lambda n: torch.from_numpy(soundfile.read(paths[n], dtype="float32")[0])))


def image_folder(transform: Any) -> DataLoader:
    import torchvision

    photos()
    return load(Items(torchvision.datasets.ImageFolder("jpg", transform).__getitem__))


@pipeline
def torchvision_v1() -> DataLoader:
    from torchvision import transforms as v1

    steps = v1.RandomResizedCrop(64), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize([0.5] * 3, [0.2] * 3)
    return image_folder(v1.Compose(steps))


@pipeline
def torchvision_v2() -> DataLoader:
    from torchvision.transforms import v2

    steps = v2.RandomResizedCrop(64), v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)
    return image_folder(v2.Compose([*steps, v2.Normalize([0.5] * 3, [0.2] * 3)]))


@pipeline
def small_images() -> DataLoader:
    """Nearly all Python, as MNIST is."""
    from torchvision import transforms as v1

    images = torch.randint(255, (4000, 28, 28), dtype=torch.uint8)
    transform = v1.Compose([v1.ToTensor(), v1.Normalize(0.1, 0.3)])
    return load(Items(lambda n: transform(Image.fromarray(images[n].numpy())), len(images)))


@pipeline
def torch_geometric_() -> DataLoader:
    from torch_geometric import data, loader

    sizes = [random.randrange(10, 40) for _ in range(FILES)]
    graphs = [data.Data(torch.rand(n, 16), torch.randint(n, (2, 4 * n)), y=torch.tensor([n])) for n in sizes]
    return loader.DataLoader(graphs * (SIZE // FILES), BATCH, shuffle=True)
