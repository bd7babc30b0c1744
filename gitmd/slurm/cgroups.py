"""Which job a process is in, by its cgroup. From 26.05, Slurm names a job's cgroup by an opaque id (its SLUID)."""

import contextlib
import glob
import os
import re

PROC = "/proc"
MAX_REMEMBERED = 4096

# Only root makes these, in version 1 and 2. A user's own service, below a slice, may hold any name.
_JOB = re.compile(
    r"^\d+:[^:\n]*:(?P<path>(?:/slurm[^/\n]*/uid_\d+|(?:/[^/\n]+\.slice)+/[^/\n]*slurmstepd\.scope)"
    r"/(?:job_(?P<id>\d+)|s[0-9A-Z]{13}))/",
    re.MULTILINE,
)
_known: dict[str, str] = {}  # job ids by cgroup; Slurm never uses an opaque id twice


def _read(path: str, size: int = 1 << 14) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read(size))
    return ""


def _by_slurmstepd(path: str) -> str | None:
    """Each step's slurmstepd is in a cgroup that only root can join, and has the job's id in its title."""
    for mount in re.findall(r"^\S+ (\S+) cgroup2 ", _read(f"{PROC}/self/mounts", 1 << 20), re.MULTILINE):
        for members in glob.iglob(f"{glob.escape(mount + path)}/step_*/slurm/cgroup.procs"):
            for pid in _read(members).split():
                if title := re.match(r"[\w-]*slurmstepd[\w-]*: \[(\d+)\.", _read(f"{PROC}/{pid}/cmdline")):
                    return title[1]
    return None


def job_in(cgroups: str) -> str | None:
    """The job's id, from the text of /proc/PID/cgroup."""
    if not (found := _JOB.search(cgroups)):
        return None
    if job_id := found["id"] or _known.get(found["path"]):
        return job_id
    if job_id := _by_slurmstepd(found["path"]):
        if len(_known) >= MAX_REMEMBERED:
            _known.clear()
        _known[found["path"]] = job_id
    return job_id


def job_of(pid: int) -> str | None:
    return job_in(_read(f"{PROC}/{pid}/cgroup"))
