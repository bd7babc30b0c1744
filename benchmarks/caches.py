"""What lasting caches save at start-up: `python -m benchmarks.caches [--srun OPTION] [--until REGEX] -- COMMAND`.

Runs COMMAND in the working directory through a private Slurm, in turns plain and with `--gitm=on`. The job's TMPDIR is
wiped before each run.
"""

import argparse
import re
import shutil
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.slurm import private_slurm

OWN_CLOCK = re.compile(r"seconds=([\d.]+)")


def timed(command: list[str], environment: dict[str, str], until: str | None) -> tuple[float, str]:
    """The seconds until a line matches, or else by the program's own clock; and its output."""
    began, reached_s, lines = time.perf_counter(), None, []
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **streams) as job:
        for line in job.stdout:
            lines.append(line)
            if until and reached_s is None and re.search(until, line):
                reached_s = time.perf_counter() - began
    output = "".join(lines)
    if job.returncode or not (reached_s or OWN_CLOCK.search(output)):
        raise SystemExit(f"the job failed, or showed no time:\n{output}")
    return reached_s or float(OWN_CLOCK.search(output)[1]), output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--srun", action="append", default=[], help="an option for srun, as in --srun=--gres=gpu:1")
    parser.add_argument("--until", help="time the job from srun's start to the first line that matches")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="where the job runs")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()

    seconds: dict[str, list[float]] = {"first": [], "plain": [], "later": []}
    with private_slurm() as (cluster, work):
        environment = cluster.environment | {"TMPDIR": str(work / "tmp"), "PYTHONUNBUFFERED": "1"}
        for arm in ("first", *("plain", "later") * args.pairs):
            shutil.rmtree(work / "tmp", ignore_errors=True)
            (work / "tmp").mkdir()
            srun = ["srun", f"--chdir={args.folder}", *args.srun, *([] if arm == "plain" else ["--gitm=on"])]
            taken_s, output = timed([*srun, *args.command], environment, args.until)
            seconds[arm].append(taken_s)
            print(f"== {arm}: {taken_s:.2f} s\n{output}", flush=True)
    first, plain, later = map(statistics.median, seconds.values())
    print(f"plain {plain:.2f} s; with gitm {first:.2f} s at first, then {later:.2f} s: {plain / later:.2f}x")


if __name__ == "__main__":
    main()
