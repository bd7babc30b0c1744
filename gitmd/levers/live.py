"""Levers that act inside the running program. Their code is in gitmd/injob, under the same names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from gitmd.injob.link import variable
from gitmd.levers.lever import Lever, Settings, Situation


@dataclass(frozen=True)
class LiveLever:
    name: str
    treats: frozenset[str]
    numerics: Literal["exact", "tolerant", "either"] = "exact"
    needs: str | None = None  # another lever, which the policy must not deny
    by_trial_only: bool = False

    def in_trials(self) -> Lever:
        def propose(job: Situation) -> list[Settings]:
            is_exact = self.numerics != "tolerant"
            return [{variable(self.name): "exact" if is_exact else "tolerant"}] if "torch" in job.libraries else []

        return Lever(
            name=self.name,
            treats=self.treats,
            variables=(variable(self.name),),
            propose=propose,
            applies_to="PyTorch on an NVIDIA GPU",
            vendor="nvidia",
            numerics="tolerant" if self.numerics == "tolerant" else "exact",
        )


_HOST = frozenset({"launch-bound", "host-bound", "sync-bound", "transfer-bound"})
# Graphs leave a job bound by its kernels, and cannot be traced safely, so levers for kernels follow them unasked.
_KERNELS = _HOST | {"compute-bound", "memory-bound"}

IN_JOB = {
    lever.name: lever
    for lever in (
        LiveLever("scans", frozenset({"serialized"})),
        LiveLever("reuse", frozenset({"serialized", "memory-bound"})),
        LiveLever("graphs", _HOST, "either"),
        LiveLever("loader", _HOST | {"serialized"}),
        LiveLever("staging", _KERNELS | {"serialized"}),
        LiveLever("fused-optimizer", _HOST, "tolerant"),
        LiveLever("tf32", _KERNELS, "tolerant", needs="graphs"),
        LiveLever("fused-attention", _KERNELS, "tolerant", needs="graphs"),
        LiveLever("bf16", _KERNELS, "tolerant", needs="graphs"),
        LiveLever("channels-last", _KERNELS, "tolerant", needs="graphs"),
        LiveLever("attention", frozenset({"compute-bound", "memory-bound"}), "tolerant", needs="graphs"),
        LiveLever("autotune", frozenset({"compute-bound", "memory-bound"}), "tolerant", by_trial_only=True),
    )
}
LIVE_LEVERS = {name: lever for name, lever in IN_JOB.items() if not lever.by_trial_only}


def among(settings: Mapping[str, str]) -> list[str]:
    """Those that these settings switch on."""
    return [name for name in IN_JOB if variable(name) in settings]
