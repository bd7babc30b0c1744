"""Starts processes that the program cannot notice and that cannot outlive it.

They are not its children, so `wait` does not see them. They are a supervisor's, and die when that exits.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import functools
import gc
import mmap
import os
import select
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

from ..shared import resource_limits
from ..torchutil import process_state
from ..torchutil.process_state import Unfit
from . import openmp

Job = tuple[Callable[[], object], int]  # with the one descriptor that it needs

WATCH_MS = 50
NICENESS = 10

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NAME = 1, 4, 15
_libc = ctypes.CDLL(None)


@functools.cache
def _handlers() -> list[list[Any]]:
    """The interpreter's three lists of at-fork handlers."""
    marker = functools.partial(int)
    os.register_at_fork(before=marker, after_in_parent=marker, after_in_child=marker)
    return [each for each in gc.get_referrers(marker) if type(each) is list]


def _may_multiply(frame: Any) -> bool:
    """OpenBLAS stops its threads at a fork, which can hang a thread that is using them."""
    return not frame.f_globals.keys().isdisjoint(("np", "numpy")) or frame.f_globals.get("__name__", "")[:5] == "numpy"


def _check() -> None:
    if process_state.watches_for_children():
        raise Unfit("runs in a program that watches for child processes")
    others = [frame for ident, frame in sys._current_frames().items() if ident != threading.get_ident()]
    if not process_state.State.is_alone() or any(map(_may_multiply, others)):
        raise Unfit("runs beside another thread that computes")
    with open("/proc/self/maps") as maps:
        if any("/libmpi" in line or "/libfabric" in line for line in maps):
            raise Unfit("runs beside MPI or libfabric, which may object to a fork")
    if openmp.flushes_denormals():
        raise Unfit("runs in a program that flushes denormal numbers")
    if len(_handlers()) != 3:
        raise Unfit("runs in a program whose at-fork handlers cannot be held back")


@contextlib.contextmanager
def _tokenizers_quiet() -> Iterator[None]:
    """The `tokenizers` package prints a warning at each fork unless TOKENIZERS_PARALLELISM is set."""
    is_needed = "tokenizers" in sys.modules and "TOKENIZERS_PARALLELISM" not in os.environ
    if is_needed:
        os.putenv("TOKENIZERS_PARALLELISM", "false")
    try:
        yield
    finally:
        if is_needed:
            os.unsetenv("TOKENIZERS_PARALLELISM")


def start(jobs: list[Job], lifeline: int, output: int, readable: Collection[int], program: int) -> None:
    """They run until the other end of `lifeline` closes or the process `program` ends. Of shared memory they can write
    only that at `output`, and of this process's descriptors they have only those that are `readable`."""
    _check()
    caller, reserve_bytes = os.getpid(), resource_limits.own_bytes()
    cpu_sets = openmp.cpu_sets(len(jobs), _libc.sched_getcpu())
    with process_state.undisturbed():
        handlers = [(each, each[:]) for each in _handlers()]
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            for each, _ in handlers:
                each.clear()
            with process_state.unheard(), _tokenizers_quiet():
                child = os.fork()
            if not child:
                _drop_inherited([lifeline, *(number for _, number in jobs)], readable)
                _in_child(lambda: _supervise(jobs, cpu_sets, lifeline, output, program, reserve_bytes))
        finally:
            if os.getpid() != caller:
                os._exit(0)
            for each, saved in handlers:
                each[:0] = saved
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)


def _in_child(job: Callable[[], object]) -> NoReturn:
    try:
        if not os.fork():
            job()
    finally:
        os._exit(0)


def _drop_inherited(kept: list[int], readable: Collection[int]) -> None:
    """Closes the inherited descriptors while the program still waits: a file's lock lasts as long as any copy."""
    process_state.State.leave()
    gc.freeze()  # collecting the program's garbage would run its finalizers
    gc.callbacks.clear()
    for number in readable:
        os.dup2(os.open(f"/proc/self/fd/{number}", os.O_RDONLY), number)
    null = os.open(os.devnull, os.O_RDWR)
    for number in {0, 1, 2, *map(int, os.listdir("/proc/self/fd"))} - {null, *kept, *readable}:
        with contextlib.suppress(OSError):
            os.dup2(null, number) if number < 3 else os.close(number)


def _isolate(output: int) -> None:
    for address, length, is_writable in resource_limits.shared_mappings():
        place = ctypes.c_void_p(address), ctypes.c_size_t(length)
        if is_writable and address != output and _libc.mprotect(*place, mmap.PROT_READ) and _libc.munmap(*place):
            os._exit(0)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    os.nice(NICENESS)
    _libc.prctl(_PR_SET_NAME, b"gitm-loader", 0, 0, 0)
    _libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def _supervise(
    jobs: list[Job], cpu_sets: list[set[int]], lifeline: int, output: int, program: int, reserve_bytes: int
) -> None:
    _isolate(output)
    supervisor = os.getpid()
    with openmp.without_spinning():
        for (job, number), cpus in zip(jobs, cpu_sets):
            if not os.fork():
                _libc.prctl(_PR_SET_PDEATHSIG, _signal.SIGKILL, 0, 0, 0)
                if os.getppid() == supervisor:
                    os.sched_setaffinity(0, cpus)
                    job()
                os._exit(0)
            os.close(number)
    poll = select.poll()
    poll.register(lifeline, select.POLLIN)
    while not poll.poll(WATCH_MS) and resource_limits.is_running(program):
        if resource_limits.free_bytes() <= reserve_bytes or resource_limits.resident_room() < 0:
            return
