"""gitmd's side of live levers: it orders them through the spool, and judges the samples that come back.

All of its state is in the spool and the ledger, so a restart loses no verdict.
"""

import contextlib
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from gitmd.diagnosis.result import Diagnosis
from gitmd.gate.evidence import Candidate, Conditions, Evidence
from gitmd.gate.verdict import assess
from gitmd.injob.shared import spool_link, spool_names
from gitmd.injob.shared.registry import LIVE_LEVERS
from gitmd.injob.shared.spool_names import NEIGHBOUR
from gitmd.injob.shared.statistics import MAX_CONFIRMATIONS
from gitmd.job.identify.launch_request import Launch
from gitmd.job.proofs import relatives, store_verdict
from gitmd.ledger.records import ANY_RANDOM, BARRED, REPLAYED, Kept, Run, Search, Trial
from gitmd.ledger.store import Ledger
from gitmd.levers import live
from gitmd.policy.model import Policy
from gitmd.trace import spool

MAX_VERDICTS = 256  # in one search
MAX_VERDICT_BYTES = 1 << 16
MIN_JOB_S = 5.0  # a shorter one cannot repay a lever's set-up
MAX_SEARCHES = 200  # of one shape and context, looked at for a launch
_UNDECIDED = ("skipped", "invalid")  # after these, another process of the job may still reach a verdict


def _tolerance(run: Run, name: str) -> float | None:
    return None if LIVE_LEVERS[name].numerics == "exact" else run.tolerance


def _any_random(run: Run, name: str) -> bool:
    return run.any_random and LIVE_LEVERS[name].may_redraw


def _proof(run: Run, name: str) -> str:
    """A live proof is on the job's own inputs, and depends on nothing of a policy but how far results may differ."""
    tolerance = _tolerance(run, name)
    return f"live:{name}" + ("" if tolerance is None else f":{tolerance:g}") + ANY_RANDOM * _any_random(run, name)


def _searches(ledger: Ledger, run: Run) -> list[Search]:
    found = ledger.find(Search, MAX_SEARCHES, shape=run.shape, context_id=run.context_id)
    return [search for search in found if search.proof.startswith("live:")]


def _order(folder: Path, kind: str, name: str, **terms: object) -> None:
    spool.put(folder, kind + name, json.dumps({key: value for key, value in terms.items() if value is not None}))


def _pairs(evidence: Evidence) -> list[tuple[float, float]]:
    return [(baseline.seconds, candidate.seconds) for baseline, candidate in evidence.pairs]


def _screen(ledger: Ledger, search: Search, **where: str) -> list[tuple[float, float]] | None:
    """The pairs of a promising screen whose run ended before the confirmation."""
    trial = ledger.latest(Trial, search=search.id, **where)
    evidence = Evidence(**trial.evidence) if trial and trial.stage == "screen" else None
    return _pairs(evidence) if evidence and assess(evidence, search.min_gain).promising else None


def _functions(ledger: Ledger, name: str, **where: str) -> list[str] | None:
    """The functions that `graphs` replayed in the latest trial that matches `where`."""
    trial = ledger.latest(Trial, **where) if name == "graphs" else None
    return trial.evidence.get("functions") if trial else None


def withdraw(folder: Path, levers: Sequence[str]) -> bool:
    """Returns whether any had been ordered."""
    found = False
    for name in levers:
        with contextlib.suppress(OSError):
            (folder / f"{spool_names.STAND_BY}{name}").unlink()
        for order in (spool_names.TRY, spool_names.USE):
            with contextlib.suppress(OSError):
                (folder / f"{order}{name}").unlink()
                found = True
    return found


def unproved(run: Run) -> list[str]:
    """The levers that the run did not start with."""
    return [name for name in LIVE_LEVERS if not os.path.lexists(f"{run.spool}/{spool_names.USE}{name}")]


def to_treat(diagnosis: Diagnosis) -> str | None:
    """The bottleneck for which to order levers. Samples show none in a program that replays graphs of its own."""
    return None if diagnosis.graphs and diagnosis.kernels is None else diagnosis.bottleneck


@dataclass
class Orders:
    """A run's live levers: those that it uses from the start, and those that a diagnosis may call for."""

    ledger: Ledger
    run: Run
    policy: Policy
    used: tuple[str, ...]
    open: tuple[str, ...]
    options: tuple[str, ...]  # the names of the options in its command
    inherited: dict[str, Kept] = field(default_factory=dict)  # by lever, its proof for a relative

    def resume(self, profiled: Run | None) -> bool:
        """Orders levers at launch, from an earlier diagnosis or the job's relatives. Returns whether there were any."""
        if profiled is None:
            return self.give(self._inherit())
        is_short = profiled.exit_status == 0 and (profiled.untuned_s or 0) < MIN_JOB_S
        return self.give(to_treat(profiled.profile) if profiled.profile and not is_short else None)

    def _inherit(self) -> str | None:
        """Takes over the relatives' winners, and returns their bottleneck. A job that has already tried those winners
        in vain gets a diagnosis of its own instead."""
        found = relatives.of(self.ledger, self.run, self.options) if self.open else relatives.Relatives()
        proofs = {name: _proof(self.run, name) for name in self.open}
        winners = {name: found.winners[proof] for name, proof in proofs.items() if proof in found.winners}
        if not self.used and winners and any(each.blocks or each.complete for each in _searches(self.ledger, self.run)):
            return None
        self.inherited = winners
        if winners:
            note = f"started with {', '.join(winners)}, which won for your other runs of this program"
            self.ledger.update(self.run, notes=tuple(dict.fromkeys((*self.run.notes, note))))
        return to_treat(found.profile) if found.profile and (winners or self.used) else None

    def _past(self, name: str, search: Search | None) -> dict[str, object]:
        """An order's fields from earlier runs: timings and functions to start from, and the number of failed tries."""
        screened = search and _screen(self.ledger, search)
        functions = search and _functions(self.ledger, name, search=search.id)
        winner = self.inherited.get(name)
        if winner and not screened and (trial := self.ledger.latest(Trial, id=winner.id)):
            screened, functions = _pairs(Evidence(**trial.evidence)), _functions(self.ledger, name, id=winner.id)
        attempts = (search.blocks if search else 0) + bool(self.inherited and not winner)
        return {"screened": screened, "functions": functions, "attempts": attempts or None}

    def give(self, bottleneck: str | None) -> bool:
        """Orders a trial of each open lever that treats the bottleneck or is named. Returns whether there was any."""
        run, policy, folder = self.run, self.policy, Path(self.run.spool or "")
        named = (*(policy.levers.allow or ()), *self.inherited)
        tried = [name for name in self.open if name in named or bottleneck in LIVE_LEVERS[name].treats]
        terms = {"min_gain": policy.min_gain, "budget_s": policy.budget and policy.budget.seconds}
        if policy.budget and policy.budget.share:
            terms["share"] = min(policy.budget.share, spool_link.Order().share)
        with self.ledger.transaction() if tried else contextlib.nullcontext():
            known = {search.proof: search for search in _searches(self.ledger, run)} if tried else {}
            for name in tried:
                where = {"uid": run.uid, "shape": run.shape, "context_id": run.context_id}
                if (search := known.get(proof := _proof(run, name))) is None:
                    self.ledger.add(Search.model_validate(where | {"proof": proof, "min_gain": policy.min_gain}))
                elif search.min_gain != policy.min_gain:
                    self.ledger.update(search, min_gain=policy.min_gain)
                if not (search and search.complete):
                    own = self._past(name, search) | _own_terms(policy, run, name)
                    _order(folder, spool_names.TRY, name, **terms, **own)
        return bool(tried)


def _permitted(policy: Policy, run: Run, name: str) -> bool:
    lever, levers = LIVE_LEVERS[name], policy.levers
    is_allowed = (
        levers.permits(name) and lever.needs not in levers.deny and (levers.live or name in (levers.allow or ()))
    )
    is_allowed &= not policy.limits_latency  # the live gate measures no latency
    return is_allowed and (lever.numerics != "tolerant" or _tolerance(run, name) is not None)


def _own_terms(policy: Policy, run: Run, name: str) -> dict[str, object]:
    is_graph = "graphs" in (name, LIVE_LEVERS[name].needs)
    keeps = is_graph and _permitted(policy, run, spool_link.KEEP_ACTIVATIONS)
    return {
        "tolerance": _tolerance(run, name),
        "keeps_activations": keeps or None,
        "any_random": _any_random(run, name) or None,
    }


def plan(ledger: Ledger, run: Run, launch: Launch, known: Sequence[Kept]) -> Orders | None:
    """Orders the proved levers. None if the run has nothing to use or try, and so needs no runtime."""
    if not (launch.does_own_work and launch.can_preload) or launch.is_on_amd or run.mode == "profile":
        return None
    policy, folder, used, still_open = launch.policy, Path(run.spool or ""), live.among(run.settings), []
    for name in used:  # proved by trial
        tolerance = math.inf if run.settings[spool_link.variable(name)] == "tolerant" else None
        _order(folder, spool_names.USE, name, tolerance=tolerance, speedup=run.speedup)
    proved = {kept.proof: kept for kept in reversed(known) if kept.context == run.context}
    searches = _searches(ledger, run) if run.mode != "replay" else []
    settled = {search.proof for search in searches if search.complete or search.blocks >= MAX_CONFIRMATIONS}
    bars = [kept for kept in known if kept.state == "revoked" or (kept.state in BARRED and kept.context == run.context)]
    failures = ((kept, kept.replays.failure) for kept in known if kept.replays and not kept.barred)
    bars += [kept for kept, failure in failures if failure and failure.is_repeated]  # until a run without it decides
    barred = {name for kept in bars for name in kept.levers}  # however it was proved, and at any tolerance
    for name in [name for name in LIVE_LEVERS if name not in used and _permitted(policy, run, name)]:
        kept = proved.get(_proof(run, name))
        if kept and kept.state in REPLAYED:
            used.append(name)
            past = {"speedup": kept.speedup, "functions": _functions(ledger, name, id=kept.id)}
            _order(folder, spool_names.USE, name, **_own_terms(policy, run, name), **past)
        elif run.mode != "replay" and _proof(run, name) not in settled and name not in barred:
            still_open.append(name)
            if LIVE_LEVERS[name].stands_by:
                _order(folder, spool_names.STAND_BY, name)
    orders = Orders(ledger, run, policy, tuple(used), tuple(still_open), launch.family.options)
    return orders if used or still_open else None


def reopen(ledger: Ledger, run: Run, fresh: bool) -> None:
    """For `gitm tune`. A live lever is proved only in a real run, so this lets the next one try it again."""
    for search in _searches(ledger, run):
        known = ledger.find(Kept, shape=run.shape, search=search.id)
        is_dropped = not search.complete and search.blocks >= MAX_CONFIRMATIONS
        if fresh or is_dropped or any(kept.state in ("quarantined", "revoked") for kept in known):
            ledger.update(search, complete=False, blocks=0)
            for kept in known:
                ledger.update(kept, state="superseded")
    for kept in ledger.find(Kept, shape=run.shape, state="revoked"):
        if not kept.settings:
            ledger.update(kept, state="superseded")


def _search(ledger: Ledger, run: Run, name: str) -> Search | None:
    return ledger.latest(Search, shape=run.shape, context_id=run.context_id, proof=_proof(run, name))


def _replayed(ledger: Ledger, run: Run, search: Search) -> list[Kept]:
    return [kept for kept in ledger.find(Kept, shape=run.shape, search=search.id) if kept.state in REPLAYED]


def _quarantine(ledger: Ledger, run: Run, name: str, search: Search | None) -> None:
    for kept in ledger.find(Kept, shape=run.shape):
        is_its = (search and kept.search == search.id) or (kept.id == run.kept and name in kept.levers)
        if is_its and kept.state in REPLAYED:
            ledger.update(kept, state="quarantined")
    ledger.spread_bars(run.shape)


def _judge(ledger: Ledger, run: Run, folder: Path, evidence: Evidence) -> None:
    name = next((name for name in LIVE_LEVERS if evidence.candidate == Candidate(levers=(name,))), "")
    if not name or not any(os.path.lexists(folder / f"{order}{name}") for order in (spool_names.TRY, spool_names.USE)):
        return
    search = _search(ledger, run, name)
    has_failed = evidence.refusal and evidence.refusal[0] in ("rolled-back", "failed")
    if has_failed:
        withdraw(folder, [name])  # from the job's other processes too
        _quarantine(ledger, run, name, search)
    if not search or ledger.count(Trial, search=search.id) >= MAX_VERDICTS:
        return
    last = ledger.latest(Trial, search=search.id)
    if search.complete and not has_failed and not (last and last.run == run.id and last.verdict in _UNDECIDED):
        return  # another process was first
    if _any_random(run, name):  # whatever it drew this time, a replay may draw otherwise
        evidence = evidence.model_copy(update={"identical": False})
    verdict = store_verdict.store(ledger, run, search, evidence, None, portable=True).verdict
    ledger.update(search, complete=verdict not in ("inconclusive", "oom"))
    if verdict == "not-faster":
        withdraw(folder, [name])


def _disturbed(evidence: Evidence) -> Evidence:
    """Marks every sample as disturbed, since gitmd knows that the GPU was shared, but not during which pairs."""
    unknown = dict.fromkeys(("others_cpus", "held_back_s", "power_limited"))
    conditions = Conditions(own_cpus=None, disturbed="another job was on the GPU", **unknown)
    pairs = tuple(tuple(each.model_copy(update={"conditions": conditions}) for each in pair) for pair in evidence.pairs)
    return evidence.model_copy(update={"pairs": pairs})


def collect(ledger: Ledger, run: Run) -> None:
    folder = run.spool_folder
    for path in spool.entries(folder, spool_names.VERDICT)[:MAX_VERDICTS]:
        with ledger.transaction(), contextlib.suppress(OSError, ValidationError):
            try:
                text = spool.read_regular(path, MAX_VERDICT_BYTES)
            finally:
                path.unlink()
            evidence = Evidence.model_validate_json(text)
            _judge(ledger, run, folder, _disturbed(evidence) if marked(run, NEIGHBOUR) else evidence)


def marked(run: Run, mark: str) -> bool:
    return bool(run.spool and spool.entries(Path(run.spool), mark))


def close(ledger: Ledger, run: Run, has_failed: bool, was_stopped: bool) -> tuple[list[Kept], list[str]]:
    """The proofs of the levers that a process showed to be on, and notes for the user."""
    collect(ledger, run)
    marks, applied, notes = {path.name for path in spool.entries(run.spool_folder, "")}, [], []
    # Trying has a cost, which a short job never earns back; and a job that calls no lever needs no runtime.
    attempt = spool_names.BEGAN if any(mark.startswith(spool_names.BEGAN) for mark in marks) else spool_names.TRY
    # In a short job, the proof of one lever leaves too little time for the next.
    has_proved_one = any({spool_names.BEGAN + name, spool_names.ON + name} <= marks for name in LIVE_LEVERS)
    is_excused = was_stopped or has_proved_one
    for name in LIVE_LEVERS:
        search = _search(ledger, run, name) if marks & {attempt + name, spool_names.ON + name} else None
        if search and spool_names.ON + name in marks:
            applied += _replayed(ledger, run, search)[:1]
        elif search and not search.complete and has_failed and attempt == spool_names.BEGAN:
            if ledger.update(search, blocks=search.blocks + MAX_CONFIRMATIONS - 1).blocks >= MAX_CONFIRMATIONS:
                notes.append(f"the job failed before {name} had a verdict, so it is not tried again until `gitm tune`")
        elif search and not (search.complete or is_excused or _screen(ledger, search, run=run.id)):
            ledger.update(search, blocks=search.blocks + 1)
    if spool_names.UNSUPPORTED in marks:
        notes.append("live levers were off: they need PyTorch 2.6 or later, built for CUDA")
    elif any(mark.startswith(spool_names.UNTESTED) for mark in marks):
        notes.append("live levers were off: their first test on this PyTorch, which takes 1 GiB, did not finish")
    return applied, notes
