"""The order of the runs. Whatever is timed has the GPU to itself."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from benchmarks.public import rows
from benchmarks.public.run import Arm, Run, Sample, Site
from benchmarks.slurm import Trials
from benchmarks.speed.rows import verdict

WARM_UP_S = 60.0


def _report(site: Site, arm: str, sample: Sample) -> None:
    figures = (f"{key}={sample[key]}" for key in ("steady_per_s", "loop_s", "process_s", "held_s") if sample[key])
    verdicts = (
        f"{'+'.join(each['levers'])} {each['verdict']}: {each['reason']}" for each in sample.get("verdicts", ())
    )
    details = [line[:200] for line in verdicts] + sample.get("stderr", [])[-5:]
    print("\n  ".join((f"{site.name}, {arm}: {sample['state']} {' '.join(figures)}", *details)), flush=True)


@contextlib.contextmanager
def _together(sites: Sequence[Site], arm: Arm, pause_when_warm: bool) -> Iterator[list[Run]]:
    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(Run(site, arm, pause_when_warm)) for site in sites]
        for run in runs:
            if run.wait_until_ready():
                run.release()
        yield runs


def warm_up(sites: Sequence[Site]) -> None:
    """Runs all programs at once up to their first progress line, so that no timed run pays for a cold disk."""
    with _together(sites, "plain", pause_when_warm=False) as runs:
        until = time.monotonic() + WARM_UP_S
        for run in runs:
            run.wait(run.marks.__len__, until)
            run.stop()


def steady_only(sites: Sequence[Site], arm: Arm, warming_s: float) -> Iterator[tuple[Site, Sample]]:
    """Warms all programs up at once, pauses them, and takes their steady rates one by one."""
    with _together(sites, arm, pause_when_warm=True) as runs:
        until = time.monotonic() + warming_s
        warm = [run.wait(lambda run=run: len(run.marks) >= run.site.program.lines[0], until) for run in runs]
        time.sleep(0.2)  # for lines that are on their way
        for run, is_warm in zip(runs, warm, strict=True):
            if is_warm:
                run.resume()
                run.wait(run.is_timed)
                run.stop()
            _report(run.site, arm, sample := run.sample())
            yield run.site, sample


@dataclass
class Gitm:
    """The plain run and the runs with gitm. Threads that call `measure` take turns on the GPU."""

    record: rows.Record
    max_runs: int
    gpu: threading.Lock = field(default_factory=threading.Lock)

    def _run(self, site: Site, arm: Arm, is_enough: Callable[[Run], object] = lambda _: False) -> tuple[Run, Sample]:
        with Run(site, arm) as run:
            if run.wait_until_ready():
                with self.gpu, run:
                    run.release()
                    run.wait(lambda: is_enough(run))
        return run, run.sample()

    def measure(self, site: Site) -> None:
        """Replaces the program's row. It stays `incomplete` if the time limit comes first."""
        name, trials, runs = site.name, Trials(site.cluster), list[Sample]()
        first, plain = self._run(site, "plain")
        _report(site, "plain", plain)
        row = rows.blank(name, site.program.command) | rows.stamp() | {"state": "incomplete", "plain": [plain]}
        self.record.update(name, **row)
        last, is_settled = plain, False
        while last["loop_s"] and not is_settled and len(runs) < self.max_runs:
            last = self._run(site, "gitm")[1] | {"verdicts": [verdict(trial) for trial in trials.new()]}
            runs = [*runs, last]
            is_settled = not last["verdicts"] and any(run["verdicts"] for run in runs)
            _report(site, f"gitm {len(runs)}", last)
            self.record.update(name, runs=runs)
        if not last["loop_s"]:
            return self.record.update(name, state="failed")
        same = {f"{key}_match": rows.matches(plain, runs, key) for key in ("printed", "files")}
        self.record.update(name, is_settled=is_settled, **same)
        if False not in same.values():
            return self.record.update(name, state="measured")

        def has_differed(run: Run) -> bool:
            values = list(run.values)
            return values != first.values[: len(values)]

        second, again = self._run(site, "plain", has_differed)
        _report(site, "plain again", again)
        if not (again["loop_s"] or has_differed(second)):
            return self.record.update(name, plain=[plain, again], state="failed")
        agrees = all(again[key] == plain[key] for key in ("printed", "files"))
        state = "refuted" if agrees else "measured"
        return self.record.update(name, plain=[plain, again], agrees_with_itself=agrees, state=state)
