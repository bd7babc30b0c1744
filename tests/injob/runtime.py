import json

import pytest
import torch

from gitmd.injob.shared import spool_names
from tests.support import ROOT, User

on_the_cpu = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="a CUDA build starts levers with CUDA")
DEVICES = [pytest.param("cpu", marks=on_the_cpu), pytest.param("cuda", marks=pytest.mark.gpu)]
PROGRAMS = ROOT / "tests/programs"
COUNTED = ROOT / "tests/injob/counted.py"


def verdicts(spool):
    return [json.loads(path.read_text()) for path in sorted(spool.glob(f"{spool_names.VERDICT}*"))]


def shown(spool):
    return {path.name.removeprefix(spool_names.ON) for path in spool.glob(f"{spool_names.ON}*")}


def sees_the_same(user, env, *command, runner=()):
    """Both at once, in folders of their own."""
    plain = User(user.folder.parent / "plain").start("python", *command)
    under = user.start("python", *runner, *command, env=env)
    (out, err), expected = under.communicate(), plain.communicate()
    assert under.returncode == plain.returncode == 0, err + expected[1]
    assert (out, err) == expected
    return out


def both(user, device, program, *args, **env):
    """What the program prints, and what `under.py` reports."""
    command = PROGRAMS / program, device, *args
    env |= {"OMP_NUM_THREADS": "1", "UNDER_VERBOSE": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    plain = user.start("python", *command, env=env)
    under = user.start("python", ROOT / "tests/under.py", *command, env=env)
    (out, err), (expected, plain_err) = under.communicate(), plain.communicate()
    assert under.returncode == plain.returncode == 0, err + plain_err
    assert out.splitlines() == expected.splitlines()
    assert "\nended " not in err
    return out, err
