"""Two processes that run the same programs, one plain and one under the levers, and the comparison of their outputs."""

import contextlib
import dataclasses
import itertools
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

WORKER = Path(__file__).with_name("worker.py")
UNDER = WORKER.parents[1] / "under.py"
TIMEOUT_S = 120
ENVIRONMENT = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}


@dataclasses.dataclass(frozen=True)
class Outcome:
    finding: str  # empty if the two runs agree and no lever ended
    replayed: tuple[str, ...] = ()
    has_raised: bool = False  # in some step of the plain run
    plain_digest: int | None = None
    is_void: bool = False  # the plain run crashed inside PyTorch, which leaves nothing to compare


class Worker:
    def __init__(self, folder, *runner):
        folder.mkdir()
        self._folder = folder
        with (folder / "stderr").open("w") as stderr:
            self._process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", *runner, WORKER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=os.environ | ENVIRONMENT | {"TMPDIR": str(folder)},
                text=True,
            )

    def send(self, path):
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it
            print(path, file=self._process.stdin, flush=True)

    def receive(self):
        is_ready = select.select([self._process.stdout], [], [], TIMEOUT_S)[0]
        if is_ready and (line := self._process.stdout.readline()):
            return json.loads(line)
        if not is_ready:
            self._process.send_signal(signal.SIGABRT)  # so that it prints its stacks
        self.stop()
        cause = f"exited with status {self._process.returncode}" if is_ready else f"hung for {TIMEOUT_S} s"
        return {"output": "", "replayed": [], "failure": f"{cause}\n{self._stderr()[-12000:]}"}

    def has_verdict(self):
        """under.py reports an ended lever only when it exits, but its spool shows one at once."""
        return any(self._folder.glob("gitm-under-*/verdict.*"))

    def stop(self):
        """Returns the lines that say that a lever ended."""
        if self._process.returncode is None:
            try:
                self._process.communicate(timeout=30)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.communicate()
        return [line for line in self._stderr().splitlines() if line.startswith("ended ")]

    def _stderr(self):
        return (self._folder / "stderr").read_text(errors="replace")


def first_difference(plain, under):
    if plain["failure"]:
        return f"the plain run failed: {plain['failure']}"
    if under["failure"]:
        return f"the run under the levers failed: {under['failure']}"
    if plain["output"] == under["output"]:
        return ""
    both = itertools.zip_longest(plain["output"].splitlines(), under["output"].splitlines(), fillvalue="(nothing)")
    expected, found = next(each for each in both if each[0] != each[1])
    return f"{expected.partition(': ')[0]} differs\n  plain: {expected}\n  under: {found}"


class Pair:
    """Starts its processes when it needs them, and replaces them once one has failed or a lever has ended."""

    def __init__(self, runner=(UNDER,)):
        self._runner, self._workers, self._numbers = runner, [], itertools.count()
        self._temporary = tempfile.TemporaryDirectory(prefix="gitm-differential-")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._temporary.cleanup()

    def run(self, text):
        folder, number = Path(self._temporary.name), next(self._numbers)
        if not self._workers:
            self._workers = [Worker(folder / f"plain-{number}"), Worker(folder / f"under-{number}", *self._runner)]
        (path := folder / f"program_{number}.py").write_text(text)
        for worker in self._workers:
            worker.send(path)
        plain, under = (worker.receive() for worker in self._workers)
        findings = [first_difference(plain, under)]
        if plain["failure"] or under["failure"] or self._workers[1].has_verdict():
            findings += self.stop()
        if plain["failure"].startswith(f"exited with status {-signal.SIGSEGV}\n"):
            return Outcome("", is_void=True)
        finding = "\n".join(filter(None, findings))
        return Outcome(finding, tuple(under["replayed"]), ", raised: " in plain["output"], hash(plain["output"]))

    def stop(self):
        """Returns the lines that say that a lever ended."""
        workers, self._workers = self._workers, []
        return [line for worker in workers for line in worker.stop()]
