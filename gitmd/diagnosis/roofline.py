"""FLOP and bandwidth utilization, and the roofline: from the card's counters, its peaks, and what a policy says."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from gitmd.diagnosis import headroom
from gitmd.diagnosis.result import Diagnosis, Figure
from gitmd.telemetry.datasheets import Resource, datasheet

if TYPE_CHECKING:  # pydantic would add a tenth of a second to every analysis
    from gitmd.policy.model import Model
    from gitmd.telemetry.peaks import Peaks

MAX_SHARE = 1.05  # of a peak; beyond it the policy's figure cannot be for this iteration

_PIPES = {"tensor": "tensor cores'", "fp64": "FP64 units'", "fp32": "FP32 units'", "fp16": "FP16 units'"}
_NO_TRACE_COUNTERS = Figure(None, "a trace holds no FLOP or byte counts; gitm reads them only in jobs that it watches")
_NO_COUNTERS = Figure(None, "no GPM metrics: they need a Hopper or later GPU, and about 3 s of work")

Usage = Mapping[str, float | None]


@dataclass(frozen=True)
class Roofline:
    speedup: Figure  # if arithmetic or memory traffic, whichever is nearer its peak, ran at that peak throughout
    flop_utilization: Figure
    bandwidth_utilization: Figure
    mfu: Figure | None = None  # only with the policy's `model`
    mbu: Figure | None = None
    kernel_room: float | None = None  # `speedup`, for the time in which kernels ran


UNWATCHED = Roofline(_NO_TRACE_COUNTERS, _NO_TRACE_COUNTERS, _NO_TRACE_COUNTERS)


def estimate(
    gpu: str | None,
    peaks: Peaks | None,
    model: Model | None,
    iteration_ns: int | None,
    usages: Iterable[Usage] | None = None,
) -> Roofline:
    """Of several GPUs, the one nearest its roof counts. `usages` is None for a trace that gitm did not watch."""
    missing = _NO_TRACE_COUNTERS if usages is None else _NO_COUNTERS
    counted = [_counted(usage, peaks) for usage in usages or () if usage.get("counted_samples")]
    found = min(counted, key=lambda each: each.speedup.value or float("inf"), default=None)
    found = found or Roofline(missing, missing, missing)

    if not model:
        return found
    precision: Resource = "fp16" if model.precision == "bf16" else model.precision
    mfu, by_flops = _of_model("flops", model.flops, precision, gpu, peaks, iteration_ns)
    mbu, by_bytes = _of_model("bytes", model.bytes, "dram", gpu, peaks, iteration_ns)
    bounds = (bound for bound in (found.speedup, by_flops, by_bytes) if bound and bound.value)
    return replace(
        found, speedup=min(bounds, key=lambda bound: bound.value or 0, default=found.speedup), mfu=mfu, mbu=mbu
    )


def _counted(usage: Usage, peaks: Peaks | None) -> Roofline:
    used = {name: usage.get(f"{name}_percent") or 0.0 for name in (*_PIPES, "dram", "active")}
    reached = peaks.reached_percent if peaks else {}
    samples = f"the mean of {usage['counted_samples']:.0f} samples of NVML's GPM metrics"
    pipe = max(_PIPES, key=used.__getitem__)
    flops = Figure(used[pipe] / 100, f"of the {_PIPES[pipe]} cycles, the busiest arithmetic; {samples}")
    bandwidth = Figure(used["dram"] / 100, f"of the memory's nominal bandwidth; {samples}")

    nearest = max((*_PIPES, "dram"), key=lambda name: used[name] / reached.get(name, 100))
    roof = reached.get(nearest, 100)
    if not used[nearest]:
        return Roofline(Figure(None, "the GPU did too little arithmetic or traffic to count"), flops, bandwidth)
    source = f"the {roof:.0f}% measured at its peak" if nearest in reached else "its datasheet's peak"
    what = "memory's bandwidth" if nearest == "dram" else f"{_PIPES[nearest]} cycles"
    speedup = Figure(max(1.0, roof / used[nearest]), f"GPM shows {used[nearest]:.1f}% of the {what}, against {source}")
    return Roofline(speedup, flops, bandwidth, kernel_room=max(1.0, roof / used[nearest] * used["active"] / 100))


def _of_model(
    key: str, amount: float | None, resource: Resource, gpu: str | None, peaks: Peaks | None, iteration_ns: int | None
) -> tuple[Figure | None, Figure | None]:
    """The utilization, against the datasheet as published figures are; and the bound, against what was measured."""
    listed, measured = datasheet(gpu or "").get(resource), peaks.rates.get(resource) if peaks else None
    nominal, attainable = listed or measured, measured or listed
    if not amount:
        return None, None
    if not iteration_ns:
        return Figure(None, "no iteration was traced with the job's own arguments"), None
    if not (nominal and attainable):
        return Figure(None, f"no {resource} peak is known for {gpu or 'this GPU'}"), None
    rate, unit = amount / iteration_ns * 1e9, "TB/s" if resource == "dram" else f"TFLOP/s in {resource}"
    given = f"model.{key} in the traced iteration of {iteration_ns / 1e6:.3g} ms"
    if rate > MAX_SHARE * max(nominal, attainable):
        return Figure(None, f"{given} is beyond the card's peak, so it is not for that iteration"), None

    def against(peak: float) -> str:
        source = "datasheet's" if peak == listed else "measured"
        return f"{given} is {rate / 1e12:.4g} {unit}, against the {source} {peak / 1e12:.4g}"

    return Figure(rate / nominal, against(nominal)), Figure(max(1.0, attainable / rate), against(attainable))


def informed(diagnosis: Diagnosis, roofline: Roofline) -> Diagnosis:
    """With the headroom gate decided again, from a roofline of the same work."""
    if not (ceiling := diagnosis.ceiling) or not (speedup := ceiling.speedup.value):
        return diagnosis
    room = roofline.kernel_room
    if roofline.speedup.value and roofline.speedup.value < headroom.HEADROOM:
        room = max(1.0, roofline.speedup.value / speedup)
    if room is None:
        return diagnosis
    exact = headroom.exact(speedup, ceiling.dense_share, room)
    ceiling = replace(ceiling, headroom=exact[0], headroom_basis=exact[1])
    if not ceiling.tolerant_headroom:
        within, why = headroom.tolerant(exact, ceiling.dense_share, with_matrices=1)
        ceiling = replace(ceiling, tolerant_headroom=within, tolerant_headroom_basis=why)
    return replace(diagnosis, ceiling=ceiling, headroom=ceiling.headroom)
