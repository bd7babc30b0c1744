"""A diagnosis without a trace, from the GPU's utilization and from samples of the job's main thread. It is coarse."""

import statistics
from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, Field

from gitmd.diagnosis.result import Bottleneck, Diagnosis
from gitmd.telemetry.devices import Reading

BUSY_PERCENT = 80  # below it, the GPU waits for the host
MEMORY_PERCENT = 60
MUCH = 0.4  # of the main thread's samples
NO_ANSWER = "nothing shows that it has no CUDA graphs, profiler or kernel that waits for the host"

Share = Annotated[float, Field(ge=0, le=1)]


class Inspection(BaseModel):
    """What a PyTorch process says of itself before a window."""

    hazard: Annotated[str, Field(max_length=200)] | None  # why it must not be traced
    graphs: bool
    loading_share: Share | None = None
    pytorch_share: Share | None = None


def _waiting(inspection: Inspection | None) -> tuple[Bottleneck, str]:
    if not inspection or inspection.loading_share is None or inspection.pytorch_share is None:
        return "host-bound", "and waits for the host's work, launches or synchronizations"
    if inspection.loading_share >= MUCH:
        return "host-bound", f"and the program spends {inspection.loading_share:.0%} of it loading data"
    kind: Bottleneck = "launch-bound" if inspection.pytorch_share >= MUCH else "host-bound"
    return kind, f"and the program spends {inspection.pytorch_share:.0%} of it inside PyTorch"


def diagnose(readings: Sequence[Reading], inspection: Inspection | None, why: str) -> Diagnosis:
    """`readings` are the job's own, of the last moments. `why`: the reason for which there is no trace."""
    untraced = f"Not traced, as {why}; --gitm=profile traces it."
    busy = [each.busy_percent for each in readings if each.busy_percent is not None]
    if not busy:
        return Diagnosis.unknown(f"The GPU's utilization is unknown, or not this job's alone. {untraced}")
    percent, memory = statistics.fmean(busy), statistics.fmean(each.memory_busy_percent or 0 for each in readings)
    if percent < BUSY_PERCENT:
        bottleneck, more = _waiting(inspection)
    else:
        bottleneck = "memory-bound" if memory >= MEMORY_PERCENT else "compute-bound"
        more = f"and its memory for {memory:.0f}%"
    reason = f"By samples, the GPU is busy for {percent:.0f}% of the time, {more}. {untraced}"
    return Diagnosis(bottleneck, reason, busy_share=percent / 100, graphs=(inspection and inspection.graphs) or None)
