"""Classify seeded synthetic photographs with a timm model (random weights); writes each one's five best classes."""

import argparse
import time

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

BATCH_SIZE = 16


class Photographs(Dataset):
    def __init__(self, count, seed, transform):
        self.count, self.seed, self.transform = count, seed, transform

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        pixels = np.random.default_rng([self.seed, index]).integers(256, size=(256, 256, 3), dtype=np.uint8)
        return self.transform(Image.fromarray(pixels))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=300)
    parser.add_argument("--model", default="convnext_tiny")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", default="predictions.csv")
    args = parser.parse_args()

    timm.utils.random_seed(args.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model(args.model, pretrained=False).to(device).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model), is_training=False)
    loader = DataLoader(Photographs(args.batches * BATCH_SIZE, args.seed, transform), batch_size=BATCH_SIZE)
    rows = []
    start = time.perf_counter()
    with torch.inference_mode():
        for images in loader:
            probabilities, classes = model(images.to(device)).softmax(dim=1).topk(5)
            rows.append(np.hstack([classes.cpu().numpy(), probabilities.cpu().numpy()]))
    seconds = time.perf_counter() - start
    table = np.vstack(rows)
    with open(args.out, "w") as file:
        np.savetxt(file, table, fmt="%.9g", delimiter=",")
    print(f"items={len(table)} seconds={seconds:.3f} items_per_s={len(table) / seconds:.1f}")


if __name__ == "__main__":
    main()
