"""What the collector adds to back-to-back empty kernels, the worst case. Needs a GPU and nvcc.

    python -m benchmarks.collector.overhead

Every arm is a few live processes. A round times each once, in random order; an arm's ratio is the median over the
rounds of its time against that of the processes with no collector.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles

from benchmarks import record
from gitmd.trace.events import Kind
from gitmd.trace.native import read_window
from gitmd.trace.spool import Status, Window, close_window, open_window, read_statuses

ROOT = Path(__file__).parents[2]
COLLECTOR = ROOT / "gitmd/native/libgitm-collector.so"
LONG = {"seconds": 3600, "max_bytes": 1 << 29}


@dataclass(frozen=True)
class Arm:
    name: str
    window: Window | None = None
    stays_open: bool = False
    step: str = "launch"
    library: Path | None = COLLECTOR
    rehearses: bool = True
    max_ratio: float | None = None
    max_bytes_per_kernel: int | None = None
    weight: int = 1  # processes differ by more than the dormant target, so its arms need more of them


ARMS = (
    Arm("no collector", library=None, weight=8),
    Arm("no collector, again", library=None, weight=8),
    Arm("dormant", rehearses=False, max_ratio=1.01, weight=8),
    Arm("dormant, rehearsed", max_ratio=1.01, weight=8),
    Arm("kernels and copies", Window(1, calls=False, **LONG), True, max_ratio=1.40, max_bytes_per_kernel=64),
    Arm("full window", Window(1, **LONG), True),
    Arm("after detach", Window(1, 1.5)),
    Arm("after a graph probe", Window(1, 5), step="graph"),
    Arm("after tracing graphs", Window(1, 1.5, graphs=True), step="graph"),
)


class Process:
    def __init__(self, arm: Arm, program: Path, folder: Path) -> None:
        self.arm, self.spool, self.samples_ns = arm, Path(tempfile.mkdtemp(dir=folder)), []
        injection = {"CUDA_INJECTION64_PATH": str(arm.library), "GITM_SPOOL": str(self.spool)} if arm.library else {}
        injection["GITM_REHEARSE"] = f"{arm.rehearses:d}"
        pipe = subprocess.PIPE
        self.child = subprocess.Popen([program], stdin=pipe, stdout=pipe, text=True, env={**os.environ, **injection})

    def ask(self, line: str) -> str:
        print(line, file=self.child.stdin, flush=True)
        if not (answer := self.child.stdout.readline()):
            raise RuntimeError(f"{self.arm.name}: the program ended with {self.child.wait()}")
        return answer

    def step_until(self, reached: Callable[[Status], object], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not any(map(reached, read_statuses(self.spool))) and time.monotonic() < deadline:
            self.ask(self.arm.step)
            time.sleep(0.01)
        return time.monotonic() < deadline

    def prepare(self) -> None:
        self.ask(self.arm.step)
        if self.arm.window:
            open_window(self.spool, self.arm.window)
            if not self.step_until(lambda s: s.finished_window or (self.arm.stays_open and self.trace_bytes()), 20):
                raise RuntimeError(f"{self.arm.name}: the window was not served: {read_statuses(self.spool)}")
            self.step_until(lambda status: status.state == "clean", 1)

    def trace_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.spool.glob("trace-*"))


def measure(arms: tuple[Arm, ...], program: Path, copies: int, rounds: int, launches: int) -> list[dict[str, object]]:
    with tempfile.TemporaryDirectory() as folder:
        processes = [Process(arm, program, Path(folder)) for arm in arms for _ in range(copies * arm.weight)]
        try:
            with ThreadPoolExecutor(len(processes)) as pool:
                list(pool.map(lambda process: process.ask(process.arm.step), processes))
                list(pool.map(Process.prepare, processes))
            order, cpu = random.Random(0), max(os.sched_getaffinity(0))
            for _ in range(rounds):
                for process in order.sample(processes, len(processes)):
                    process.samples_ns.append(float(process.ask(f"time {launches} {cpu}")))
            by_arm = [[process for process in processes if process.arm is arm] for arm in arms]
            return [summarise(group, by_arm[0]) for group in by_arm]
        finally:
            for process in processes:
                process.child.kill()
            for process in processes:
                process.child.wait()


def summarise(group: list[Process], baseline: list[Process]) -> dict[str, object]:
    def by_round(processes: list[Process]) -> list[float]:
        return [median(samples) for samples in zip(*(process.samples_ns for process in processes), strict=True)]

    arm, first = group[0].arm, group[0]
    ratios = [ns / base for ns, base in zip(by_round(group), by_round(baseline), strict=True)]
    result = {
        "arm": arm.name,
        "states": sorted({status.state for process in group for status in read_statuses(process.spool)}),
        "launch_ns": round(median(by_round(group))),
        "ratio": round(median(ratios), 4),
        "ratio_quartiles": [round(value, 4) for value in quantiles(ratios)[::2]],
    }
    met = [median(ratios) <= arm.max_ratio] if arm.max_ratio else []
    if arm.stays_open:
        close_window(first.spool)
        first.step_until(lambda status: status.finished_window, 10)
        trace = read_window(first.spool, arm.window.id)
        kernels = int((trace.activities.kind == Kind.KERNEL).sum())
        result |= {"kernels": kernels, "dropped": trace.dropped}
        result["bytes_per_kernel"] = round(first.trace_bytes() / kernels, 2)
        met += [result["bytes_per_kernel"] <= arm.max_bytes_per_kernel] if arm.max_bytes_per_kernel else []
    if met:
        result |= {"max_ratio": arm.max_ratio, "meets_target": all(met)}
    return result | {"samples_ns": [process.samples_ns for process in group]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--program", type=Path, help="launches.cu, already built")
    parser.add_argument("--copies", type=int, default=1, help="processes in an arm of weight 1; 3 overfills 80 GB")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--launches", type=int, default=4000, help="in each sample")
    args = parser.parse_args()
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    device, driver = subprocess.check_output(query, text=True).splitlines()[0].split(", ")
    with tempfile.TemporaryDirectory() as folder:
        program = args.program or Path(folder, "launches")
        if not args.program:
            source = Path(__file__).with_name("launches.cu")
            subprocess.run(["nvcc", "-O2", "-arch=native", source, "-o", program], check=True)
        arms = measure(ARMS, program.resolve(), args.copies, args.rounds, args.launches)
    conditions = {"device": device, "driver": driver, "cpus": len(os.sched_getaffinity(0)), "launches": args.launches}
    record.save("collector", {**conditions, "arms": arms})
    for arm in arms:
        print({key: value for key, value in arm.items() if key != "samples_ns"})
    return 0 if all(arm.get("meets_target", True) for arm in arms) else 1


if __name__ == "__main__":
    sys.exit(main())
