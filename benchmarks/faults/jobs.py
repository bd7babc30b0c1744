"""The jobs, and what their user sees of each step."""

import random
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from demo.cluster import Cluster

POLICY = """version: 1
budget: 60s
trial: {command: python job.py --timed, seconds: 'seconds=(\\S+)'}
knobs: [{env: NAP, values: [0.05]}]
levers: {allow: []}
"""
_TASK = "echo step $SLURM_JOB_ID.${SLURM_STEP_ID:-batch} >&2; sleep $1; seq 999 | cksum | tee -a result; exit $2\n"
_SCRIPT = """#!/bin/bash
for step in 0 1; do srun sh task.sh $1 $step 2> step$step.err; echo $?; done
python -m this | cksum
exec sh task.sh 0 $2
"""
_TOLD = re.compile(r"gitm: warning: gitmd at .*; (the job runs unchanged|this step's record may be missing)")
_NOT_THE_JOBS = re.compile(r"(slurmstepd\S* )?gitm: |srun: |step \d+\.\w+$")
STEPS = {"one task": 1, "three tasks": 1, "tuned": 1, "script": 3}


@dataclass(frozen=True)
class Job:
    kind: str
    status: int = 0
    mode: str = "off"
    nap_s: float = 0.0

    @staticmethod
    def draw(chance: random.Random) -> "Job":
        [kind] = chance.choices(list(STEPS), (5, 2, 3, 1))
        status = 0 if kind == "tuned" else chance.choice((0, 0, 3))
        mode = "on" if kind == "tuned" else chance.choice(("on", "profile", "replay"))
        return Job(kind, status, mode, chance.choice((0, 0, 0.3, 1.2)))


@dataclass(frozen=True)
class Step:
    name: str  # JOB.STEP
    status: int
    is_told: bool  # that gitm was not there
    is_acknowledged: bool  # gitmd gave its summary
    said: str


@dataclass(frozen=True)
class Outcome:
    job: Job
    seen: tuple[object, ...]  # all that must be the same without gitm: status, stdout, stderr, files
    steps: list[Step]


def _step(said: str, status: int, told_before: bool = False) -> Step:
    name = re.search(r"^step (\d+\.\w+)$", said, re.MULTILINE)
    return Step(name[1] if name else "?", status, told_before or bool(_TOLD.search(said)), "report: `" in said, said)


def run(cluster: Cluster, parent: Path, job: Job) -> Outcome:
    folder = Path(tempfile.mkdtemp(dir=parent))
    shutil.copy(Path(__file__).with_name("job.py"), folder)
    given = {"task.sh": _TASK, "script.sh": _SCRIPT, "policy.yaml": POLICY}
    for name, text in given.items():
        (folder / name).write_text(text)
    mode, arguments = f"--gitm={job.mode}", (str(job.nap_s), str(job.status))
    command = {
        "one task": ("srun", mode, "sh", "task.sh", *arguments),
        "three tasks": ("srun", mode, "-N1", "-n3", "sh", "task.sh", *arguments),
        "tuned": ("srun", mode, "--gitm-policy=policy.yaml", "python", "job.py"),
        "script": ("sbatch", mode, "--wait", "--quiet", "--output=out", "--error=batch.err", "script.sh", *arguments),
    }[job.kind]
    env = {"XDG_CACHE_HOME": str(parent), "PATH": f"{Path(sys.executable).parent}:{cluster.environment['PATH']}"}
    done = cluster.run(*command, cwd=folder, input="some input\n", env=env, timeout=300)
    files = {path.name: path.read_text() for path in sorted(folder.iterdir()) if path.name not in given}
    errors = {name: files.pop(name) for name in list(files) if name.endswith(".err")} or {"": done.stderr}
    shutil.rmtree(folder)

    if job.kind == "script":  # a script's warning at its start is not repeated by its steps
        at_start = _step(errors.get("batch.err", "").partition("step ")[0], 0).is_told
        steps = [_step(errors.get(f"step{number}.err", ""), number, at_start) for number in (0, 1)]
        steps.append(_step(errors.get("batch.err", ""), job.status))
    else:
        steps = [_step(done.stderr, job.status)]
    own = [line for text in errors.values() for line in text.splitlines() if not _NOT_THE_JOBS.match(line)]
    return Outcome(job, (done.returncode, done.stdout, own, files), steps)
