"""A private Slurm with an empty ledger, and a folder that holds one program."""

import contextlib
import hashlib
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pynvml

from benchmarks.slurm import Trials, private_slurm
from benchmarks.speed.cases import BRIEF, CASES
from demo.cluster import Cluster

HERE = Path(__file__).parent
RESOURCES = ("--gres=gpu:1", "--cpus-per-task=8", "--time=240")


@contextlib.contextmanager
def _memory() -> Iterator[list[int]]:
    """The whole card's, ten times a second."""
    pynvml.nvmlInit()
    card, used, done = pynvml.nvmlDeviceGetHandleByIndex(0), [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.1):
            used.append(pynvml.nvmlDeviceGetMemoryInfo(card, version=pynvml.nvmlMemory_v2).used)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield used
    finally:
        done.set()


def _numbers(result: Path) -> np.ndarray:
    """Empty for a checkpoint."""
    if result.suffix == ".npy":
        return np.load(result).astype(float).ravel()
    data = result.read_bytes()
    return np.array(re.findall(rb"-?\d+\.\d+(?:e-?\d+)?", data) if data[:1] in b"[{" else [], float)


class Site:
    def __init__(self, cluster: Cluster, folder: Path, name: str) -> None:
        self._cluster, self._folder, self._numbers = cluster, folder, dict[str, np.ndarray]()
        self.new_trials = Trials(cluster).new
        program, *arguments = CASES[name].command.split()
        file = Path(shutil.copy(HERE.parent / program, folder)).name
        self._command = ["python", file, *arguments, "--out", "result.json" if "lidar" in name else "result"]
        if file.endswith(".cu"):
            subprocess.run(["nvcc", "-O2", "-arch=native", file, "-o", name], cwd=folder, check=True)
            self._command = [f"./{name}", *arguments, "result"]
        else:
            self._srun("python", file, *BRIEF.get(file, "").split(), "--out", "untimed")
        self._options = {"plain": [], "exact": ["--gitm=on"], "tolerant": ["--gitm-policy=tolerant"]}
        for arm, policy in (("exact", name), ("tolerant", f"{name}-tolerant")):
            if (path := HERE.parent / f"policies/{policy}.yaml").exists() and CASES[name].kind == "replay":
                self._options[arm] = [f"--gitm-policy={path}"]

    def _srun(self, *words: str) -> subprocess.CompletedProcess[str]:
        done = self._cluster.run("srun", *RESOURCES, *words, cwd=self._folder, timeout=1500)
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        return done

    def run(self, arm: str) -> dict[str, Any]:
        by_hand = ["env", f"TORCHINDUCTOR_CACHE_DIR={self._folder / arm}", "python", str(HERE / "by_hand.py"), arm]
        words = [*self._options[arm], *self._command] if arm in self._options else [*by_hand, *self._command[1:]]
        with _memory() as used:
            started = time.perf_counter()
            done = self._srun(*words)
            wall_s = round(time.perf_counter() - started, 2)
        [result] = self._folder.glob("result*")
        digest, self._numbers[arm] = hashlib.sha256(result.read_bytes()).hexdigest()[:16], _numbers(result)
        result.unlink()
        clocks = {name: float(value) for name, value in re.findall(r"\b(seconds|compile_s)=([\d.]+)", done.stdout)}
        said = re.findall(r"^gitm: .*", done.stderr, re.MULTILINE)
        print(f"{arm}: {clocks} of {wall_s} s, {digest}", *said, sep="\n  ", flush=True)
        applied = re.findall(r": applied (.+?): verified", done.stderr)
        return clocks | {"wall_s": wall_s, "peak_memory_bytes": max(used), "digest": digest, "applied": applied}

    def deviation(self, arm: str) -> float | None:
        """Of the last result from the last plain one, by the norm of their numbers."""
        ours, plain = self._numbers[arm], self._numbers["plain"]
        return float(np.linalg.norm(ours - plain) / np.linalg.norm(plain)) if len(ours) == len(plain) > 0 else None


@contextlib.contextmanager
def fresh_site(name: str) -> Iterator[Site]:
    with private_slurm() as (cluster, folder):
        yield Site(cluster, folder, name)
