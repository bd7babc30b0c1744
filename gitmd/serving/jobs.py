"""Finds a running Slurm job's processes, or the way to its node."""

import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from gitmd.load import processes
from gitmd.serving.target import CaptureError, Target, family, own_processes

SQUEUE_S = 30


def on_this_machine(job: str, node: str | None = None) -> Target | None:
    """Only tasks and batch scripts have SLURMD_NODENAME; salloc's shell and srun itself have just the job's id."""
    tasks = []
    for process in own_processes():
        found = processes.environment_of(process)
        names = (found.get("SLURM_JOB_ID"), f"{found.get('SLURM_ARRAY_JOB_ID')}_{found.get('SLURM_ARRAY_TASK_ID')}")
        if job in names and (name := found.get("SLURMD_NODENAME")) and node in (None, name):
            tasks.append(process)
    return family(tasks) if tasks else None


def node_of(target: Target) -> str | None:
    return next(filter(None, (processes.environment_of(each).get("SLURMD_NODENAME") for each in target.members)), None)


def run_on_its_node(job: str, node: str | None, arguments: Sequence[str]) -> NoReturn:
    """Becomes `gitm ARGUMENTS` in a step that shares the job's resources, and so sees its GPUs."""
    try:
        ask = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%A %T %U"]
        done = subprocess.run(ask, capture_output=True, text=True, errors="replace", timeout=SQUEUE_S, check=False)
        rows = [row for row in map(str.split, done.stdout.splitlines()) if len(row) == 3]
        if not rows:
            is_unknown = not done.returncode or "Invalid job id" in done.stderr
            raise CaptureError(
                f"Slurm has no job {job}" if is_unknown else f"squeue failed: {done.stderr.strip()[:200]}"
            )
        if len(rows) > 1:
            raise CaptureError(f"job {job} has {len(rows)} parts; name one, like {job}_1", 2)
        [[number, state, uid]] = rows
        if uid != str(os.getuid()):
            raise CaptureError(f"job {job} is another user's")
        if state != "RUNNING":
            raise CaptureError(f"job {job} is not running: it is {state.lower()}")
        step = ["srun", f"--jobid={number}", "--overlap", "--nodes=1", "--ntasks=1", "--export=ALL", "--input=none"]
        step += ["--disable-status", *[f"--nodelist={node}"] * bool(node)]  # so that one Ctrl-C reaches the step
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_") or k.startswith("SLURM_CONF")}
        command = [*step, os.path.abspath(sys.argv[0]), *arguments, f"--job={number}"]
        os.execvpe("srun", command, inherited | {"GITM_MODE": "off"})
    except FileNotFoundError:
        raise CaptureError(f"job {job} has no process of yours here, and Slurm's commands are not on PATH") from None
    except subprocess.TimeoutExpired:
        raise CaptureError(f"squeue did not answer in {SQUEUE_S} s") from None
