"""What a replay costs when it has its check window, through real srun. Needs a GPU and nvcc.

    python -m benchmarks.replay

A replay is paired with a run without gitm that has the same setting. gitmd is started so that every replay is due a
window, early in its run. The cost for the shortest job that may get one is worked out from the phases of these runs.
"""

import argparse
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks import record
from demo.cluster import Cluster, Daemon, gpu_files, wait_for
from gitmd.injob.shared.statistics import paired
from gitmd.job.drift import MIN_WINDOW_JOB_S
from gitmd.job.watch import CHECK_AFTER_S

HASTY = """
from gitmd.daemon.main import main
from gitmd.job import drift, watch
drift.MIN_WINDOW_JOB_S = drift.WINDOW_EVERY_S = 0
watch.CHECK_AFTER_S = 1.5
main()
"""
POLICY = """
version: 1
name: {name}
trial: {{command: ./steps {floats} {kernels}, work: 'items=(\\d+)', seconds: 'seconds=([\\d.]+)'}}
knobs: [{{env: GROUP, values: [100]}}]
levers: {{allow: []}}
"""
CASES = {"launch-bound": (1 << 10, 50_000), "memory-bound": (1 << 24, 5_000)}  # floats, and a trial's kernels
RUN_S = 7.0
BEFORE, AFTER = 10, 78  # the hundredths of the work between which the window falls
TARGET = 0.005


def shortest_job_cost(plain: dict[str, float], replay: dict[str, float]) -> float:
    """As a share of its time."""
    once_s = sum(replay[phase] - plain[phase] for phase in ("outside_s", "during_s"))
    lengths_s = {"before_s": CHECK_AFTER_S, "after_s": MIN_WINDOW_JOB_S - CHECK_AFTER_S - plain["during_s"]}
    steady_s = sum(length_s * (replay[phase] / plain[phase] - 1) for phase, length_s in lengths_s.items())
    return (once_s + steady_s) / MIN_WINDOW_JOB_S


def measure(cluster: Cluster, work: Path, name: str, rounds: int) -> dict[str, Any]:
    floats, kernels = CASES[name]
    (work / "policy.yaml").write_text(POLICY.format(name=name, floats=floats, kernels=kernels))

    def run(is_plain: bool) -> dict[str, float]:
        options = ["--export=ALL,GROUP=100"] if is_plain else ["--gitm-policy=policy.yaml"]
        command = ("srun", "--gres=gpu:1", "-c4", "--time=240", *options, "./steps", str(floats), str(kernels))
        wait_for(lambda: cluster.states() == ["idle"], "the last job's epilog")
        started = time.perf_counter()
        done = cluster.run(*command, "stamps", cwd=work)
        wall_s = time.perf_counter() - started
        print(done.stderr, end="", flush=True)
        done.check_returncode()
        at = [0.0, *map(float, re.findall(r"stamp=(.*)", done.stdout))]
        phases = {"before_s": at[BEFORE] - at[1], "during_s": at[AFTER] - at[BEFORE], "after_s": at[100] - at[AFTER]}
        return phases | {"seconds": at[100], "outside_s": wall_s - at[100]}

    def replays() -> dict[str, Any]:
        shape = json.loads(cluster.run("gitm", "report", "--json").stdout)[0]["shape"]
        [shown] = json.loads(cluster.run("gitm", "ledger", "shapes", "--shape", shape, "--json").stdout)
        if not shown["kept"]:
            raise SystemExit("the setting was not kept, so there is no replay to measure")
        return dict(shown["kept"][0]["replays"])

    kernels = round(kernels * RUN_S / run(is_plain=True)["seconds"])
    run(is_plain=False)  # tunes, and shows the job's length
    pairs = []
    for number in range(rounds):
        traced = replays()["traced"]
        pair = {is_plain: run(is_plain) for is_plain in (number % 2 == 0, number % 2 == 1)}
        if (seen := replays())["traced"] == traced or not (seen["traceable"] and seen["fingerprints"]):
            raise SystemExit(f"a replay had no window, or no fingerprint, or did not detach: {seen}")
        pairs.append({"plain": pair[True], "replay": pair[False]})
    cost = paired([shortest_job_cost(**pair) for pair in pairs])
    extra = {key: fmean(pair["replay"][key] - pair["plain"][key] for pair in pairs) for key in pairs[0]["plain"]}
    summary = {"extra": extra, "cost": cost.mean, "interval": [cost.low, cost.high], "meets_target": cost.high < TARGET}
    print(name, summary)
    return summary | {"kernels": kernels, "pairs": pairs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--program", type=Path, help="steps.cu, already built")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not gpu_files() or args.rounds < 2:
        raise SystemExit("this needs a GPU, and at least two rounds")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        (work := folder / "work").mkdir()
        if args.program:
            shutil.copy(args.program, work / "steps")
        else:
            source = Path(__file__).with_name("steps.cu")
            subprocess.run(["nvcc", "-O2", "-arch=native", source, "-o", work / "steps"], check=True)
        daemon = Daemon(folder, [sys.executable, "-c", HASTY]).start()
        stack.callback(daemon.stop)
        cluster = stack.enter_context(Cluster(folder / "slurm", daemon.socket, gpus=gpu_files()))
        results = record.load("replay") | {"machine": record.machine()}
        for name in CASES:
            results[name] = measure(cluster, work, name, args.rounds)
            record.save("replay", results)


if __name__ == "__main__":
    main()
