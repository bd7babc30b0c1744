"""Screens each candidate, combines the clear winners, and confirms the best. Verdicts are stored as they come."""

import math
from collections.abc import Callable, Sequence

from gitmd.gate.evidence import Candidate, Evidence, assess
from gitmd.gate.pairs import Gate
from gitmd.injob.statistics import MAX_CONFIRMATIONS
from gitmd.tuning.candidates import Choice

MAX_CENSUSES = 2


def _combination(ranked: Sequence[Evidence], min_gain: float) -> Candidate | None:
    """Only candidates that are clearly faster alone, so that none rides in on another's gain."""
    levers, settings = list[str](), dict[str, str]()
    for evidence in ranked:
        candidate, gain = evidence.candidate, evidence.gain
        is_new = not settings.keys() & candidate.settings.keys() and len(candidate.levers) == 1
        if gain and gain.bound(0.005) > math.log1p(min_gain) and is_new:
            levers += candidate.levers
            settings |= candidate.settings
    return Candidate(levers=tuple(sorted(levers)), settings=settings) if len(levers) > 1 else None


def search(
    gate: Gate,
    choices: Sequence[Choice],
    earlier: Sequence[Evidence],
    min_gain: float,
    job_s: float | None,
    store: Callable[[Evidence], None],
) -> Evidence | None:
    """The winner's confirmation, if there is one. `earlier` is what this search has stored, oldest first."""
    known = {evidence.candidate.key: evidence for evidence in earlier if evidence.stage != "untried"}

    confirmed = [evidence for evidence in earlier if evidence.stage == "confirm" and not evidence.census]

    def learn(evidence: Evidence) -> None:
        store(evidence)
        known[evidence.candidate.key] = evidence

    def ranked() -> list[Evidence]:
        """Each further lever has to earn its place."""
        promising = [evidence for evidence in known.values() if assess(evidence, min_gain).promising]
        return sorted(promising, key=lambda e: len(e.candidate.levers) * min_gain - (e.gain.mean if e.gain else 0))

    for candidate, obstacle in choices:
        if candidate.key not in known:
            skipped = Evidence(candidate=candidate, stage="screen", refusal=("skipped", obstacle or ""))
            learn(skipped if obstacle else gate.screen(candidate))
    if (combined := _combination(ranked(), min_gain)) and combined.key not in known:
        learn(gate.screen(combined))

    while True:
        winner = next((e for e in confirmed if assess(e, min_gain, job_s).verdict == "kept"), None)
        if winner:
            return winner
        if len(confirmed) >= MAX_CONFIRMATIONS or not ranked():
            break
        confirmed.append(gate.confirm(ranked()[0]))
        learn(confirmed[-1])

    unresolved = [evidence for evidence in known.values() if assess(evidence, min_gain).verdict == "inconclusive"]
    for evidence in sorted(unresolved, key=lambda e: -(e.gain.mean if e.gain else 0))[:MAX_CENSUSES]:
        if not evidence.census and (counted := gate.census(evidence)):
            learn(counted)
    return None
