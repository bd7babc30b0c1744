"""Tells whether a file that a worker read still holds the same bytes.

A file's times show most writes. They miss a second write within one tick of the clock, and one through a memory map to
a page that is already dirty: until the kernel writes it back, or for good in a memory file system. Such files are
compared by content. A folder's listing and a path's real name are asked for again.
"""

from __future__ import annotations

import functools
import os
import re
import stat
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ..shared.resource_limits import read
from ..torchutil.process_state import Unfit

MAX_COMPARED_BYTES = 4 << 20

_LOCAL = "ext4", "xfs"
_stat = os.stat  # a worker replaces it with one that calls `take`
_QUESTIONS: dict[str, Callable[[Any], object]] = {"listdir": os.listdir, "realpath": os.path.realpath}


class Version(NamedTuple):
    stamp: tuple[int, ...] | None
    checksum: int | None = None
    is_missing: bool = False


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _devices(*kinds: str) -> set[int]:
    mounts = re.findall(r"^\d+ \d+ (\d+):(\d+) .* - (\S+)", read("/proc/self/mountinfo"), re.MULTILINE)
    return {os.makedev(int(major), int(minor)) for major, minor, kind in mounts if kind in kinds}


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _dirty_s() -> float:
    """Twice as long as the kernel leaves a page dirty."""
    return 2 * sum(int(read(f"/proc/sys/vm/dirty_{name}_centisecs") or 3000) for name in ("expire", "writeback")) / 100


def _look(path: Any, is_compared: bool) -> tuple[os.stat_result | None, int | None]:
    """Opening makes NFS ask its server, as the program's own read would. A local disk needs no such request."""
    found = None
    try:
        found = _stat(path)
        if stat.S_ISREG(found.st_mode) and (is_compared or found.st_dev not in _devices(*_LOCAL)):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                size = min((found := os.fstat(descriptor)).st_size, MAX_COMPARED_BYTES)
                return found, zlib.crc32(os.read(descriptor, size)) if is_compared else None
            finally:
                os.close(descriptor)
    except OSError:
        pass
    return found, None


def _version(found: os.stat_result | None, checksum: int | None) -> Version:
    stamp = found and (found.st_mode, found.st_ctime_ns, found.st_mtime_ns, found.st_size, found.st_ino, found.st_dev)
    return Version(stamp, checksum)


def _answer(path: Any, question: str) -> Version:
    """A folder's times show a file that came and went while a worker looked."""
    found = _look(path, False)[0]
    try:
        answer = _QUESTIONS[question](path), found is None
    except OSError as error:
        answer = error.errno, True
    return _version(found if question == "listdir" else None, zlib.crc32(ascii(answer).encode()))


def _missing(path: Any) -> Version:
    """Its folder's times show whether it has been there meanwhile."""
    return _version(_look(os.path.dirname(path) or ".", False)[0], None)._replace(is_missing=True)


def take(path: Any, question: str) -> Version:
    """Call it before the file is read, or the question is asked. Raises Unfit if a change could go unnoticed."""
    if question:
        return _answer(path, question)
    if not (found := _look(path, False)[0]):
        return _missing(path)
    is_file = stat.S_ISREG(found.st_mode)
    if not (is_file or stat.S_ISDIR(found.st_mode)) or found.st_dev in _devices("proc", "sysfs", "cgroup", "cgroup2"):
        raise Unfit("reads a device, a pipe or a file of the kernel's")
    is_in_memory = found.st_dev in _devices("tmpfs", "ramfs", "hugetlbfs")
    if not is_file or not (is_in_memory or time.time() - found.st_ctime < _dirty_s()):
        return _version(found, None)
    if found.st_size > MAX_COMPARED_BYTES:
        raise Unfit("reads a large file that is new, or in a memory file system")
    return _version(*_look(path, True))


def holds(path: Any, question: str, before: Version) -> bool:
    if question:
        return _answer(path, question) == before
    found, checksum = _look(path, before.checksum is not None)
    return (_version(found, checksum) if found else _missing(path)) == before
