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


def write_citations(root: Path, rng: np.random.Generator) -> None:
    """A graph of Cora's size. Run as a module from its repository, pygcn looks for it beside that."""
    cora, papers, words, topics = made(root / "data/cora"), 2708, 1433, 7
    has_word = rng.random((papers, words)) < 0.012
    has_word[np.arange(papers), np.arange(papers) % topics] = True
    rows = ("\t".join(row) for row in np.where(has_word, "1", "0").tolist())
    lines = (f"{paper}\t{row}\ttopic{paper % topics}\n" for paper, row in enumerate(rows))
    (cora / "cora.content").write_text("".join(lines))
    np.savetxt(cora / "cora.cites", rng.integers(0, papers, (5429, 2)), "%d", "\t")


def write_clicks(root: Path, rng: np.random.Generator) -> None:
    """Seven days of Criteo's Kaggle data, as DLRM leaves them after processing, with smaller tables."""
    folder, days, per_day = made(root / "dlrm/input"), 7, 10240
    counts, rows = np.geomspace(3, 100000, 26).astype(np.int32), days * per_day
    dense = rng.integers(0, 100, (rows, 13), dtype=np.int32)
    sparse = (rng.random((rows, 26)) ** 3 * counts).astype(np.int32)
    clicks = (rng.random(rows) < dense[:, 0] / 200).astype(np.int32)
    np.savez(folder / "kaggleAdDisplayChallenge_processed.npz", X_int=dense, X_cat=sparse, y=clicks, counts=counts)
    np.savez(folder / "train_day_count.npz", total_per_file=[per_day] * days)


def write_point_clouds(root: Path, rng: np.random.Generator) -> None:
    """Ten classes in ModelNet's format, with one cloud for each."""
    folder = made(root / "Pointnet_Pointnet2_pytorch/data/modelnet40_normal_resampled")
    kinds = [f"kind{index}" for index in range(10)]
    names = [f"{kinds[index % 10]}_{index:04d}" for index in range(216)]
    for part, lines in (("shape_names", kinds), ("train", names[:192]), ("test", names[192:])):
        (folder / f"modelnet10_{part}.txt").write_text("\n".join(lines) + "\n")
    for index, kind in enumerate(kinds):
        points = (rng.normal(size=(1024, 6)) * rng.uniform(0.1, 1, 6)).tolist()
        text = "".join(",".join(f"{value:.6f}" for value in point) + "\n" for point in points)
        for name in names[index::10]:
            (made(folder / kind) / f"{name}.txt").write_text(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, metavar="DIR")
    parser.add_argument("--imagenet", action="store_true")
    args, rng = parser.parse_args(), np.random.default_rng(0)
    write_digits(args.root, rng)
    if args.imagenet:
        write_pictures(args.root, rng)
    write_text(args.root)
    for write in (write_citations, write_clicks, write_point_clouds):
        write(args.root, np.random.default_rng(0))
