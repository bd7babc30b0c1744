"""Programs that change things between the two passes, or first do so in a recorded call, print the same."""

import re

import pytest

from tests.injob.runtime import DEVICES, PROGRAMS, both
from tests.support import ROOT


@pytest.mark.parametrize("device", DEVICES)
def test_late_changes_have_their_usual_effect_after_a_replay(user, device):
    out, err = both(user, device, "late_changes.py")
    wanted = set(re.findall(r"^replays_\w+", out, re.MULTILINE))
    assert wanted
    assert "has a backward pass that" not in err
    assert set(re.findall(r"^replayed case (replays_\w+)", err, re.MULTILINE)) == wanted


@pytest.mark.parametrize("device", DEVICES)
def test_saved_values_that_cannot_be_computed_again_raise_an_error(user, device):
    command = PROGRAMS / "late_changes.py", device, "lost_at_the_first_change_to_a_large_weight"
    env = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    errors = re.findall(r"^(\d+) gitm: ", user.run("python", ROOT / "tests/under.py", *command, env=env).stdout, re.M)
    assert errors == ["11"]


@pytest.mark.parametrize("device", DEVICES)
def test_an_error_keeps_none_of_the_programs_variables_alive(user, device):
    out, err = both(user, device, "raising.py")
    assert "False" in out and "True" not in out
    assert "replayed plainly" in err and "replayed in_a_checkpoint" in err
