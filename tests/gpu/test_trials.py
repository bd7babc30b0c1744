"""In-job levers proved by trial, through real srun on a real GPU."""

import json

import pytest

from tests.support import User

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]

# Whether cuDNN's own choice can be bettered depends on the card, so a sleep makes sure that there is a gain to find.
SCRIPT = """
import json, pathlib, time, torch
torch.manual_seed(0)
conv, images = torch.nn.Conv2d(64, 64, 3).cuda(), torch.rand(32, 64, 56, 56, device="cuda")
prices = torch.rand(4_000_000, device="cuda")
def step():
    time.sleep(0 if torch.backends.cudnn.benchmark else 0.01)
    return conv(images).abs().mean().item(), prices.cummax(0)[1].sum().item()
for _ in range(10):
    step()
started = time.perf_counter()
results = [step() for _ in range(30)]
print(f"items=30 seconds={time.perf_counter() - started:.6f} benchmark={torch.backends.cudnn.benchmark}")
pathlib.Path("result.json").write_text(json.dumps(results[-1]))
"""


def test_trials_keep_a_switch_and_a_replaced_operator_and_the_job_gets_both(cluster, tmp_path):
    user = User(tmp_path / "work", cluster.environment)
    srun, job = ("srun", "--gres=gpu:1", "-c4", "--time=240"), ("python", user.write("scan.py", SCRIPT))
    assert "benchmark=False" in user.run(*srun, *job).stdout
    plain = json.loads((user.folder / "result.json").read_text())

    policy = user.policy("numerics: tolerant", knob=(), levers="[autotune, scans]")
    done = user.run(*srun, f"--gitm-policy={policy}", *job, timeout=380)
    print(done.stdout, done.stderr)
    [shape] = user.json("ledger", "shapes")
    assert [each["levers"] for each in shape["kept"] if each["state"] == "verified"] == [["autotune", "scans"]]
    assert "benchmark=True" in done.stdout
    assert json.loads((user.folder / "result.json").read_text()) == [pytest.approx(plain[0], rel=1e-3), plain[1]]
