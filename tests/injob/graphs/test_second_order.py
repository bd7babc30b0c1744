"""Second derivatives and retained gradients that come late in a run are foreseen, wherever their code lies."""

import json

import pytest

from tests.injob.runtime import DEVICES, PROGRAMS, both
from tests.support import ROOT


@pytest.mark.parametrize("device", DEVICES)
def test_only_programs_that_can_get_to_second_derivatives_lose_their_replays(user, device):
    command = PROGRAMS / "late_penalty.py", device
    env = {"OMP_NUM_THREADS": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    plain = user.start("python", *command, env=env)
    under = user.start("python", ROOT / "tests/under.py", *command, env=env)
    (out, err), (expected, plain_err) = under.communicate(), plain.communicate()
    assert under.returncode == plain.returncode == 0, err + plain_err
    ours, theirs = json.loads(out), json.loads(expected)
    assert ours["gradients"] == theirs["gradients"]
    assert ours["replayed"] == ["own_unused", "installed_unused", "installed_namesake", "imported_by_a_computed_name"]


RETAINER = """
def doubled(output):
    output.retain_grad()
    return output.mul_(2)
"""
TWO_OUTPUTS = """
import sys
import torch

class Model(torch.nn.Linear):
    def forward(self, x):
        for _ in range(3):
            x = (x @ self.weight + self.bias).tanh() + x
        return x.sin() + 1, x.cos() + 1

torch.manual_seed(0)
model = Model(8, 8).to(sys.argv[1])
for step in range(16):
    if step == int(sys.argv[2]):
        import retainer
    outputs = model(torch.randn(4, 8, device=sys.argv[1]))
    if step >= 13:
        outputs = [retainer.doubled(each) for each in outputs]
    (outputs[0] * outputs[1]).sum().backward()
    print([each.grad.tolist() for each in outputs if each.retains_grad], model.bias.grad.tolist())
"""


@pytest.mark.parametrize("import_step", [0, 12])
@pytest.mark.parametrize("device", DEVICES)
def test_an_installed_package_may_retain_and_change_any_output(user, device, import_step):
    (packages := user.folder / "site-packages").mkdir()
    (packages / "retainer.py").write_text(RETAINER)
    (user.folder / "train.py").write_text(TWO_OUTPUTS)
    out, err = both(user, device, user.folder / "train.py", str(import_step), PYTHONPATH=str(packages))
    assert len(out.splitlines()) == 16
    assert "replayed Model.forward" in err
