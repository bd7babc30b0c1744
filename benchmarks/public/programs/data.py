"""`python data.py DIR [--imagenet]`: writes synthetic data for the programs in DIR, in the formats that they read.

It is safe to run again. Only `imagenet` needs the pictures that `--imagenet` adds.
"""

import argparse
import os
import pickle
import struct
from pathlib import Path

import numpy as np


def made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_digits(root: Path, rng: np.random.Generator) -> None:
    raw = made(root / "examples/data/MNIST/raw")
    for kind, count in (("train", 60000), ("t10k", 4000)):
        labels = rng.integers(0, 10, count, dtype=np.uint8)
        images = rng.integers(0, 230, (count, 28, 28), dtype=np.uint8)
        images[np.arange(count), labels * 2 + 4] += 20
        (raw / f"{kind}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, count, 28, 28) + images.tobytes())
        (raw / f"{kind}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels.tobytes())
    made(root / "examples/vae/results")


def write_pictures(root: Path, rng: np.random.Generator) -> None:
    from PIL import Image

    pool = made(root / "jpeg/pool")
    for index in range(64):
        small = Image.fromarray(rng.integers(0, 255, (94, 125, 3), dtype=np.uint8))
        small.resize((500, 375), Image.Resampling.BICUBIC).save(pool / f"{index}.jpg", quality=90)
    for split, count in (("train", 7680), ("val", 130)):
        for index in range(count):
            if not (path := made(root / f"jpeg/{split}/c{index % 10}") / f"{index}.jpg").exists():
                os.link(pool / f"{index % 64}.jpg", path)


def write_text(root: Path) -> None:
    """WikiText-2's test and validation parts become the training text, so that an epoch takes seconds."""
    wiki, kept = root / "examples/word_language_model/data/wikitext-2", 60000
    text = (wiki / "test.txt").read_text() + (wiki / "valid.txt").read_text()
    if len(text) == 2 * kept:  # already rewritten
        text = (wiki / "train.txt").read_text()
    for name, part in (("train", text), ("test", text[:kept]), ("valid", text[:kept])):
        (wiki / f"{name}.txt").write_text(part)

    codes = np.frombuffer(text.encode("ascii", "ignore"), np.uint8).astype(np.uint16)
    chars, letters = made(root / "nanoGPT/data/shakespeare_char"), {code: chr(code) for code in range(128)}
    codes[:-99999].tofile(chars / "train.bin")
    codes[-99999:].tofile(chars / "val.bin")
    meta = {"vocab_size": 128, "itos": letters, "stoi": {letter: code for code, letter in letters.items()}}
    (chars / "meta.pkl").write_bytes(pickle.dumps(meta))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, metavar="DIR")
    parser.add_argument("--imagenet", action="store_true")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    write_digits(args.root, rng)
    if args.imagenet:
        write_pictures(args.root, rng)
    write_text(args.root)
