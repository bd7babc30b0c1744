"""python -m benchmarks.faults [STEPS] [--seed N] [--shim FOLDER]: exits 1 if gitm harmed or lost anything."""

import argparse
import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import record
from benchmarks.faults import jobs
from benchmarks.faults.jobs import Job, Outcome
from benchmarks.faults.site import Record, Site
from demo.cluster import BUILD, Cluster, wait_for

FULL = 1000
SLICE = 80  # steps in which every fault comes up
AT_ONCE = 6
OF_GITMD = ("kill", "kill_in_a_request", "hang", "restart", "corrupt_the_ledger")
AROUND_IT = ("lock_the_ledger", "fill_the_disk", "lose_the_gpu", "set_the_clock", "skip_the_prolog", "skip_the_epilog")


def _faults(chance: random.Random) -> Iterator[tuple[str, ...]]:
    """Rounds in which each comes up alone or with another. The first has them all in few turns."""
    yield from (("kill", "skip_the_epilog"), ("lock_the_ledger", "set_the_clock"), ("fill_the_disk", "lose_the_gpu"))
    yield from (("corrupt_the_ledger",), ("hang", "skip_the_prolog"), ("kill_in_a_request",), ("restart",))
    while True:
        deck = [(name,) for name in OF_GITMD + AROUND_IT] + [(name, chance.choice(AROUND_IT)) for name in OF_GITMD]
        yield from chance.sample(deck, len(deck))


def _storm(site: Site, cluster: Cluster, work: Path, steps: int, seed: int) -> tuple[list[Outcome], dict[str, int]]:
    chance, room, counts = random.Random(seed), threading.Semaphore(AT_ONCE), collections.Counter[str]()
    started, left, faults = list[Future[Outcome]](), steps, _faults(random.Random(seed))

    first_kinds = iter(jobs.STEPS)  # so that a short storm has them all

    def submit(count: int) -> None:
        nonlocal left
        while count > 0 and left:
            job = Job.draw(chance, next(first_kinds, None))
            if (size := jobs.STEPS[job.kind]) <= left:
                room.acquire()
                started.append(pool.submit(jobs.run, cluster, work, job))
                started[-1].add_done_callback(lambda _: room.release())
                count, left = count - size, left - size

    with ThreadPoolExecutor(AT_ONCE) as pool:
        while left:
            submit(chance.randint(4, 8) if steps - left < SLICE else chance.randint(8, 20))
            with contextlib.ExitStack() as stack:
                for name in next(faults):
                    stack.enter_context(getattr(site, name)())
                    counts[name] += 1
                until = time.monotonic() + chance.choice((0.2, 1, 1, 4))
                submit(chance.randint(2, 4))
                time.sleep(max(0, until - time.monotonic()))
            site.start()
    return [each.result() for each in started], dict(sorted(counts.items()))


def judge(outcomes: list[Outcome], plain: dict[Job, Outcome], records: dict[str, Record]) -> dict[str, Any]:
    """A step is accounted for if it has exactly one closed record, or its user was told that gitm was not there."""
    by_step = collections.defaultdict[str, list[Record]](list)
    for each in records.values():
        if each.door != "python":  # a part of its script's step
            by_step[each.step].append(each)
    counts = dict.fromkeys(("recorded", "recorded_without_status", "replayed", "told_only"), 0)
    harm: dict[str, list[object]] = {"changed": [], "unaccounted": [], "lost": [], "misrecorded": []}
    for outcome in outcomes:
        if outcome.seen != plain[Job(outcome.job.kind, outcome.job.status)].seen:
            harm["changed"].append(repr(outcome))
        for step in outcome.steps:
            found = by_step[step.name]
            if len(found) == 1 and found[0].is_closed:
                counts["recorded"] += 1
                counts["recorded_without_status"] += found[0].status is None
                counts["replayed"] += found[0].is_replay
            elif step.is_told and not found:
                counts["told_only"] += 1
            else:
                harm["unaccounted"].append(repr((step, found)))
            if step.is_acknowledged and [each.status for each in found] != [step.status]:
                harm["lost"].append(repr((step, found)))
            if any(each.status not in (None, step.status) for each in found):
                harm["misrecorded"].append(repr((step, found)))
    harm["left_open"] = [repr(each) for each in records.values() if not each.is_closed]
    return {"steps": sum(len(outcome.steps) for outcome in outcomes), **counts, "harm": harm}


def measure(folder: Path, steps: int, seed: int, shim: Path) -> dict[str, Any]:
    site, work, began = Site(folder, shim, random.Random(seed)), folder / "work", time.monotonic()
    work.mkdir()
    try:
        with Cluster(folder / "slurm", site.daemon.socket, nodes=2, build=site.build) as cluster:
            site.start()
            kinds = [
                Job(kind, status) for kind in jobs.STEPS for status in (0, 3) if not status or kind in jobs.SHELL_KINDS
            ]
            with ThreadPoolExecutor(AT_ONCE) as pool:
                plain = dict(zip(kinds, pool.map(lambda job: jobs.run(cluster, work, job), kinds), strict=True))
            assert all(outcome.seen[0] == job.status for job, outcome in plain.items()), plain
            said = (jobs.run(cluster, work, Job("tuned", mode="on")).steps[0].said for _ in range(5))
            assert any(print(text, file=sys.stderr) or "NAP=0.05: verified" in text for text in said), (
                "nothing was kept"
            )
            outcomes, faults = _storm(site, cluster, work, steps, seed)
            with contextlib.suppress(TimeoutError):
                wait_for(lambda: all(each.is_closed for each in site.records().values()), "open records")
            site.start()
            last = site.records()
            drained = [
                line for line in (cluster.folder / "ctld.log").read_text().splitlines() if "DRAIN" in line.upper()
            ]
            drained += [state for state in cluster.states() if "drain" in state or "down" in state]
        result = judge(outcomes, plain, last | site.closed_before_damage)
        result["harm"]["drained"] = drained
        overwritten = len(site.closed_before_damage.keys() - last.keys())
        result["kinds"] = dict(collections.Counter(outcome.job.kind for outcome in outcomes))
        result |= {"faults": faults, "ledgers_set_aside": site.set_aside(), "records_overwritten": overwritten}
        return result | {"seed": seed, "seconds": round(time.monotonic() - began)}
    finally:
        if hasattr(site.daemon, "process"):
            site.end(signal.SIGKILL)
        print(site.log, file=sys.stderr, end="")
        subprocess.run(["umount", "--lazy", site.daemon.state], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults")
    parser.add_argument("steps", nargs="?", type=int, default=FULL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shim", type=Path, default=BUILD, help="the build folder of another release")
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.unshared:  # so that its mount ends with it
        as_user = ["--map-current-user", "--keep-caps"] if os.getuid() else []
        os.execvp("unshare", ["unshare", "--mount", *as_user, sys.executable, *sys.orig_argv[1:], "--unshared"])
    with tempfile.TemporaryDirectory(prefix="gitm-faults-", dir="/tmp") as folder:
        result = measure(Path(folder), options.steps, options.seed, options.shim.resolve())
    print(json.dumps(result, indent=1))
    if options.steps >= FULL and options.shim == BUILD:
        record.save("faults", {"machine": record.machine(), **result})
    sys.exit(any(result["harm"].values()))


if __name__ == "__main__":
    main()
