"""Second derivatives that come late in a run are foreseen, wherever the code that takes them lies."""

import json

import pytest

from tests.injob.runtime import DEVICES, PROGRAMS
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
