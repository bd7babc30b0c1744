"""Image files through torchvision's transforms, as its tutorials write them."""

import importlib.util
import pathlib
import sys

import torch
from loader_cases import SIZE, case, load, main
from PIL import Image

if not importlib.util.find_spec("torchvision"):  # see the Makefile
    sys.path.append(f"{sys.prefix}/torchvision")
if not torch.version.cuda:  # its compiled operators may not load then, and importing it needs these two declared
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")

from torchvision import datasets, transforms
from torchvision.transforms import v2

torch.manual_seed(0)
for kind in ("jpg", "png"):
    pathlib.Path(f"{kind}/a").mkdir(parents=True)
    for n in range(SIZE):
        Image.fromarray(torch.randint(255, (40, 50, 3), dtype=torch.uint8).numpy()).save(f"{kind}/a/{n}.{kind}")


def folder(kind, *steps, **options):
    return load(datasets.ImageFolder(kind, transforms.Compose(steps)), batch_size=4, **options)


@case
def validation():
    steps = transforms.Resize(32), transforms.CenterCrop(24), transforms.ToTensor(), transforms.Normalize(0.5, 0.2)
    yield from folder("jpg", *steps)


@case
def training():
    yield from folder("jpg", transforms.RandomResizedCrop(24), transforms.RandomHorizontalFlip(), transforms.ToTensor())


@case
def training_with_workers():
    steps = transforms.RandomResizedCrop(24), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    yield from folder("jpg", *steps, num_workers=1)


@case
def padded_crops_and_colors():
    steps = transforms.RandomCrop(32, padding=4), transforms.ColorJitter(0.4, 0.4, 0.4), transforms.ToTensor()
    yield from folder("png", *steps)


@case
def validation_v2():
    yield from folder("png", v2.ToImage(), v2.Resize((24, 24)), v2.ToDtype(torch.float32, scale=True))


@case
def training_v2():
    steps = v2.RandomResizedCrop(24), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)
    yield from folder("jpg", v2.ToImage(), *steps, v2.Normalize([0.5] * 3, [0.2] * 3))


main(cpus=4)
