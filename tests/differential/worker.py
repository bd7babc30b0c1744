"""Runs each program whose path comes on stdin, and answers with a line of JSON: its output, and what was replayed."""

import contextlib
import gc
import io
import json
import runpy
import sys
import traceback
from pathlib import Path

import torch


def replay_counts():
    return dict(getattr(sys.modules.get("gitm_counts"), "regions", {}))


def run(path):
    getattr(sys.modules.get("gitm_counts"), "next_program", int)()
    before, output, failure = replay_counts(), io.StringIO(), ""
    with contextlib.redirect_stdout(output):
        try:
            runpy.run_path(path, run_name=Path(path).stem)
        except Exception:
            failure = traceback.format_exc()
    replayed = [name for name, count in replay_counts().items() if count > before.get(name, 0)]
    return {"output": output.getvalue(), "failure": failure, "replayed": replayed}


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of PyTorch
    gc.freeze()  # so that a collection walks only what the programs made
    for line in sys.stdin:
        print(json.dumps(run(line.strip())), flush=True)
        gc.collect()
