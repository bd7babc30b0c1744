"""What the program's author could change. gitm never edits a program, so these are theirs to try."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gitmd.diagnosis.result import Cause, Diagnosis
from gitmd.report import limits
from gitmd.report.amounts import duration, ranked

if TYPE_CHECKING:
    from gitmd.diagnosis.diagnose import Analysis

MIN_SHARE = 0.1
MIN_KERNEL_SHARE = 0.3
LONG_PHASE_NS = 10**9

_BY_CAUSE: dict[Cause, str] = {
    "launch": "Give each launch more to do: use a larger batch, fuse small kernels, or replay the step as a graph.",
    "sync": "Read results back less often: keep running values on the device, and fetch them every few steps.",
    "allocation": "Allocate buffers once, outside the loop, or take them from a pool.",
    "host": "Find what the host does between steps (loading data, compiling, logging), and cache or overlap it.",
    "transfer": "Keep data on the device, or copy it ahead of need from pinned memory on a second stream.",
    "collective": "Overlap communication with computation, or communicate less often in larger messages.",
    "straggler": "Even out the ranks' work, and check the slowest rank's input and card.",
    "serialized": "Split the narrow kernels' work over more blocks, or run independent ones on separate streams.",
    "memory": "Move fewer bytes: fuse element-wise kernels, avoid layout changes, or store narrower types.",
}


def by_cause(diagnosis: Diagnosis) -> list[str]:
    if diagnosis.bottleneck == "unknown":
        return []
    remedies = _BY_CAUSE | {"sync": limits.wait(diagnosis) or _BY_CAUSE["sync"]}
    return [
        f"{remedies[cause]} ({cause}: {part:.0%} of the time)"
        for cause, part in ranked(diagnosis.causes)
        if cause in remedies and part >= (MIN_KERNEL_SHARE if cause == "memory" else MIN_SHARE)
    ]


def advice(analysis: "Analysis", kernels: Sequence[Mapping[str, Any]]) -> list[str]:
    if not analysis.pacer or analysis.steady.bottleneck == "unknown":
        return []
    device, said = analysis.pacer.device, by_cause(analysis.steady)
    if analysis.pacer.lane.blocking_launches and not any("CUDA_LAUNCH_BLOCKING" in line for line in said):
        said.insert(0, "Launches wait for their kernels. Unset CUDA_LAUNCH_BLOCKING, unless it is deliberate.")
    if any(dict(ranked(track.device.causes)).get("straggler", 0) >= MIN_SHARE for track in analysis.tracks):
        said.insert(0, f"Other GPUs wait for rank {device.rank}, {device.device}. {_BY_CAUSE['straggler']}")
    wide = sum(kernel["share"] for kernel in kernels if kernel["family"] == "matrix_32")
    if device.bottleneck == "compute-bound" and wide >= MIN_KERNEL_SHARE:
        said.insert(
            0,
            f"Matrix kernels in 32 or 64 bits take {wide:.0%} of kernel time. If the results allow lower precision, "
            "say so in a policy with `numerics: tolerant`.",
        )
    first, last = device.phases[0], device.phases[-1]
    if first.name == "warm-up" and first.span_ns > max(device.span_ns, LONG_PHASE_NS):
        said.append(
            f"Warm-up took {duration(first.span_ns)}, longer than the steady state. If real runs are this short, "
            "give each process more to do."
        )
    if last.name == "tail" and last.span_ns > max(device.span_ns, LONG_PHASE_NS):
        cause, _ = ranked(last.causes)[0]
        said.append(f"The verdict leaves out the {duration(last.span_ns)} after the loop, which is mostly {cause}.")
    return said
