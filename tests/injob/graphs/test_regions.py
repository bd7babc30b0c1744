"""Programs that keep state in unusual places print the same with regions replayed, and usual code is replayed."""

import re

import pytest

from tests.injob.runtime import DEVICES, PROGRAMS
from tests.support import ROOT


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("program", ["regions.py", "region_operators.py", "region_hosts.py"])
def test_replay_changes_nothing_and_covers_each_kind_of_region(user, device, program):
    command = PROGRAMS / program, device
    env = {"OMP_NUM_THREADS": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    plain = user.start("python", *command, env=env)
    under = user.start("python", ROOT / "tests/under.py", *command, env=env)
    (out, err), (expected, plain_err) = under.communicate(), plain.communicate()
    assert under.returncode == plain.returncode == 0, err + plain_err
    assert out.splitlines() == expected.splitlines()
    wanted = set(re.findall(r"^replays_\w+", out, re.MULTILINE))
    assert wanted
    assert set(re.findall(r"^replayed (replays_\w+)", err, re.MULTILINE)) == wanted


@pytest.mark.parametrize("device", DEVICES)
def test_a_replay_waits_for_earlier_work_if_its_call_did(user, device):
    env = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    done = user.run("python", ROOT / "tests/under.py", PROGRAMS / "hidden_waits.py", device, env=env)
    found = dict(map(str.split, done.stdout.splitlines()))
    assert [name for name, has_arrived in found.items() if has_arrived == "False"] == ["never_waits"]
    assert set(found) - set(re.findall(r"^replayed (\w+)", done.stderr, re.MULTILINE)) == {"keeps_activations"}
    assert len(found) == 6 and "used keep-activations" in done.stderr


def test_the_lever_ends_without_changing_code_that_is_being_compiled(user):
    under = user.run("python", ROOT / "tests/under.py", PROGRAMS / "slow_compile.py")
    assert under.stdout == user.run("python", PROGRAMS / "slow_compile.py").stdout
    assert "replayed work" in under.stderr
    assert "ended graphs: skipped: the program uses torch.compile" in under.stderr


def test_a_signal_at_either_end_of_a_recording_reaches_the_program_and_leaves_nothing_behind(user):
    under = user.run("python", ROOT / "tests/under.py", PROGRAMS / "interrupted_recording.py")
    assert under.stdout.splitlines() == ["1 0 False"] * 2
    assert "replayed work" in under.stderr
