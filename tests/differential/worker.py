"""Runs each program whose path comes on stdin, and answers with a line of JSON: its output, and what was replayed."""

import contextlib
import gc
import io
import json
import runpy
import sys
import traceback
import warnings
from pathlib import Path

import torch


def replay_counts():
    return dict(getattr(sys.modules.get("gitm_counts"), "regions", {}))


def hire_workers_at_once():
    """The programs are too short to repay the loader's workers, or to wait for them. Returns the loader's levers."""
    if lever := sys.modules.get("_gitm.loader.lever"):
        sys.modules["_gitm.loader.feed"].MAX_LOSS_S, lever.REPAYING_S = 1e9, 0
        sys.modules["_gitm.shared.resource_limits"]._cpus = lambda: 3
        sys.modules["_gitm.loader.worker_pool"].STARTING_MS = 10_000
        sys.modules["_gitm.loader.hidden_fork"]._handlers()  # which cannot be found once they are frozen
    return [each for each in gc.get_referrers(lever.Lever) if type(each) is lever.Lever] if lever else []


def run(path):
    getattr(sys.modules.get("gitm_counts"), "next_program", int)()
    before, output, failure = replay_counts(), io.StringIO(), ""
    with contextlib.redirect_stdout(output), warnings.catch_warnings():
        try:
            runpy.run_path(path, run_name=Path(path).stem)
        except Exception:
            failure = traceback.format_exc()
    replayed = [name for name, count in replay_counts().items() if count > before.get(name, 0)]
    return {"output": output.getvalue(), "failure": failure, "replayed": replayed}


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of PyTorch
    loaders = hire_workers_at_once()
    gc.freeze()  # so that a collection walks only what the programs made
    for line in sys.stdin:
        print(json.dumps(run(line.strip())), flush=True)
        for each in loaders:
            each.close()  # or the first programs' loaders would keep all the workers
        gc.collect()
