"""Which calls a worker may run on one thread."""

import math

import pytest
import torch

from gitmd.injob.loader.single_thread_ops import is_exact
from tests.injob.runtime import on_the_cpu

X = torch.ones(3)
COUNTING = """
import os, pathlib, sys, torch
sys.modules["_gitm.shared.resource_limits"]._cpus = lambda: 2
sys.modules["_gitm.loader.worker_pool"].STARTING_MS = 10_000
sys.modules["_gitm.gate.live_gate"].LiveGate.can_afford = True
torch.set_num_threads(2)
mean, last = torch.full((3, 1, 1), 0.5), sys.argv[1]

def collate(rows):
    pixels = torch.frombuffer(bytearray(3 << 16), dtype=torch.uint8).view(256, 256, 3)
    image = pixels.permute(2, 0, 1).contiguous().to(dtype=torch.float32).div(255).sub_(mean)
    return torch.stack([image.exp() if last == "exp" else image.clone() for _ in rows])

for _ in zip(range(10), loader := torch.utils.data.DataLoader(range(999), batch_size=2, collate_fn=collate)):
    pass
counts = []
for path in pathlib.Path("/proc").glob("[0-9]*"):
    try:
        if os.getsid(int(path.name)) == os.getsid(0) and (path / "comm").read_text() == "gitm-loader\\n":
            counts.append(len(os.listdir(path / "task")))
    except OSError:
        pass
print(max(counts))
"""


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("add", (X, X), {"alpha": 0.1}),
        ("add_", (X, 0.1, X), {}),
        ("div", (X, 3), {"rounding_mode": "floor"}),
        ("div", (X, 1j), {}),
        ("mul", (X, X.cfloat()), {}),
        ("mul", (X, X * math.nan), {}),
        ("mul", (X, math.nan), {}),
        ("sub", (X.bfloat16(), 1), {}),
        ("to", (X, torch.bfloat16), {}),
        ("to", (X,), {"dtype": torch.uint8}),
        ("to", (X, X.half()), {}),
        ("stack", ([X, X.half()],), {}),
        ("cat", ([X, X],), {"out": X.half()}),
        ("clone", (torch.nn.Parameter(X),), {}),
    ],
)
def test_calls_that_keep_the_programs_threads(name, args, kwargs):
    assert not is_exact(name, args, kwargs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8, torch.int64])
def test_the_others_give_the_same_bytes_on_any_number_of_threads(dtype):
    generator, before = torch.Generator().manual_seed(0), torch.get_num_threads()
    a, b = torch.randint(256, (2, 170_003 * dtype.itemsize), dtype=torch.uint8, generator=generator).view(dtype)
    calls = [(name, other) for name in ("add", "sub", "mul", "div") for other in (b.nan_to_num(), 255, 0.1)]
    try:
        for name, *rest in [*calls, ("to", torch.float32), ("to", torch.float64), ("float",), ("flip", 0)]:
            results = [torch.set_num_threads(count) or getattr(a, name)(*rest).numpy().tobytes() for count in (1, 5)]
            assert is_exact(name, (a, *rest), {}) and len(set(results)) == 1, name
    finally:
        torch.set_num_threads(before)


@on_the_cpu
def test_a_worker_makes_a_team_only_for_other_calls(user, ordered):
    env = ordered("use.loader")
    runs = [user.start("python", "-c", COUNTING, last, env=env, start_new_session=True) for last in ("clone", "exp")]
    alone, with_team = (int(run.communicate()[0]) for run in runs)
    assert with_team == alone + 1
