"""A PyTorch that gitm has not met: the installed one, linked into another folder with a few files changed."""

import json
from pathlib import Path

import pytest
import torch

from tests.injob.runtime import on_the_cpu, shown, verdicts

pytestmark = on_the_cpu
PROGRAM = """
import os, sys, time, torch
spool, deadline = sys.argv[1], time.monotonic() + float(sys.argv[2])
values, weight = torch.arange(1e5), torch.nn.Parameter(torch.ones(3))
weight.grad = torch.ones(3)
optimizer = torch.optim.Adam([weight], foreach=True)
while time.monotonic() < deadline and not os.path.exists(f"{spool}/on.scans"):
    values.cummax(0)
    optimizer.step()
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print(torch.__version__, "no child")
"""
COUNTS_TESTS = """
import psutil
print(sum(str(os.getpid()) in (each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])))
"""
OTHER_ADAM = """
def _multi_tensor_adam(params, *args, _update=_multi_tensor_adam, **options):
    _update(params, *args, **options)
    torch._foreach_mul_(params, 0.999)
"""


def release(folder, **additions):
    """`additions` are by module, such as `optim__adam`."""

    def link(source, target, changes):
        target.mkdir(parents=True)
        for each in source.iterdir():
            inside = {name[1:]: text for name, text in changes.items() if name[0] == each.stem}
            if () in inside:
                (target / each.name).write_text(each.read_text() + inside[()])
            elif inside:
                link(each, target / each.name, inside)
            else:
                (target / each.name).symlink_to(each)

    link(Path(torch.__file__).parent, folder / "torch", {tuple(k.split("__")): v for k, v in additions.items()})
    return {"PYTHONPATH": str(folder)}


def remembered(user):
    return {path.name: json.loads(path.read_text()) for path in (user.folder / ".cache/gitm").glob("pytorch-*")}


def test_a_new_release_is_tested_once_and_loses_only_the_levers_that_fail(user, spool, ordered, tmp_path):
    env = release(tmp_path / "new", version="__version__ = '9.1.0'\n", optim__adam=OTHER_ADAM)
    env |= ordered("use.scans", "use.lean-step") | {"SLURM_CPUS_PER_TASK": "1"}
    before, program = remembered(user), user.write("job.py", PROGRAM)
    done = user.run("python", program, spool, "150", env=env, timeout=170)
    assert (done.stdout, done.stderr, shown(spool)) == ("9.1.0 no child\n", "", {"scans"})
    [(name, failures)] = [each for each in remembered(user).items() if each[0] not in before]
    assert failures.keys() == {"levers.lean_step.lever", "levers.fused_optimizer"}
    [refusal] = [each["refusal"] for each in verdicts(spool)]
    assert refusal[0] == "skipped" and "test on this release of PyTorch: gave other bytes" in refusal[1]
    assert not list(spool.glob("untested.*"))

    for path in (spool / name, spool / "on.scans"):
        path.unlink()
    user.run("python", program, spool, "20", env=env)
    assert shown(spool) == {"scans"} and not (spool / name).exists()


@pytest.mark.parametrize(
    ("before", "env"),
    [
        ("from signal import *; signal(SIGCHLD, lambda *_: None)", {}),
        ("import ctypes; ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER", {}),
        ("", {"SLURM_MEM_PER_NODE": "900"}),
    ],
)
def test_no_test_starts_and_no_lever_acts_where_the_program_could_notice(user, spool, ordered, before, env):
    user.empty_cache()
    program = f"{before}\n{PROGRAM}\n{COUNTS_TESTS}"
    done = user.run("python", user.write("job.py", program), spool, "0.3", env=ordered("use.scans") | env)
    assert done.stdout.splitlines()[1:] == ["0"]
    assert not shown(spool) and list(spool.glob("untested.*"))
