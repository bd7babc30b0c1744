"""What Slurm knows of jobs: through pyslurm where it is installed, else through squeue."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Collection, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

TIMEOUT_S = 20
MAX_JOBS = 200  # in one question
STATE_TIMEOUT_S = 1.0  # a failed job's end waits for it
_STOPPING = ("COMPLETING", "CANCELLED", "TIMEOUT", "DEADLINE", "PREEMPTED", "NODE_FAIL", "PENDING", "REQUEUE")

Stop = Literal["time limit", "other"]


class Facts(BaseModel):
    job_id: str
    uid: int
    account: str | None = Field(max_length=256)
    partition: str | None = Field(max_length=256)
    qos: str | None = Field(max_length=256)
    nodes: int
    time_limit_s: int | None
    source: str


def _output(command: Sequence[str], conf: str, timeout_s: float = TIMEOUT_S) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")} | {"SLURM_CONF": conf}
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_s)
    if done.returncode and b"Invalid job id" not in done.stderr:
        raise OSError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300])
    return done.stdout.decode(errors="replace")


def _limit_s(text: str) -> int | None:
    days, _, clock = text.rpartition("-")
    if ":" not in clock:
        return None
    return int(days or 0) * 86400 + sum(int(part) * 60**power for power, part in enumerate(reversed(clock.split(":"))))


def _from_squeue(job_ids: Collection[str], conf: str) -> list[Facts]:
    options = ("--noheader", "--all", "--states=all", "--format=%A %U %D %l %P %q %a", f"--jobs={','.join(job_ids)}")
    lines = _output(["squeue", *options], conf).splitlines()
    rows = [[None if word == "(null)" else word for word in line.split(" ", 6)] for line in lines]
    names = ("job_id", "uid", "nodes", "limit", "partition", "qos", "account")
    said = [dict(zip(names, row, strict=True)) for row in rows if len(row) == len(names) and row[0] in job_ids]
    return [
        Facts.model_validate(job | {"time_limit_s": _limit_s(job["limit"] or ""), "source": "squeue"}) for job in said
    ]


def stop_of(job_id: str, conf: str) -> Stop | None:
    """Why Slurm is ending the job, if it is. One that is preempted with a grace time is still running, and has a
    preemption time. One that has timed out is only COMPLETING until its steps have gone."""
    columns = ",".join(f"{name}:24" for name in ("JobID", "State", "PreemptTime", "TimeLimit", "TimeUsed"))
    options = ("--noheader", "--all", "--states=all", f"--Format={columns}", f"--jobs={job_id}")
    rows = map(str.split, _output(["squeue", *options], conf, STATE_TIMEOUT_S).splitlines())
    for _, state, preempted, limit, used in (row for row in rows if len(row) == 5 and row[0] == job_id):
        if state.startswith(_STOPPING) or preempted[0].isdigit():
            is_spent = state == "TIMEOUT" or 0 < (_limit_s(limit) or 0) <= (_limit_s(used) or 0)
            return "time limit" if is_spent else "other"
    return None


def ask(job_ids: Collection[str], conf: str, helper: Sequence[str]) -> list[Facts]:
    """Jobs that Slurm has forgotten are left out. `helper` runs `main` in a process of its own, because libslurm
    ends the process that meets a bad configuration. A pyslurm built for another release falls back to squeue."""
    if importlib.util.find_spec("pyslurm"):
        with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
            return TypeAdapter(list[Facts]).validate_json(_output([*helper, *job_ids], conf))
    return _from_squeue(job_ids, conf)


def main() -> None:
    import pyslurm

    found: list[dict[str, Any]] = []
    for job_id in sys.argv[1:]:
        try:
            job = pyslurm.Job.load(int(job_id))
        except pyslurm.RPCError as error:
            if "Invalid job id" in str(error):
                continue
            raise
        limit_s = job.time_limit * 60 if isinstance(job.time_limit, int) else None
        found.append(
            {"job_id": str(job.id), "uid": job.user_id, "account": job.account, "partition": job.partition}
            | {"qos": job.qos, "nodes": job.num_nodes, "time_limit_s": limit_s, "source": "pyslurm"}
        )
    print(json.dumps(found))
