"""What is measured. No policy here names a lever."""

from dataclasses import dataclass, replace

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
ARMS = {
    "first": ("exact",),
    "replay": ("exact", "tolerant"),
    "unharmed": ("exact",),
    "compile": ("default", "reduce-overhead"),
    "sweep": tuple(map(str, BATCH_SIZES)),
}
CACHES = {
    "first": "warm disk; an empty ledger in each round",
    "replay": "warm disk; a ledger and caches from runs until one brought no new verdict",
    "unharmed": "warm disk; an empty ledger in the first round",
    "compile": "warm disk; Inductor's cache from one earlier run",
    "sweep": "warm disk; one untimed run of each arm",
}

# For one untimed run, so that no arm pays for a cold disk or Python's bytecode. A stock program runs whole, because
# its libraries load or compile some kernels only in a later step.
BRIEF = {
    "orderbook.py": "--events 5000000",
    "lidar.py": "--frames 2",
    "fold.py": "--proteins 1",
    "embed.py": "--documents 3",
    "train.py": "--steps 2",
    "sampler.py": "--grids 1",
    "tuned.py": "--steps 2",
}


@dataclass(frozen=True)
class Case:
    kind: str
    command: str
    shapes: str
    precision: str = "fp32"


_CONVOLUTIONS = "fp32, with PyTorch's default TF32 convolutions"
_REPLAYED = {
    "orderbook": Case("replay", "jobs/orderbook.py", "chunks of 5,000,000 events", "int64"),
    "lidar": Case("replay", "jobs/lidar.py", "6,000 x 20 x 9 points on 432 x 496 cells", _CONVOLUTIONS),
    "lidar-heavy": Case("replay", "jobs/lidar.py --preset heavy", "30,000 x 20 x 9 points on 512 x 512", _CONVOLUTIONS),
    "fold": Case("replay", "jobs/fold.py", "128 sequences x 384 residues, 12 blocks"),
    "embed": Case("replay", "jobs/embed.py", "BERT-base, 1 x 32, 64 or 128 tokens", "fp16"),
    "train": Case("replay", "jobs/train.py", "ResNet-18, 64 x 3 x 64 x 64", _CONVOLUTIONS),
    "sampler": Case("replay", "jobs/sampler.py", "8 grids of 4,096 to 32,768 points"),
    "stencil": Case("replay", "jobs/stencil.cu 10000", "2,048 x 2,048 cells"),
}


def _like(name: str, kind: str, arguments: str = "") -> Case:
    return replace(_REPLAYED[name], kind=kind, command=f"{_REPLAYED[name].command} {arguments}".strip())


CASES = {
    "first-orderbook": _like("orderbook", "first", "--events 2000000000"),  # these take about 40 s without gitm
    "first-lidar": _like("lidar", "first", "--frames 10000"),
    "first-train": _like("train", "first", "--steps 2200"),
    **_REPLAYED,
    "tuned": Case("unharmed", "jobs/tuned.py", "8,192 x 8,192 matrices", "bf16"),
    "cupy": Case("unharmed", "stock/cupy_diffusion.py", "1,024 x 1,024 cells"),
    "generate": Case("unharmed", "stock/generate_text.py", "GPT-2, 4 x 16 to 40 tokens and 64 new ones"),
    "geometric": Case("unharmed", "stock/geometric_train.py", "batches of 64 random graphs"),
    "lightning": Case("unharmed", "stock/lightning_train.py", "3 x 32 x 32 images", _CONVOLUTIONS),
    "timm": Case("unharmed", "stock/timm_classify.py", "ConvNeXt-T, 3 x 224 x 224 images", _CONVOLUTIONS),
    "trainer": Case("unharmed", "stock/trainer_finetune.py", "BERT of 4 layers x 512"),
    **{f"compile-{name}": _like(name, "compile") for name in ("embed", "train", "lidar")},
    **{f"sweep-{name}": _like(name, "sweep", "--frames 512") for name in ("lidar", "lidar-heavy")},
}
