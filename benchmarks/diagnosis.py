"""The time and memory of `gitm analyze --json` on large synthetic traces in gitm's own format, start-up included.

python -m benchmarks.diagnosis [--small]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import record
from gitmd.trace.events import CallKind
from gitmd.trace.native import CALL, CHUNK, HEADER, KERNEL, MAGIC, VERSION, Chunk, Flag

MILLION = 1_000_000
PERIOD = 100  # kernels for each synchronization
NAMES = 60
BLOCK = 10_000
TARGET_S, TARGET_MB, TARGET_GROWTH = 3, 500, 12


def write(path: Path, kernels: int, repeating: bool) -> None:
    """An eager loop that the GPU mostly keeps up with, so that nearly every kernel has a gap to explain."""
    rng = np.random.default_rng(0)
    kinds = ("gemm_bf16", "elementwise", "reduce", "custom")
    names = b"".join(f"{kinds[index % len(kinds)]}_kernel_{index}\0".encode() for index in range(NAMES))
    step, usual_ns = rng.integers(NAMES, size=PERIOD), rng.integers(2_000, 12_000, NAMES)
    now_ns = 1_700_000_000 * 10**9
    with path.open("wb") as file:
        file.write(HEADER.pack(MAGIC, VERSION, Flag.CALLS | Flag.CLOSED, 1, 130001, 1, 0, 0, 0))
        file.write(CHUNK.pack(Chunk.NAMES, len(names)) + names)
        for first in range(0, kernels, BLOCK):
            gpu, launches, waits = np.zeros(BLOCK, KERNEL), np.zeros(BLOCK, CALL), np.zeros(BLOCK // PERIOD, CALL)
            gpu["name"] = np.resize(step, BLOCK) if repeating else rng.integers(NAMES, size=BLOCK)
            length_ns = usual_ns[gpu["name"]] + rng.integers(500, size=BLOCK)
            gap_ns = rng.integers(3_000, 20_000, BLOCK)
            gap_ns[::PERIOD] += 60_000
            gpu["end_ns"] = now_ns + np.cumsum(gap_ns + length_ns)
            gpu["start_ns"] = gpu["end_ns"] - length_ns
            gpu["grid_x"], gpu["grid_yz"], gpu["block"] = 8 * (gpu["name"] + 1), 1, (256, 1, 1)
            gpu["correlation"] = launches["correlation"] = first + 1 + np.arange(BLOCK)
            launches["start_ns"], launches["end_ns"] = gpu["start_ns"] - 5_000, gpu["start_ns"] - 2_000
            last = gpu[PERIOD - 1 :: PERIOD]
            waits["start_ns"], waits["end_ns"] = last["start_ns"], last["end_ns"] + 5_000
            launches["kind"], waits["kind"] = CallKind.LAUNCH, CallKind.SYNCHRONIZATION
            for chunk, rows in ((Chunk.KERNELS, gpu), (Chunk.CALLS, launches), (Chunk.CALLS, waits)):
                file.write(CHUNK.pack(chunk, rows.nbytes) + rows.tobytes())
            now_ns = int(gpu["end_ns"][-1])


def measure(kernels: int, runs: int, repeating: bool = True) -> dict[str, Any]:
    seconds, user_s, system_s, faults, megabytes = [], [], [], [], []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace")
        write(path, kernels, repeating)
        for _ in range(runs):
            command = [sys.executable, "-c", "from gitmd.cli.main import main; main()", "analyze", "--json", str(path)]
            began = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]) as child:
                printed = child.stdout.read()
                usage = os.wait4(child.pid, 0)[2]
            seconds.append(round(time.perf_counter() - began, 2))
            user_s.append(round(usage.ru_utime, 2))
            system_s.append(round(usage.ru_stime, 2))
            faults.append(usage.ru_minflt)
            megabytes.append(round(usage.ru_maxrss * 1024 / 1e6))
            found = json.loads(printed)
            assert (found["kernels"], found["bottleneck"]) == (kernels, "launch-bound"), found["reason"]
            assert found["devices"][0]["iteration"]["kernels"] == PERIOD
    samples = {"seconds": seconds, "user_s": user_s, "system_s": system_s, "page_faults": faults}
    return {"kernels": kernels, "median_s": statistics.median(seconds), "peak_mb": max(megabytes), **samples}


def main() -> None:
    load = os.getloadavg()[0]
    small = measure(MILLION, 5)
    result = {"machine": record.machine(), "load_before": round(load, 2), "million": small}
    result["million_shuffled"] = measure(MILLION, 3, repeating=False)
    met = small["median_s"] <= TARGET_S and small["peak_mb"] <= TARGET_MB
    if "--small" not in sys.argv:
        large = result["ten_million"] = measure(10 * MILLION, 3)
        growth = result["growth"] = {key: round(large[key] / small[key], 1) for key in ("median_s", "peak_mb")}
        met = result["met"] = met and max(growth.values()) <= TARGET_GROWTH
        record.save("diagnosis", result)
    print(json.dumps(result, indent=1))
    sys.exit(not met)


if __name__ == "__main__":
    main()
