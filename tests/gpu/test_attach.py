"""`gitm attach --job` through real srun, on a real GPU."""

import pytest

from tests.support import User

pytestmark = pytest.mark.gpu

PROGRAM = """
import os, torch
x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
first = x @ x
print(os.environ["SLURM_JOB_ID"], flush=True)
while not os.path.exists("stop"):
    for _ in range(20):
        y = x @ x
    assert torch.equal(y, first)
"""


@pytest.mark.parametrize("mode", ["profile", "off"])
def test_a_running_job_is_profiled_and_goes_on(cluster, tmp_path, mode):
    user = User(tmp_path / "work", cluster.environment)
    user.env["PATH"] = cluster.environment["PATH"]  # its `python` is the one with PyTorch
    job = user.start("srun", "--gres=gpu:1", "-c4", f"--gitm={mode}", "python", user.write("gpu.py", PROGRAM))
    try:
        number = job.stdout.readline().strip()
        found = user.json("attach", f"--job={number}", "--duration=1.5", *["--node=n1"] * (mode == "profile"))
    finally:
        user.write("stop", "")
        _, err = job.communicate(timeout=30)
    assert job.returncode == 0, err
    [gpu], trace = found["capture"]["summary"]["gpus"], found["capture"]["manifest"]["trace"]
    assert gpu["usage"]["mean_busy_percent"] > 50
    if mode == "profile":
        assert (found["bottleneck"], found["dropped"]) == ("compute-bound", 0) and found["kernels"] > 1000
    else:
        assert "without gitm's collector" in trace["absence"]
