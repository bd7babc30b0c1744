"""How long trials may take without bringing the job nearer a time-out than it can afford."""

import contextlib
import math
import os
import re
import subprocess
from dataclasses import dataclass

from gitmd.policy.units import DEFAULT_BUDGET_S, Budget

HISTORY_MARGIN = 1.2
BLIND_SHARE = 0.05
CLOSING_S = 15.0
MIN_BUDGET_S = 1.0
DEFAULT_LEAD_S = EARLY_SIGNAL_S = 60  # sbatch(1): a --signal with no time, and how much sooner any may come
_SIGNAL = re.compile(r"--sig(?:n|na|nal)?[=\s]+[\"']?(?:[RB]+:)?\w+(?:@(\d+))?", re.IGNORECASE)


@dataclass(frozen=True)
class Clock:
    limit_s: float
    left_s: float


class ClockError(Exception):
    pass


def _seconds(text: str) -> float:
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if not match:
        raise ValueError(text)
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


def _output(environment: dict[str, str], *command: str) -> str:
    env = {key: value for key, value in environment.items() if not key.startswith("SQUEUE_")}
    env["PATH"] = f"{env.get('PATH', '')}:/usr/local/bin:/usr/bin"
    return os.fsdecode(
        subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout
    )


def _row(name: str, environment: dict[str, str], *options: str) -> list[str]:
    lines = _output(environment, "squeue", "--noheader", "--all", *options).splitlines()
    [row] = [row for row in map(str.split, lines) if row and re.fullmatch(name, row[0])]
    return row[1:]


def _signal_lead_s(job_id: str, environment: dict[str, str]) -> float:
    """How long before its limit the job may be told to stop. Slurm does not show that, so it is read where it was asked
    for: spank/submit.c passes on the command line, and the controller has the script."""
    asked = environment.get("SLURM_GITM_SIGNAL", "")
    if environment.get("SLURM_GITM_ALONE") != "1":
        with contextlib.suppress(FileNotFoundError):
            script = _output(environment, "scontrol", "write", "batch_script", job_id, "-")
            asked += " ".join(re.findall(r"^#SBATCH(\s.*)", script, re.MULTILINE))
    return max((int(lead or DEFAULT_LEAD_S) + EARLY_SIGNAL_S for lead in _SIGNAL.findall(asked)), default=0)


def slurm_clock(job_id: str, step: str | None, environment: dict[str, str]) -> Clock | None:
    """The job's or the step's, whichever is told to stop first; None if neither has a limit. Asks as the user."""
    try:
        # The last element of an array shares its id with the array, so there may be several rows.
        name, *times = _row(job_id, environment, "--format=%A %i %l %M", f"--jobs={job_id}")
        rows = [times]
        if step and step.isdigit():
            wanted = f"{name if '_' in name else job_id}.{step}"  # an array element's steps go by ARRAY_INDEX
            rows.append(_row(rf".*\.{step}", environment, "--format=%i %l %M", f"--steps={wanted}"))
        leads_s = (0 if times[0] == "UNLIMITED" else _signal_lead_s(job_id, environment), 0)
        clocks = [
            Clock(limit_s := _seconds(limit) - lead_s, limit_s - _seconds(used))
            for (limit, used), lead_s in zip(rows, leads_s, strict=False)
            if limit != "UNLIMITED"
        ]
    except (OSError, subprocess.SubprocessError, ValueError):
        raise ClockError("squeue does not say how much time the job has left") from None
    return min(clocks, key=lambda clock: clock.left_s, default=None)


def least_s(stalled_budget_s: float) -> float:
    """A budget that gave no verdict is not spent again until it is half as large again."""
    return max(MIN_BUDGET_S, 1.5 * stalled_budget_s)


def budget_s(wanted: Budget | None, clock: Clock | None, needs_s: float | None, spent_s: float) -> float:
    """`needs_s`: the longest that the rest of the allocation has taken, if known. `spent_s`: its tuning so far."""
    asked_s = wanted.seconds if wanted and wanted.seconds else DEFAULT_BUDGET_S
    if clock is None:
        return max(0.0, asked_s - spent_s)
    if wanted and wanted.share:
        asked_s = min(wanted.share * clock.limit_s, wanted.seconds or math.inf)
    safe_s = BLIND_SHARE * min(clock.left_s, clock.limit_s) - spent_s
    if needs_s is not None:  # this run may be longer than any before it, so only the user can ask for more
        spare_s = clock.left_s - HISTORY_MARGIN * needs_s - CLOSING_S
        safe_s = spare_s if wanted and wanted.is_asked else min(safe_s, spare_s)
    return max(0.0, min(asked_s - spent_s, safe_s))
