"""Asks through squeue and scontrol."""

import math
import re
import shutil
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence

from gitmd.slurm.records import Job, SlurmError, SlurmTimeout, Step

_COLUMNS = ("JobID", "JobArrayID", "UserID", "State", "PreemptTime", "NumNodes", "TimeLimit", "TimeUsed")
_COLUMNS_OF_TEXT = ("Partition", "QOS", "Account")
_SEPARATOR = "|"
_MAX_TEXT = 256


def search_path(environment: Mapping[str, str]) -> str:
    """A job's PATH may be empty, as under --export=NONE."""
    return f"{environment.get('PATH') or '/bin'}:/usr/local/bin:/usr/bin"


def are_installed(environment: Mapping[str, str]) -> bool:
    return bool(shutil.which("squeue", path=search_path(environment)))


def output(command: Sequence[str], environment: Mapping[str, str], timeout_s: float) -> str:
    """What the command prints. That Slurm has forgotten a job is no error."""
    env = {name: value for name, value in environment.items() if not name.startswith(("SQUEUE_", "SCONTROL_"))}
    env |= {"SLURM_TIME_FORMAT": "%s", "PATH": search_path(env)}
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        raise SlurmTimeout(f"it did not answer in {timeout_s:g} s") from None
    except OSError as error:
        raise SlurmError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode and b"Invalid job id" not in done.stderr:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise SlurmError(said or f"{command[0]} exited with {done.returncode}")
    return done.stdout.decode(errors="replace")


def _seconds(text: str) -> float | None:
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)):
        return math.inf if text == "UNLIMITED" else None
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def _job(row: Sequence[str]) -> Job:
    job_id, name, uid, state, preempted, nodes, limit, used, *texts = row
    partition, qos, account = (None if text in ("", "(null)") else text[:_MAX_TEXT] for text in texts)
    return Job(
        id=job_id,
        name=name if "_" in name else job_id,
        uid=int(uid),
        state=state,
        is_preempted=preempted[:1].isdigit(),
        nodes=int(nodes),
        time_limit_s=_seconds(limit),
        used_s=_seconds(used),
        account=account,
        partition=partition,
        qos=qos,
        source="squeue",
    )


def jobs(names: Collection[str], environment: Mapping[str, str], timeout_s: float) -> list[Job]:
    """The id of an array, or of a heterogeneous job, gives all its parts."""
    columns = (*_COLUMNS, *_COLUMNS_OF_TEXT)
    layout = ",".join(f"{column}:0{_SEPARATOR}" for column in columns)  # a width of 0 cuts nothing off
    options = ("--noheader", "--all", "--states=all", f"--Format={layout}", f"--jobs={','.join(names)}")
    lines = output(["squeue", *options], environment, timeout_s).splitlines()
    rows = [line.removesuffix(_SEPARATOR).split(_SEPARATOR, len(columns) - 1) for line in lines]
    try:
        return [_job(row) for row in rows if len(row) == len(columns)]
    except ValueError:
        raise SlurmError("squeue's answer cannot be read") from None


def step(job: Job, step_id: str, environment: Mapping[str, str], timeout_s: float) -> Step:
    """squeue does not list the steps of a job under stepmgr; scontrol asks the node that manages them."""
    shown = output(["scontrol", "show", "step", f"{job.id}.{step_id}"], environment, timeout_s)
    # It may show more: the job's other steps under stepmgr, and other elements' for the last one of an array.
    name = rf"(?:{re.escape(job.name)}|{job.id})\.{step_id}"
    if not (found := re.search(rf"^StepId={name} .*?StartTime=(\d+) TimeLimit=(\S+)", shown, re.MULTILINE)):
        raise SlurmError(f"scontrol does not show step {job.id}.{step_id}")
    return Step(_seconds(found[2]), max(0.0, time.time() - int(found[1])))
