"""Keeps the workers' OpenMP threads from spinning.

Each worker has a team as large as the program's. GNU OpenMP knows nothing of the other teams, so their threads would
spin at each barrier for milliseconds, on the CPUs that the awaited ones need. It stops that only in a process that has
more threads than CPUs, and a fork inherits its count of them.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def crowded() -> Iterator[None]:
    """For a child of the program's, around its own forks. The idle team ends with the thread that made it."""
    openmp = ctypes.CDLL(torch._C.__file__)
    made, forked = _thread.allocate_lock(), _thread.allocate_lock()

    def hold() -> None:
        with contextlib.suppress(AttributeError):  # a build without OpenMP
            openmp.GOMP_parallel(openmp.getpid, None, openmp.omp_get_num_procs() + 1, 0)
        made.release()
        forked.acquire()

    made.acquire()
    with forked:
        _thread.start_new_thread(hold, ())
        made.acquire()
        yield
