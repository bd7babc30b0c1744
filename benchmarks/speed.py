"""Unchanged programs with and without gitm, through real srun, in interleaved rounds. No policy names a lever.

`python -m benchmarks.speed [CASE[:ROUNDS]...]`. Each round is saved as it ends, and only the missing ones are run.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import record
from demo.cluster import Cluster, Daemon, gpu_files

HERE = Path(__file__).parent
RESOURCES = ("--gres=gpu:1", "--cpus-per-task=8", "--time=240")
ROUNDS = 3
MAX_TUNING_RUNS = 5
HEADROOM = {
    "orderbook": "jobs/orderbook.py",
    "lidar": "jobs/lidar.py",
    "lidar-heavy": "jobs/lidar.py --preset heavy",
    "fold": "jobs/fold.py",
    "embed": "jobs/embed.py",
    "train": "jobs/train.py",
    "sampler": "jobs/sampler.py",
    "stencil": "jobs/stencil.cu",
}
OTHERS = {"tuned": "jobs/tuned.py"} | {path.stem: f"stock/{path.name}" for path in sorted(HERE.glob("stock/*.py"))}
FIRST_RUNS = {  # about 40 seconds without gitm
    "first-orderbook": "jobs/orderbook.py --events 2000000000",
    "first-lidar": "jobs/lidar.py --frames 10000",
    "first-train": "jobs/train.py --steps 1700",
}
CASES = FIRST_RUNS | HEADROOM | OTHERS


class Site:
    """A private Slurm with an empty ledger, and a folder that holds one program."""

    def __init__(self, cluster: Cluster, folder: Path, case: str) -> None:
        self._cluster, self._folder = cluster, folder
        program, *arguments = CASES[case].split()
        name = Path(shutil.copy(HERE / program, folder)).name
        self._command = ["python", name, *arguments, "--out", "result"]
        if name.endswith(".cu"):
            subprocess.run(["nvcc", "-O2", "-arch=native", name, "-o", case], cwd=folder, check=True)
            self._command = [f"./{case}", "10000", "result"]
        else:  # so that no arm pays for a cold disk
            subprocess.run([sys.executable, name, "--help"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        trial = HERE / f"policies/{case}.yaml"  # start-up levers are proved by trial
        exact = f"--gitm-policy={trial}" if trial.exists() and case in HEADROOM else "--gitm=on"
        self._options = {"plain": [], "exact": [exact], "tolerant": ["--gitm-policy=tolerant"]}

    def run(self, arm: str) -> dict[str, Any]:
        started, command = time.perf_counter(), ("srun", *RESOURCES, *self._options[arm], *self._command)
        done = self._cluster.run(*command, cwd=self._folder, timeout=900)
        wall_s, said = time.perf_counter() - started, re.findall(r"^gitm: .*", done.stderr, re.MULTILINE)
        if done.returncode:
            raise SystemExit(done.stdout + done.stderr)
        [result] = self._folder.glob("result*")
        digest = hashlib.sha256(result.read_bytes()).hexdigest()[:16]
        result.unlink()
        seconds = float(re.findall(r"seconds=([\d.]+)", done.stdout)[-1])
        print(f"{arm}: {seconds} s of {wall_s:.1f} s, {digest}", *said, sep="\n  ", flush=True)
        applied = re.findall(r": applied (.+?): verified", done.stderr)
        return {"seconds": seconds, "wall_s": round(wall_s, 2), "digest": digest, "applied": applied}

    def verdicts(self) -> list[dict[str, Any]]:
        trials = json.loads(self._cluster.run("gitm", "ledger", "trials", "--json", check=True).stdout)
        names = ("levers", "stage", "verdict", "reason", "speedup", "interval")
        return [{name: trial[name] for name in names} for trial in trials]

    def tune(self, arm: str) -> list[dict[str, Any]]:
        """As a weekly job would be: until a run, other than the very first, brings no new verdict."""
        runs, count = [], len(self.verdicts()) or -1
        while len(runs) < MAX_TUNING_RUNS:
            runs.append(self.run(arm))
            if count == (count := len(self.verdicts())):
                break
        return runs


@contextlib.contextmanager
def fresh_site(case: str) -> Iterator[Site]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        daemon = Daemon(folder).start()
        stack.callback(daemon.stop)
        (folder / "work").mkdir()
        cluster = stack.enter_context(Cluster(folder / "slurm", daemon.socket, gpus=gpu_files()))
        yield Site(cluster, folder / "work", case)


def measure(case: str, done: int, wanted: int) -> Iterator[dict[str, Any]]:
    arms = ("plain", "exact", "tolerant") if case in HEADROOM else ("plain", "exact")
    while done < wanted:
        with fresh_site(case) as site:
            seen = 0
            tuning = {arm: site.tune(arm) for arm in arms[1:] if case in HEADROOM}  # others start on an empty ledger
            for index in range(done, done + 1 if case in FIRST_RUNS else wanted):
                runs = {arm: site.run(arm) for arm in (arms if index % 2 else arms[::-1])}
                verdicts = site.verdicts()[::-1][seen:]
                history = {"tuning": tuning if index == done else {}, "verdicts": verdicts}
                yield runs | history | {"machine": record.machine(), "revision": revision()}
                seen += len(verdicts)
            done = index + 1


def revision() -> str:
    found = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=HERE, capture_output=True, text=True)
    return os.environ.get("REVISION") or found.stdout.strip()


def summarise(results: dict[str, Any]) -> None:
    def speedup(case: str, arm: str, clock: str) -> float:
        return statistics.geometric_mean(each["plain"][clock] / each[arm][clock] for each in results[case])

    for arm in ("exact", "tolerant"):
        cases = [case for case in CASES if results.get(case) and arm in results[case][0]]
        for case in cases:
            rounds = results[case]
            same = sum(each[arm]["digest"] == each["plain"]["digest"] for each in rounds)
            gains = f"{speedup(case, arm, 'seconds'):.2f}x, whole process {speedup(case, arm, 'wall_s'):.2f}x"
            print(f"{case}, {arm}: {gains}, same bytes in {same} of {len(rounds)}")
        if HEADROOM.keys() <= set(cases):
            own, whole = (
                statistics.geometric_mean(speedup(c, arm, k) for c in HEADROOM) for k in ("seconds", "wall_s")
            )
            print(f"geometric mean, {arm}: {own:.2f}x, whole process {whole:.2f}x")


def main() -> None:
    wanted = [re.fullmatch(r"([\w-]+)(?::(\d\d?))?", word) for word in sys.argv[1:] or CASES]
    if not gpu_files() or not all(match and match[1] in CASES for match in wanted):
        raise SystemExit(f"this needs a GPU, and its cases are {', '.join(CASES)}")
    results = record.load("speed")
    for case, rounds in (match.groups() for match in wanted if match):
        print(f"== {case}", flush=True)
        for measured in measure(case, len(results.get(case, [])), int(rounds or ROUNDS)):
            results.setdefault(case, []).append(measured)
            record.save("speed", results)
    summarise(results)


if __name__ == "__main__":
    main()
