"""gitmd's side of live levers: it orders them through the spool, and judges the samples that come back.

All of its state is in the spool and the ledger, so a restart loses no verdict.
"""

import contextlib
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from gitmd.gate.evidence import Candidate, Evidence, assess
from gitmd.injob import link, runtime
from gitmd.injob.statistics import MAX_CONFIRMATIONS
from gitmd.job import verdicts
from gitmd.job.arrival import Arrival
from gitmd.ledger.records import REPLAYED, Kept, Run, Search, Trial
from gitmd.ledger.store import Ledger
from gitmd.levers import live
from gitmd.levers.live import LIVE_LEVERS
from gitmd.policy.model import Policy
from gitmd.trace import spool

MAX_VERDICTS = 256  # in one search
MAX_VERDICT_BYTES = 1 << 16
MAX_SEARCHES = 200  # of one shape and context, looked at for a launch


def _tolerance(run: Run, name: str) -> float | None:
    return None if LIVE_LEVERS[name].numerics == "exact" else run.tolerance


def _proof(run: Run, name: str) -> str:
    """A live proof is on the job's own inputs, and depends on nothing of a policy but its tolerance."""
    tolerance = _tolerance(run, name)
    return f"live:{name}" + ("" if tolerance is None else f":{tolerance:g}")


def _searches(ledger: Ledger, run: Run) -> list[Search]:
    found = ledger.find(Search, MAX_SEARCHES, shape=run.shape, context_id=run.context_id)
    return [search for search in found if search.proof.startswith("live:")]


def _order(folder: Path, kind: str, name: str, **terms: object) -> None:
    spool.put(folder, kind + name, json.dumps({key: value for key, value in terms.items() if value is not None}))


def withdraw(folder: Path, levers: Sequence[str]) -> None:
    for name in levers:
        for order in (link.TRY, link.USE):
            with contextlib.suppress(OSError):
                (folder / f"{order}{name}").unlink()


@dataclass(frozen=True)
class Orders:
    """A run's live levers: those that it uses from the start, and those that a diagnosis may call for."""

    ledger: Ledger
    run: Run
    policy: Policy
    used: tuple[str, ...]
    open: tuple[str, ...]

    def _screened(self, search: Search) -> list[tuple[float, float]] | None:
        """An earlier run's promising screen, if that run ended before the confirmation."""
        trial = self.ledger.latest(Trial, search=search.id)
        evidence = Evidence(**trial.evidence) if trial and trial.stage == "screen" else None
        if evidence and assess(evidence, search.min_gain).promising:
            return [(baseline.seconds, candidate.seconds) for baseline, candidate in evidence.pairs]
        return None

    def give(self, bottleneck: str | None) -> bool:
        """Orders what there is reason to; returns whether there was any."""
        run, policy, folder = self.run, self.policy, Path(self.run.spool or "")
        named = policy.levers.allow or ()
        tried = [name for name in self.open if name in named or bottleneck in LIVE_LEVERS[name].treats]
        terms = {"min_gain": policy.min_gain, "budget_s": policy.budget and policy.budget.seconds}
        with self.ledger.transaction() if tried else contextlib.nullcontext():
            known = {search.proof: search for search in _searches(self.ledger, run)} if tried else {}
            for name in tried:
                where = {"uid": run.uid, "shape": run.shape, "context_id": run.context_id}
                if (search := known.get(proof := _proof(run, name))) is None:
                    self.ledger.add(Search.model_validate(where | {"proof": proof, "min_gain": policy.min_gain}))
                elif search.min_gain != policy.min_gain:
                    self.ledger.update(search, min_gain=policy.min_gain)
                if not (search and search.complete):
                    screened = search and self._screened(search)
                    _order(folder, link.TRY, name, **terms, tolerance=_tolerance(run, name), screened=screened)
        return bool(tried)


def _permitted(policy: Policy, run: Run, name: str) -> bool:
    lever, levers = LIVE_LEVERS[name], policy.levers
    is_allowed = (
        levers.permits(name) and lever.needs not in levers.deny and (levers.live or name in (levers.allow or ()))
    )
    return is_allowed and (lever.numerics != "tolerant" or _tolerance(run, name) is not None)


def plan(ledger: Ledger, run: Run, arrival: Arrival, known: Sequence[Kept]) -> Orders | None:
    """Orders the proved levers. None if the run has nothing to use or try, and so needs no runtime."""
    if not arrival.can_preload or run.door == "batch" or arrival.workload.is_chore or run.mode == "profile":
        return None
    policy, folder, used, still_open = arrival.policy, Path(run.spool or ""), live.among(run.settings), []
    for name in used:  # proved by trial
        tolerance = math.inf if run.settings[link.variable(name)] == "tolerant" else None
        _order(folder, link.USE, name, tolerance=tolerance, speedup=run.speedup)
    proved = {kept.proof: kept for kept in reversed(known) if kept.context == run.context}
    searches = _searches(ledger, run) if run.mode != "replay" else []
    settled = {search.proof for search in searches if search.complete or search.blocks >= MAX_CONFIRMATIONS}
    for name in [name for name in LIVE_LEVERS if name not in used and _permitted(policy, run, name)]:
        kept = proved.get(_proof(run, name))
        if kept and kept.state in REPLAYED:
            used.append(name)
            _order(folder, link.USE, name, tolerance=_tolerance(run, name), speedup=kept.speedup)
        elif run.mode != "replay" and _proof(run, name) not in settled:
            still_open.append(name)
    return Orders(ledger, run, policy, tuple(used), tuple(still_open)) if used or still_open else None


def reopen(ledger: Ledger, run: Run, fresh: bool) -> None:
    """A live lever is proved in a real run, so `gitm tune` can only clear the way for that."""
    for search in _searches(ledger, run):
        known = ledger.find(Kept, shape=run.shape, search=search.id)
        if fresh or any(kept.state in ("quarantined", "revoked") for kept in known):
            ledger.update(search, complete=False, blocks=0)
            for kept in known:
                ledger.update(kept, state="superseded")


def _search(ledger: Ledger, run: Run, name: str) -> Search | None:
    return ledger.latest(Search, shape=run.shape, context_id=run.context_id, proof=_proof(run, name))


def _replayed(ledger: Ledger, run: Run, search: Search) -> list[Kept]:
    return [kept for kept in ledger.find(Kept, shape=run.shape, search=search.id) if kept.state in REPLAYED]


def _judge(ledger: Ledger, run: Run, folder: Path, evidence: Evidence) -> None:
    name = next((name for name in LIVE_LEVERS if evidence.candidate == Candidate(levers=(name,))), "")
    is_ordered = any(os.path.lexists(folder / f"{order}{name}") for order in (link.TRY, link.USE))
    search = _search(ledger, run, name) if is_ordered else None
    if not search:
        return
    if evidence.refusal and evidence.refusal[0] in ("rolled-back", "failed"):
        withdraw(folder, [name])  # from the job's other processes too
        for kept in _replayed(ledger, run, search):
            ledger.update(kept, state="quarantined")
    elif search.complete or ledger.count(Trial, search=search.id) >= MAX_VERDICTS:
        return  # another process was first
    judged = verdicts.store(ledger, run, search, evidence, None, portable=True)
    if judged.verdict != "inconclusive":
        ledger.update(search, complete=True)


def collect(ledger: Ledger, run: Run) -> None:
    folder = Path(run.spool or "/nonexistent")
    for path in spool.entries(folder, link.VERDICT)[:MAX_VERDICTS]:
        with ledger.transaction(), contextlib.suppress(OSError, ValidationError):
            text = spool.read_regular(path, MAX_VERDICT_BYTES)
            path.unlink()
            _judge(ledger, run, folder, Evidence.model_validate_json(text))


def close(ledger: Ledger, run: Run) -> tuple[list[Kept], list[str]]:
    """The proofs of the levers that a process showed to be on, and notes for the user."""
    collect(ledger, run)
    marks, applied = {path.name for path in spool.entries(Path(run.spool or "/nonexistent"), "")}, []
    for name in LIVE_LEVERS:
        search = _search(ledger, run, name) if marks & {link.BEGAN + name, link.ON + name} else None
        if search and link.BEGAN + name in marks and not search.complete:
            ledger.update(search, blocks=search.blocks + 1)  # trying has a cost, which a short job never earns back
        if search and link.ON + name in marks:
            applied += _replayed(ledger, run, search)[:1]
    known = f"{runtime.KNOWN_TORCH[0]} to {runtime.KNOWN_TORCH[-1]}"
    return applied, [f"live levers were off: they know only PyTorch {known} for CUDA"] * (runtime.UNSUPPORTED in marks)
