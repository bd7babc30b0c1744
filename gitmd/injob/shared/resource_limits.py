"""How many CPUs and how much memory the allocation has to spare, for each of its ranks on this node."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator

MAX_LOADERS, MAX_WORKERS = 4, 8  # loaders that have workers, and workers in a pool
WORKER_BYTES = 128 << 20  # the interpreter's pages, which it copies as it counts references

RESIDENT_SHARE = 0.8  # of Slurm's limit

_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return os.fsdecode(file.read())
    return ""


def _fields(path: str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", read(path), re.MULTILINE)}


def _groups(controller: str) -> Iterator[str]:
    """This process's control group and those above it, in either version."""
    for line in read("/proc/self/cgroup").splitlines():
        _, names, path = line.split(":", 2)
        if not names or controller in names.split(","):
            parts = path.rstrip("/").split("/")
            yield from (f"/sys/fs/cgroup/{names}" + "/".join(parts[: n + 1]) for n in range(len(parts)))


def _ranks() -> tuple[int, int]:
    """Slurm's tasks on this node, and the processes that a launcher has made of each."""
    tasks = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(value) for name in _RANKS if (value := os.environ.get(name, "")).isdigit()]
    return max([1, *map(int, tasks)]), max([1, *counts])


def _cpus() -> float:
    tasks, each = _ranks()
    ranks, allowed = max(tasks, each), len(os.sched_getaffinity(0))
    shares = [allowed / ranks]
    if (per_task := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdigit():
        shares = [min(allowed, int(per_task)) * tasks / ranks]
    elif (on_node := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdigit():
        shares = [min(int(on_node) / ranks, allowed * tasks / ranks)]
    for group in _groups("cpu"):
        quota = (
            read(f"{group}/cpu.max") or read(f"{group}/cpu.cfs_quota_us") + read(f"{group}/cpu.cfs_period_us")
        ).split()
        if quota and quota[0].isdigit():
            shares.append(int(quota[0]) / int(quota[1]) / ranks)
    return min(shares)


def free_bytes() -> float:
    """The memory that this process could still get, counting cached files as free."""
    free = _fields("/proc/meminfo").get("MemAvailable", math.inf) * 1024
    for group in _groups("memory"):
        for limit, usage, prefix in (("max", "current", ""), ("limit_in_bytes", "usage_in_bytes", "total_")):
            if (most := read(f"{group}/memory.{limit}").strip()).isdigit():
                stat = _fields(f"{group}/memory.stat")
                cached = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                free = min(free, int(most) - int(read(f"{group}/memory.{usage}") or 0) + cached)
    return free


def own_bytes() -> int:
    """What would be held twice if the program rewrote all of its memory after the fork."""
    status = _fields("/proc/self/status")
    return status.get("RssAnon", status.get("VmRSS", 0)) * 1024


def _slurm_limit() -> float:
    """The job's memory on this node, where no control group holds it to that. Slurm may then add up its processes'
    resident sizes (OverMemoryKill), in which every worker counts all the pages that it shares with the program."""
    per_node, per_cpu, cpus = (
        int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdigit() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    limit = (per_node or per_cpu * cpus) << 20
    held = (read(f"{group}/memory.{name}").strip() for group in _groups("memory") for name in ("max", "limit_in_bytes"))
    return math.inf if not limit or any(most.isdigit() and int(most) <= 2 * limit for most in held) else limit


def _resident_bytes(pid: object = "self") -> int:
    return _fields(f"/proc/{pid}/status").get("VmRSS", 0) * 1024


def resident_room() -> float:
    """What this rank's processes may still grow by if Slurm adds up their resident sizes."""
    if (limit := _slurm_limit()) == math.inf:
        return limit
    group, used = os.getpgrp(), 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            used += _resident_bytes(pid) if os.getpgid(int(pid)) == group else 0
    return RESIDENT_SHARE * limit / max(_ranks()) - used


def cpus_each(pools: int) -> int:
    """The CPUs for each of several pools, leaving one for the program. Rounded up, as workers run at a low priority."""
    return min(math.ceil((int(_cpus()) - 1) / pools), MAX_WORKERS)


def workers(batch_bytes: int, pools: int = 1) -> tuple[int, int]:
    """How many workers each of several pools may have: as the CPUs allow, and as the memory does."""
    each, resident = WORKER_BYTES + 8 * batch_bytes, _resident_bytes()
    spare = free_bytes() / max(_ranks()) - 2 * own_bytes()
    # Each pool has a supervisor, and the program may grow by its present size.
    counted = (resident_room() - (pools + 1) * resident) / (resident + each)
    return cpus_each(pools), int(min(MAX_WORKERS, spare / each / pools, counted / pools))


def is_running(pid: int) -> bool:
    return read(f"/proc/{pid}/stat").rpartition(") ")[2][:1] not in ("", "Z", "X")


def shared_mappings() -> list[tuple[int, int, bool]]:
    """Each shared mapping's address, its length and whether it is writable."""
    found = re.findall(r"^(\w+)-(\w+) .(.).s ", read("/proc/self/maps"), re.MULTILINE)
    return [(int(start, 16), int(end, 16) - int(start, 16), mode == "w") for start, end, mode in found]
