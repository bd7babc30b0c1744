"""Tells a job that was stopped from one that failed. Its status cannot: a stopped job may exit 1, or be killed."""

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path

from gitmd.review import slurm

ASKED = {128 + each for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)}
ASKED |= {75, 85, 99}  # "run me again", in sysexits.h, HTCondor and Grid Engine; job scripts have kept them
KILLED = 128 + signal.SIGKILL
VMSTAT = Path("/proc/vmstat")
DEFAULT_CONF = "/etc/slurm/slurm.conf"


def _oom_kills() -> int | None:
    with contextlib.suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)$", VMSTAT.read_text(), re.MULTILINE):
            return int(found[1])
    return None


class Stops:
    def __init__(self, slurm_conf: str | None) -> None:
        self._conf = slurm_conf or os.environ.get("SLURM_CONF") or DEFAULT_CONF
        self._oom_kills, self._calm_since = _oom_kills(), time.time()

    def by_slurm(self, job_id: str | None) -> slurm.Stop | None:
        """Only while the job's end still waits for gitmd: after that, Slurm is ending a failed job too."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            return slurm.stop_of(job_id, self._conf) if job_id and os.path.exists(self._conf) else None
        return None

    def look(self) -> None:
        if (count := _oom_kills()) != self._oom_kills or count is None:
            self._oom_kills, self._calm_since = count, time.time()

    def may_lack_memory(self, since: float) -> bool:
        """Whether the kernel has killed any process of this node for memory since then, as far as is known."""
        self.look()
        return self._calm_since > since
