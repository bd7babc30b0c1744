"""What a finished run adds to the savings. When in doubt, it adds its cost and no gain."""

import math
from collections.abc import Sequence
from typing import Any

from gitmd.ledger.records import Kept, Run


def credit(run: Run, at_start: Kept | None, live: Sequence[Kept]) -> dict[str, Any]:
    """Fields for `run`, which has ended. Each proof counts at the lower end of its interval."""
    whole_s, gpus = max(0.0, (run.ended or run.started) - run.started), run.context.gpus * run.context.gpu_share
    never_began = run.door == "tune" or (run.search is not None and not run.tuning_s)
    tuning_s = whole_s if never_began else min(run.tuning_s, whole_s)
    took = at_start and run.applied and all(run.applied.values())
    proofs = [at_start] if at_start and took else []
    proofs += [kept for kept in live if kept.started < run.started]  # one proved on the way was on for an unknown part
    proofs = proofs if run.exit_status == 0 else []
    speedup = math.prod(max(1.0, kept.interval[0]) for kept in proofs)
    watts = [None if usage.get("shared_samples") else usage.get("mean_power_w") for usage in run.telemetry.values()]
    return {
        "basis": ",".join(sorted(kept.id for kept in proofs)),
        "gpu_s": whole_s * gpus,
        "saved_gpu_s": (whole_s - tuning_s) * (speedup - 1) * gpus,
        "tuning_gpu_s": tuning_s * gpus,
        "gpu_power_w": sum(filter(None, watts)) / len(watts) if watts and None not in watts else None,
    }
