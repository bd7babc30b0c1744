"""A job's life on one node, from the allocation's start to its end."""

import dataclasses
import math
import os
import secrets
import signal
import socket
import tempfile
import threading
import time
from pathlib import Path

from gitmd.diagnosis.result import Diagnosis
from gitmd.job import arrival as arrivals
from gitmd.job import decide, install, live, spools
from gitmd.job.arrival import Arrival, Ask
from gitmd.job.observer import Observer, store_profile
from gitmd.job.wire import Message, WireError, field, run_id
from gitmd.ledger.records import Allocation, Kept, Run, Search, Shape
from gitmd.ledger.store import Ledger
from gitmd.levers import lever, pool
from gitmd.levers.live import IN_JOB
from gitmd.shape import command
from gitmd.shape.identity import Hasher
from gitmd.telemetry.devices import Telemetry

MAX_KEPT = 50  # of one shape, looked at for a launch
_ASKED_TO_STOP = {128 + signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGHUP}


@dataclasses.dataclass(frozen=True)
class Caller:
    uid: int
    pid: int

    @property
    def is_admin(self) -> bool:
        return self.uid in (0, os.getuid())


def _key(path: Path) -> bytes:
    if not path.exists():
        with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
            draft.write(secrets.token_bytes(32))
            draft.flush()
            os.fsync(draft.fileno())
            try:
                os.link(draft.name, path)
            except FileExistsError:
                return path.read_bytes()
    return path.read_bytes()


class Node:
    def __init__(self, state_dir: Path, ledger: Ledger, telemetry: Telemetry, shared: bool) -> None:
        """`shared`: other users' jobs come here, and must reach their spools and caches."""
        self.ledger, self.telemetry = ledger, telemetry
        self._spools, self._caches = state_dir / "spool", state_dir / "cache"
        for folder, mode in ((self._spools, 0o711), (self._caches, 0o1733)):
            folder.mkdir(exist_ok=True)
            folder.chmod(mode if shared else 0o700)
        self._hasher = Hasher(_key(state_dir / "key"))
        self._observer = Observer(ledger, telemetry, self.close)
        self._closing: dict[str, threading.Lock] = {}
        self.tuning: dict[str, Arrival] = {}  # by run, while its trials are under way

    def stop(self) -> None:
        self._observer.stop()
        self.ledger.close()

    def user_folder(self, uid: int) -> Path:
        return self._caches / str(uid)

    def open_allocation(self, allocation: Allocation) -> None:
        with self.ledger.transaction():
            self.ledger.remove(allocation)  # a requeued job keeps its id
            self.ledger.add(allocation)

    def close_allocation(self, job_id: str, uid: int) -> None:
        runs = self.ledger.find(Run, job_id=job_id, uid=uid)
        for run in runs:
            self.close(run.id)
        with self.ledger.transaction():
            allocation = self.ledger.latest(Allocation, id=job_id)
            if allocation and runs:
                self.ledger.update(allocation, ended=time.time())
            elif allocation:
                self.ledger.remove(allocation)  # it never opted in

    def start(self, caller: Caller, request: Message, ask: Ask) -> Message:
        """Called again for the same run by each task, by the launcher, and after trials."""
        arrival = arrivals.receive(request, ask, caller.uid, self._hasher, self.telemetry.gpus)
        if arrival.door == "python" and arrival.workload.is_chore:
            return {}
        shape = arrival.family.id
        owner = self.ledger.latest(Allocation, id=arrival.job_id, ended=None) if arrival.job_id else None
        search = self.ledger.latest(Search, shape=shape, context_id=arrival.context_id, proof=arrival.proof)
        known = self.ledger.find(Kept, MAX_KEPT, shape=shape)
        if owner and owner.uid != caller.uid:
            raise WireError(f"job {arrival.job_id} belongs to another user")

        tunes, no_trials = decide.wants_trials(arrival, search)
        kept, no_replay = decide.replay(arrival, known, search is not None)
        folder = str(self.user_folder(caller.uid))
        needs_folder = tunes or (kept and any(folder in value for value in kept.settings.values()))
        if needs_folder and field(ask(private=[folder]), "private") != "1":
            tunes, kept, no_trials = False, None, f"no trials or caches: {folder} is not yours alone"
        defers = arrival.stage == "shim" and (tunes or bool(kept and lever.arguments(kept.settings)))
        if tunes or defers or arrival.door == "tune":
            kept = no_replay = None
        run = self._record(caller, arrival, kept, [note for note in (no_trials, no_replay) if note])

        ticket = {f"GITM_RUN_{key.upper()}": field(request, key) for key in ("socket", "timeout_ms", "mode", "policy")}
        if defers:
            ticket |= {"GITM_RUN_TOKEN": arrival.token, "GITM_RUN_DOOR": arrival.door}
            return {"launcher": [install.LAUNCHER], "own": _assignments(ticket)}
        if tunes:
            self.tuning[run.id] = arrival
            return {"tuner": install.python_command("gitmd.job.tuner")}
        self.tuning.pop(run.id, None)
        return {} if arrival.door == "tune" else self._bind(caller, arrival, run, ticket, known)

    def _record(self, caller: Caller, arrival: Arrival, kept: Kept | None, notes: list[str]) -> Run:
        family = arrival.family
        decided = {
            "shape": family.id,
            "entry": family.entry,
            "context": arrival.context,
            "context_id": arrival.context_id,
            "kept": kept.id if kept else None,
            "settings": kept.settings if kept else {},
            "speedup": kept.speedup if kept else None,
        }
        with self.ledger.transaction():
            if not kept and not self.ledger.latest(Shape, id=family.id):
                name, options = arrival.policy.name, family.options
                self.ledger.add(Shape(id=family.id, uid=caller.uid, policy=name, entry=family.entry, options=options))
            if run := self.ledger.latest(Run, id=run_id(arrival.token)):
                if run.uid != caller.uid or run.ended:
                    raise WireError("this token is spent")
                tuning_s = time.time() - run.started if arrival.stage == "tuned" else run.tuning_s
                return self.ledger.update(
                    run, **decided, tuning_s=tuning_s, notes=tuple(dict.fromkeys((*run.notes, *notes)))
                )
            run = Run(
                id=run_id(arrival.token),
                uid=caller.uid,
                node=socket.gethostname(),
                job_id=arrival.job_id,
                step=arrival.step,
                parent=run_id(arrival.parent) if arrival.parent else None,
                door=arrival.door,
                mode=arrival.mode,
                proof=arrival.proof,
                tolerance=arrival.policy.live_tolerance,
                model=arrival.policy.model,
                spool=str(spools.create(self._spools, caller.uid)),
                notes=tuple(notes),
                **decided,  # type: ignore[arg-type]
            )
            self.ledger.add(run)
            return run

    def _bind(self, caller: Caller, arrival: Arrival, run: Run, ticket: dict[str, str], known: list[Kept]) -> Message:
        """The answer that puts the run's settings, the collector and the bootstrap in place."""
        variables, lists, own = lever.variables(run.settings), dict[str, str](), {"GITM_SPOOL": run.spool or ""}
        injects = arrival.mode != "replay" and "CUDA_INJECTION64_PATH" not in arrival.variables
        if injects:
            variables["CUDA_INJECTION64_PATH"] = install.COLLECTOR
        elif arrival.mode != "replay":
            why = Diagnosis.unknown("Not traced: CUDA_INJECTION64_PATH already names another tool.")
            store_profile(self.ledger, run.id, why, None)
        profiled = self.ledger.profiled(run.shape, run.context_id) if arrival.mode in ("on", "tune") else None
        orders = live.plan(self.ledger, run, arrival, known)
        windows = injects and decide.wants_windows(run, profiled) and not (orders and orders.used)
        tries = orders and orders.resume(profiled)
        orders = orders if orders and (orders.used or tries or windows) else None
        windows = windows and not (tries and profiled)  # levers may replay graphs
        if orders:
            own |= {"GITM_RUN_LIVE": "on", "GITM_RUN_BOOTSTRAP": install.BOOTSTRAP}
        if arrival.can_preload and (run.settings or orders or arrival.door in ("batch", "python")):
            lists["LD_PRELOAD"] = pool.preloads(install.PRELOAD, run.settings)
        if arrival.door == "batch":
            own |= ticket | {"GITM_RUN_PARENT": arrival.token, "GITM_RUN_DOOR": "python"}
            own |= {"GITM_RUN_LAUNCHER": install.LAUNCHER, "GITM_RUN_BOOTSTRAP": install.BOOTSTRAP}

        pid = caller.pid if arrival.door == "python" else 0
        self._observer.watch(run, [gpu.uuid for gpu in arrival.gpus], windows, pid, orders)
        answer = {"set": _assignments(variables), "prepend": _assignments(lists), "own": _assignments(own)}
        if arguments := lever.arguments(run.settings):
            answer["arg"] = command.with_arguments(arrival.argv, arguments) or []
        return answer

    def revoke(self, caller: Caller, identifier: str) -> list[Kept]:
        """What was kept under this id or shape. Running jobs lose its live levers at once."""
        mine = {} if caller.is_admin else {"uid": caller.uid}
        with self.ledger.transaction():
            found = [k for key in ("id", "shape") for k in self.ledger.find(Kept, None, **{key: identifier}, **mine)]
            revoked = [self.ledger.update(kept, state="revoked") for kept in found if kept.state == "verified"]
            for kept in revoked:
                for run in self.ledger.find(Run, shape=kept.shape, ended=None):
                    if run.spool and run.context == kept.context:
                        live.withdraw(Path(run.spool), [name for name in kept.levers if name in IN_JOB])
        if not revoked:
            raise WireError(f"nothing of yours is verified under {identifier}")
        return revoked

    def close(self, identifier: str, wait_status: int | None = None, caller: Caller | None = None) -> Run | None:
        """Ends a run, once. Without a wait status, the process's own report is used, if it left one."""
        with self._closing.setdefault(identifier, threading.Lock()):
            try:
                run = self.ledger.latest(Run, id=identifier)
                if not run or (caller and not caller.is_admin and caller.uid != run.uid):
                    return None
                self.tuning.pop(identifier, None)
                return run if run.ended else self._close(run, wait_status)
            finally:
                self._closing.pop(identifier, None)

    def _close(self, run: Run, wait_status: int | None) -> Run:
        ended, folder = time.time(), Path(run.spool or "/nonexistent")
        status, killer, applied = None, None, spools.applied(folder, run.settings)
        if wait_status is None:
            status = spools.exit_status(folder)
        else:
            killer = os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else None
            status = 128 + killer if killer else os.WEXITSTATUS(wait_status)
        proofs, notes = live.close(self.ledger, run, bool(status) and status not in _ASKED_TO_STOP)
        # As if a live lever had been on throughout, so `untuned_s` errs on the long side: the safe one for a budget.
        speedup, tuning_s = math.prod((run.speedup or 1.0, *(kept.speedup for kept in proofs))), run.tuning_s
        gained: dict[str, object] = {"notes": (*run.notes, *notes)}
        gained |= {"live": tuple(kept.id for kept in proofs), "speedup": speedup} if proofs else {}
        if run.door == "batch":
            steps = [r for r in self.ledger.find(Run, job_id=run.job_id, uid=run.uid) if r.started > run.started]
            for child in (step for step in steps if step.parent == run.id):
                self._judge_unreported(self.close(child.id) or child, status)
            speedup, tuning_s = max([1.0, *(step.speedup or 1 for step in steps)]), sum(s.tuning_s for s in steps)
        untuned_s = None if run.door == "tune" else max(0.0, ended - run.started - tuning_s) * speedup
        closed = {"ended": ended, "untuned_s": untuned_s, "exit_status": status, "signal": killer, "applied": applied}
        usage, traced, excuse = self._observer.finish(run)
        with self.ledger.transaction():
            run = (self.ledger.latest(Run, id=run.id) if traced else None) or run
            run = self.ledger.update(
                run, **closed, **gained, telemetry=usage, spool=None, profile=run.profile or excuse
            )
            return self._quarantine(run) if status and status not in _ASKED_TO_STOP else run

    def _judge_unreported(self, child: Run, script_status: int | None) -> None:
        """A Python under the preload library that left no status died of a signal. That counts against its
        settings unless the script was told to stop as well."""
        undisturbed = script_status is not None and script_status not in _ASKED_TO_STOP
        if child.exit_status is None and undisturbed and (script_status or any(child.applied.values())):
            self._quarantine(child)

    def _quarantine(self, run: Run) -> Run:
        with self.ledger.transaction():
            verified = self.ledger.find(Kept, shape=run.shape, state="verified") if run.kept or run.live else []
            blamed = [
                self.ledger.update(kept, state="quarantined")
                for kept in verified
                if kept.id in run.live or (run.kept and kept.settings == run.settings)
            ]
            if not blamed:
                return run
            names = ", ".join(dict.fromkeys(name for kept in blamed for name in kept.levers))
            note = f"the job failed or was killed, so {names} is not replayed until {decide.AGAIN} verifies it"
            return self.ledger.update(run, notes=(*run.notes, note))


def _assignments(variables: dict[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in variables.items()]
