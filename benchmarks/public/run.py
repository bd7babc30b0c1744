"""One srun of one program. It starts at once, and waits before CUDA until it is released."""

import contextlib
import hashlib
import json
import os
import re
import select
import shlex
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

from benchmarks.public.catalogue import Program
from benchmarks.public.folder import Folder
from demo.cluster import Cluster, gpu_files

_FOLDERS = re.compile(r'(?<=File ")/[^"]*/')  # in a traceback; they are those of one machine
Arm = Literal["plain", "gitm", "compile"]
Sample = dict[str, Any]
HOOK = Path(__file__).with_name("hook")
POLL_S = 0.01
SILENCE_S = 60.0  # without a line of output, after which a run counts as hung
CPUS = 12


class OutOfTime(Exception):
    """The time limit of the whole benchmark has passed."""


@dataclass
class Site:
    """A program with a Slurm and a ledger of its own, so that its srun never queues behind another's."""

    name: str
    program: Program
    root: Path
    cluster: Cluster
    folder: Path
    deadline: float  # on the monotonic clock; an interruption brings it forward


class Run:
    """Leaving its `with` block ends the job, if it has not ended by itself."""

    def __init__(self, site: Site, arm: Arm, pause_when_warm: bool = False) -> None:
        self.site, self.marks, self.values = site, list[float](), list[tuple[str, ...]]()
        self._pause_at = site.program.lines[0] if pause_when_warm else None
        self._first_timed = sum(site.program.lines[:2])
        self._pid: int | None = None
        self._link: socket.socket | None = None
        self._ended: float | None = None
        self._state: str | None = None  # why it was ended early
        self._held_s = 0.0
        if time.monotonic() > site.deadline:
            raise OutOfTime
        site.cluster.cancel_all()  # waits for the last run's epilog, which would count as this one's time
        self._folder = Folder(site.root, site.program, site.folder / "programs")
        self._errors, address = site.folder / "stderr", site.folder / "hook.sock"
        address.unlink(missing_ok=True)
        self._listener = socket.create_server(str(address), family=socket.AF_UNIX)
        self._started = self._ready = self._heard = time.monotonic()
        self._srun = self._start(arm, address)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _start(self, arm: Arm, address: Path) -> subprocess.Popen[bytes]:
        program, env = self.site.program, self.site.cluster.environment
        command = shlex.split(program.command)
        order = {"address": str(address), "arguments": command[1:], "imports": program.imports}
        env = env | {
            "BENCH_PUBLIC_HOOK": json.dumps(order | {"compile": arm == "compile"}),
            "PYTHONPATH": ":".join(filter(None, (str(HOOK), env.get("PYTHONPATH")))),
            "PYTHONUNBUFFERED": "1",  # srun passes each whole line on at once
        }
        if arm == "compile":
            env |= {"TORCHINDUCTOR_CACHE_DIR": str(self.site.folder / "inductor"), "TORCHINDUCTOR_COMPILE_THREADS": "4"}
        options = ["--time=240", *(["--gitm=on"] if arm == "gitm" else [])]
        if gpu_files():
            options += ["--gres=gpu:1", f"--cpus-per-task={min(CPUS, len(os.sched_getaffinity(0)))}"]
        with self._errors.open("wb") as errors:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
            return subprocess.Popen(["srun", *options, *command], cwd=self._folder.path, env=env, **streams)

    def _read(self) -> None:
        program = self.site.program
        assert self._srun.stdout
        with self._srun.stdout as stream:
            for raw in stream:
                self._heard, line = time.monotonic(), raw.decode(errors="replace").removesuffix("\n")
                progress = re.search(program.progress, line)
                if program.printed and (found := re.search(program.printed, line)):
                    self.values.append(found.groups() or (found[0],))
                elif not program.printed and progress and progress.groups():
                    self.values.append(progress.groups())
                if progress:
                    self.marks.append(self._heard)
                    if len(self.marks) == self._pause_at:
                        self._signal(signal.SIGSTOP)
        self._srun.wait()
        self._ended = time.monotonic()

    def _signal(self, number: int) -> None:
        """To the program, and to its workers if it leads their process group."""
        with contextlib.suppress(ProcessLookupError):
            if self._pid and self._srun.returncode is None:
                (os.killpg if os.getpgid(self._pid) == self._pid else os.kill)(self._pid, number)

    def wait(self, is_enough: Callable[[], object] = lambda: False, until: float | None = None) -> bool:
        """Returns whether `is_enough` came true. If not, the job has ended, or was ended for being silent for too long
        or, if `until` is given, for lasting beyond that."""
        while True:
            has_ended, now = self._ended is not None, time.monotonic()
            if is_enough():
                return True
            if has_ended:
                return False
            if now > self.site.deadline:
                raise OutOfTime
            if now > (until or self._heard + SILENCE_S):
                self.stop("timed out")
                return False
            time.sleep(POLL_S)

    def wait_until_ready(self) -> bool:
        """Returns whether the program has done its imports, and waits to be released."""
        if self.wait(lambda: select.select([self._listener], [], [], 0)[0]):
            self._link, self._ready = self._listener.accept()[0], time.monotonic()
            self._pid = int(self._link.recv(32) or 0)
        return bool(self._pid)

    def release(self) -> None:
        """Lets a program that is ready go on to start CUDA."""
        assert self._link
        self._heard = time.monotonic()
        self._held_s = self._heard - self._ready
        with contextlib.suppress(BrokenPipeError):
            self._link.sendall(b"!")

    def resume(self) -> None:
        """Continues a paused program. If it got into its timed lines before it stopped, later lines are timed."""
        self._first_timed, self._heard = max(self._first_timed, len(self.marks) + 1), time.monotonic()
        self._signal(signal.SIGCONT)

    def is_timed(self) -> bool:
        """Whether all the lines of the steady rate have come."""
        return len(self.marks) >= self._first_timed + self.site.program.lines[2]

    def stop(self, state: str = "stopped") -> None:
        """Ends the job, and returns once the GPU is free of it."""
        if self._ended is None:
            self._state = state
            self._signal(signal.SIGKILL)
            self._reader.join(3 if self._pid else 0)
        if self._ended is None:
            self._srun.terminate()
            self.site.cluster.cancel_all()
            self._reader.join(10)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._listener.close()
        if self._link:
            self._link.close()

    def sample(self) -> Sample:
        """The record of a run that is over. What it did not get to show is None."""
        marks, first, timed = self.marks, self._first_timed - 1, self.site.program.lines[2]
        state = self._state or ("crashed" if self._srun.returncode else "finished")
        errors = self._errors.read_text(errors="replace").splitlines()
        sample: Sample = dict.fromkeys(("steady_per_s", "loop_s", "process_s", "tenths_s", "printed", "files"))
        if self.is_timed():
            sample["steady_per_s"] = round(timed / (marks[first + timed] - marks[first]), 4)
        if state == "finished" and marks and self._ended:
            tenths = (marks[(len(marks) - 1) * tenth // 10] for tenth in range(11))
            sample |= {
                "loop_s": round(marks[-1] - marks[0], 3),
                "process_s": round(self._ended - self._started - self._held_s, 2),
                "tenths_s": [round(end - start, 3) for start, end in pairwise(tenths)],
                "printed": hashlib.sha256(repr(self.values).encode()).hexdigest()[:16] if self.values else None,
                "files": self._folder.saved(),
            }
        if state in ("crashed", "timed out"):
            sample["stderr"] = [_FOLDERS.sub("", line)[-200:] for line in errors if line.strip()][-12:]
        said = [line for line in errors if line.startswith("gitm: ")]
        return {"state": state, "held_s": round(self._held_s, 2), "progress_lines": len(marks), "said": said} | sample
