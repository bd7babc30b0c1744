"""Slurm's answers. A time limit is infinite where there is none, and any time is None where Slurm does not give it."""

from dataclasses import dataclass
from typing import Literal

Source = Literal["pyslurm", "squeue"]


class SlurmError(OSError):
    """Slurm could not be asked, or gave no answer."""


class SlurmTimeout(SlurmError):
    """The deadline passed, so no other way of asking is tried."""


@dataclass(frozen=True)
class Job:
    id: str
    name: str  # ARRAY_INDEX for an array's element, whose steps are listed under that name
    uid: int
    state: str
    is_preempted: bool  # also during a grace time, while the job still runs
    nodes: int
    time_limit_s: float | None
    used_s: float | None
    account: str | None
    partition: str | None
    qos: str | None
    source: Source


@dataclass(frozen=True)
class Step:
    time_limit_s: float | None
    used_s: float | None


@dataclass(frozen=True)
class Reach:
    """What a gitmd has for asking Slurm."""

    named_conf: str | None  # its `slurm_conf`
    conf: str | None  # the file that it finds and can read
    has_client: bool  # squeue or pyslurm
