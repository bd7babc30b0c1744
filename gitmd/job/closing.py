"""A run's end: its status, its gain, and the blame if it failed."""

import collections
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from gitmd.job import decide, live, spools
from gitmd.job.caller import Caller
from gitmd.job.credit import credit
from gitmd.job.observer import Observer
from gitmd.ledger.records import REPLAYED, Allocation, Kept, Run, Trial
from gitmd.ledger.store import Ledger
from gitmd.telemetry.devices import Telemetry

_ASKED_TO_STOP = {128 + signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGHUP}


class Closer:
    def __init__(self, ledger: Ledger, telemetry: Telemetry, caches: Path, on_close: Callable[[str], object]) -> None:
        self._ledger, self._caches, self._on_close = ledger, f"{caches}/", on_close
        self._closing: dict[str, threading.Lock] = {}
        self.observer = Observer(ledger, telemetry, self.close)
        self.totals = collections.defaultdict[str, float](float)  # since this process started

    def close_allocation(self, job_id: str, uid: int) -> None:
        runs = self._ledger.find(Run, job_id=job_id, uid=uid)
        for run in runs:
            self.close(run.id)
        with self._ledger.transaction():
            allocation = self._ledger.latest(Allocation, id=job_id)
            if allocation and runs:
                self._ledger.update(allocation, ended=time.time())
            elif allocation:
                self._ledger.remove(allocation)  # it never opted in

    def close(self, identifier: str, wait_status: int | None = None, caller: Caller | None = None) -> Run | None:
        """Ends a run, once. Without a wait status, the process's own report is used, if it left one."""
        with self._closing.setdefault(identifier, threading.Lock()):
            try:
                run = self._ledger.latest(Run, id=identifier)
                if not run or (caller and not caller.is_admin and caller.uid != run.uid):
                    return None
                self._on_close(identifier)
                return run if run.ended else self._close(run, wait_status)
            finally:
                self._closing.pop(identifier, None)

    def _close(self, run: Run, wait_status: int | None) -> Run:
        ledger, ended, folder = self._ledger, time.time(), Path(run.spool or "/nonexistent")
        status, killer, applied = None, None, spools.applied(folder, run.settings)
        if wait_status is None:
            status = spools.exit_status(folder)
        else:
            killer = os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else None
            status = 128 + killer if killer else os.WEXITSTATUS(wait_status)
        proofs, notes = live.close(ledger, run, bool(status) and status not in _ASKED_TO_STOP)
        # As if a live lever had been on throughout, so `untuned_s` errs on the long side: the safe one for a budget.
        speedup, tuning_s = math.prod((run.speedup or 1.0, *(kept.speedup for kept in proofs))), run.tuning_s
        gained: dict[str, object] = {"notes": (*run.notes, *notes)}
        gained |= {"live": tuple(kept.id for kept in proofs), "speedup": speedup} if proofs else {}
        steps = []
        if run.door == "batch":
            steps = [r for r in ledger.find(Run, job_id=run.job_id, uid=run.uid) if r.started > run.started]
            for child in (step for step in steps if step.parent == run.id):
                self._judge_unreported(self.close(child.id) or child, status)
            speedup, tuning_s = max([1.0, *(step.speedup or 1 for step in steps)]), sum(s.tuning_s for s in steps)
        untuned_s = None if run.door == "tune" else max(0.0, ended - run.started - tuning_s) * speedup
        usage, traced, excuse = self.observer.finish(run)
        closed = {"ended": ended, "untuned_s": untuned_s, "exit_status": status, "signal": killer}
        done = run.model_copy(update=closed | {"applied": applied, "telemetry": usage})
        # A script's time is its steps'.
        earned = credit(done, self._effective(run), proofs) if run.context.gpus and not steps else {}
        with ledger.transaction():
            run = (ledger.latest(Run, id=run.id) if traced else None) or run
            gained |= {"applied": applied, "telemetry": usage, "spool": None, "profile": run.profile or excuse}
            run = ledger.update(run, **closed, **gained, **earned)
            self.totals["replayed" if run.kept or run.live else "unchanged"] += 1
            for name in ("gpu_s", "saved_gpu_s", "tuning_gpu_s"):
                self.totals[name] += earned.get(name, 0)
            return self._quarantine(run) if status and status not in _ASKED_TO_STOP else run

    def _effective(self, run: Run) -> Kept | None:
        """The run's start-up settings, unless they name a cache that was still empty on this node."""
        kept = self._ledger.latest(Kept, id=run.kept) if run.kept else None
        if not kept or not any(value.startswith(self._caches) for value in kept.settings.values()):
            return kept
        if self._ledger.latest(Run, shape=run.shape, node=run.node, kept=kept.id, exit_status=0):
            return kept
        trial = self._ledger.latest(Trial, id=kept.id)
        return kept if trial and self._ledger.latest(Run, id=trial.run, node=run.node) else None

    def _judge_unreported(self, child: Run, script_status: int | None) -> None:
        """A Python under the preload library that left no status died of a signal. That counts against its
        settings unless the script was told to stop as well."""
        undisturbed = script_status is not None and script_status not in _ASKED_TO_STOP
        if child.exit_status is None and undisturbed and (script_status or any(child.applied.values())):
            self._quarantine(child)

    def _quarantine(self, run: Run) -> Run:
        with self._ledger.transaction():
            known = self._ledger.find(Kept, shape=run.shape) if run.kept or run.live else []
            used = [kept for kept in known if kept.id in run.live]
            blamed = [
                self._ledger.update(kept, state="quarantined")
                for kept in known
                if kept.state in REPLAYED
                if (run.kept and kept.settings == run.settings)
                or any((kept.proof, kept.context) == (each.proof, each.context) for each in used)
            ]
            if not blamed:
                return run
            names = ", ".join(dict.fromkeys(name for kept in blamed for name in kept.levers))
            note = f"the job failed or was killed, so {names} is not replayed until {decide.AGAIN} verifies it"
            return self._ledger.update(run, notes=(*run.notes, note))
