"""Image files through torchvision's transforms. Prints digests; writes `served` under gitm."""

import hashlib
import pathlib
import sys
import time

import torch
import torchvision
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

torch.manual_seed(0)
for kind in ("jpg", "png"):
    pathlib.Path(f"{kind}/a").mkdir(parents=True)
    for n in range(300):
        Image.fromarray(torch.randint(255, (40, 50, 3), dtype=torch.uint8).numpy()).save(f"{kind}/a/{n}.{kind}")
time.sleep(0.1)
torch.zeros(1, device=sys.argv[1])
served, counts = [], []
if live := sys.modules.get("_gitm.gate.live_gate"):
    sys.modules["_gitm.loader.resource_limits"]._cpus = lambda: 3
    live.LiveGate.applied = lambda self: served.append(self)
    live.LiveGate.can_afford = True
    sys.modules["_gitm.loader.feed"].MAX_LOSS_S = 1e9
    sys.modules["_gitm.loader.lever"].REPAYING_S = 0
    sys.modules["_gitm.loader.worker_pool"].STARTING_MS = 10_000

for kind, steps in (
    ("jpg", [transforms.Resize(32), transforms.CenterCrop(24), transforms.ToTensor(), transforms.Normalize(0.5, 0.2)]),
    ("png", [v2.ToImage(), v2.Resize((24, 24)), v2.ToDtype(torch.float32, scale=True)]),
    ("jpg", [transforms.RandomHorizontalFlip(), transforms.ToTensor()]),
):
    digest, dataset = hashlib.sha256(), torchvision.datasets.ImageFolder(kind, transforms.Compose(steps))
    for images, _ in torch.utils.data.DataLoader(dataset, batch_size=10, shuffle=True):
        digest.update(images.numpy().tobytes())
    print(digest.hexdigest())
    counts.append(str(len(served)))
    served.clear()
pathlib.Path("served").write_text(" ".join(counts))
