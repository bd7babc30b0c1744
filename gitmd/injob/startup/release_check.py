"""Which levers suit this PyTorch. They are tested once for each user, in another process, while the program goes on."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import json
import math
import os
import sys

import torch

from ..shared import release_key, resource_limits
from ..shared.spool_names import UNTESTED
from ..torchutil import process_state

NEEDED_BYTES = 1 << 30
_TESTS = os.path.dirname(os.path.dirname(__file__)) + "/selftest/__main__.py"
_ALONE = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class ReleaseCheck:
    def __init__(self, spool: str) -> None:
        self._release = release_key.of(torch.__file__)
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._remembered, self._shared = f"{cache}/gitm/{self._release}", f"{spool}/{self._release}"
        self._claim = f"{spool}/{UNTESTED}{self._release}"  # one process of a job starts the tests
        self._has_tried = False
        self.failures = self._read(self._remembered)
        """For each lever's module that failed, the reason. None until the tests have ended."""
        self._has_spare_cpu = self.failures is None and resource_limits.cpus_each(1) != 0

    def _read(self, path: str) -> dict[str, str] | None:
        with contextlib.suppress(OSError, ValueError, TypeError), open(path) as file:
            return dict(json.load(file))
        return None

    def poll(self, is_needed: bool) -> None:
        """A job with no CPU to spare pays for the tests only when there is a lever to try."""
        if self.failures is not None:
            return
        if (found := self._read(self._shared)) is not None:
            self.failures = found
            with contextlib.suppress(OSError):
                os.unlink(self._claim)
        elif not self._has_tried and (is_needed or self._has_spare_cpu):
            self._has_tried = True
            with contextlib.suppress(OSError):
                os.close(os.open(self._claim, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o644))
                self._start()

    def _start(self) -> None:
        python = os.readlink("/proc/self/exe")  # or else a program that embeds Python, and would start anew
        has_room = min(resource_limits.free_bytes(), resource_limits.resident_room()) > NEEDED_BYTES
        if not (has_room and os.path.basename(python).startswith("python")):
            return
        own = os.path.dirname(os.path.abspath(sys.argv[0])), os.getcwd()  # the program's modules may hide PyTorch's
        paths = [path for path in map(os.path.abspath, sys.path) if path not in own]
        paths.append(os.path.dirname(os.path.dirname(torch.__file__)))
        command = [python, "-BS", _TESTS, str(os.getpid()), self._release, json.dumps(paths)]
        command += os.path.abspath(self._remembered), self._shared
        variables = {name: value for name, value in os.environ.items() if not name.startswith("GITM_")} | _ALONE
        (_start_hidden if process_state.watches_for_children() else _start_as_orphan)(command, variables)


def _start_as_orphan(command: list[str], variables: dict[str, str]) -> None:
    """Through a shell that exits at once, so that the program has no child to notice."""
    silent = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in range(3)]
    shell = ["sh", "-c", '"$@" &', "sh", *command]
    os.waitpid(os.posix_spawn("/bin/sh", shell, variables, file_actions=silent, setsigmask=()), 0)


def _start_hidden(command: list[str], variables: dict[str, str]) -> None:
    """Under the supervisor in native/preload/hidden.c. It shares the program's memory, which a sum of resident sizes
    would count twice, so it is not used where Slurm may end the job by such a sum."""
    run = getattr(ctypes.CDLL(None), "gitm_run_hidden", None)
    if run and resource_limits.resident_room() == math.inf:
        lists = command, [f"{name}={value}" for name, value in variables.items()]
        arrays = tuple((ctypes.c_char_p * (len(each) + 1))(*map(os.fsencode, each)) for each in lists)
        with contextlib.suppress(RuntimeError):  # out of threads
            _thread.start_new_thread(run, arrays)
