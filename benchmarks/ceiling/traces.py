"""The diagnosis of real traces, against what the programs were built to be and against their own clocks."""

import contextlib
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.ceiling.programs import HERE, JOBS, build, step_ns, traced
from gitmd.diagnosis.window import diagnose_window

CLASSES = ("launch-bound", "host-bound", "sync-bound", "transfer-bound", "serialized", "memory-bound", "compute-bound")
ARGUMENTS = {
    "tuned.py": "--steps 600",
    "fold.py": "--proteins 10",
    "orderbook.py": "--events 50000000",
    "lidar.py": "--frames 200",
    "embed.py": "--documents 180",
    "train.py": "--steps 50",
    "sampler.py": "--grids 16",  # each compiles for a different time, so a few do not average out
}
RUNS_AHEAD = ("tuned.py",)  # its host does not wait for each step, so only its total is a time
TOLERANCE = 0.05


def classes(work: Path) -> dict[str, Any]:
    rows = {}
    for name in CLASSES:
        env = traced(work / name)
        printed = subprocess.check_output([build(work), name, "0.3"], cwd=work, env=env, text=True, timeout=60)
        found = diagnose_window(work / name, 1, whole_run=True)
        rows[name] = {
            "bottleneck": found.bottleneck,
            "reason": found.reason,
            "causes": found.causes,
            "span_ns": found.span_ns,
            "iteration_ns": found.iteration_ns,
            "own_step_ns": round(step_ns(printed)),
            "call": found.wait and found.wait.call,
        }
    right = all(
        row["bottleneck"] == name and sum(row["causes"].values()) == row["span_ns"] for name, row in rows.items()
    )
    return {"met": right and rows["sync-bound"]["call"] == "cudaDeviceSynchronize", "programs": rows}


def _row(folder: Path, printed: str, ticked: bool) -> dict[str, Any]:
    found = diagnose_window(folder, 1, whole_run=True)
    own_ns = step_ns(printed)
    if ticked:  # as many of the last iterations as the trace's steady state has, and never the first
        own_ns = statistics.mean(json.loads(printed.splitlines()[-1])[1:][-(found.iterations or 1) :])
    return {
        "bottleneck": found.bottleneck,
        "reason": found.reason,
        "iterations": found.iterations,
        "iteration_ns": found.iteration_ns,
        "own_iteration_ns": round(own_ns),
        "error": found.iteration_ns and round(found.iteration_ns / own_ns - 1, 4),
        "ceiling_exact": found.ceiling_speedup,
        "ceiling_tolerant": found.ceiling and found.ceiling.tolerant.value,
        "headroom": found.headroom,
    }


def jobs(work: Path) -> dict[str, Any]:
    """The Python jobs import side by side, which is most of their time, and then run one by one."""
    rows, waiting, pipe = {}, {}, subprocess.PIPE
    with contextlib.ExitStack() as stack:
        for name, arguments in ARGUMENTS.items():
            command = [sys.executable, HERE / "clocked.py", JOBS / name, *arguments.split()]
            job = subprocess.Popen(command, cwd=work, env=traced(work / name), stdin=pipe, stdout=pipe, text=True)
            waiting[name] = stack.enter_context(job)
            stack.callback(job.kill)
        stencil = build(work, JOBS / "stencil.cu")
        for job in waiting.values():
            job.stdout.readline()
        for name, job in waiting.items():
            printed, _ = job.communicate("go\n", timeout=90)
            rows[name] = (
                {"status": job.returncode} if job.returncode else _row(work / name, printed, name not in RUNS_AHEAD)
            )
    printed = subprocess.check_output(
        [stencil, "5000"], cwd=work, env=traced(work / "stencil.cu"), text=True, timeout=60
    )
    rows["stencil.cu"] = _row(work / "stencil.cu", printed, ticked=False)
    close = all(row.get("error") is not None and abs(row["error"]) <= TOLERANCE for row in rows.values())
    return {"met": close and rows["tuned.py"]["headroom"] is False, "arguments": ARGUMENTS, "jobs": rows}
