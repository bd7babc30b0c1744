"""All that an analysis finds. Times count from the trace's first GPU activity, and None means unknown."""

from dataclasses import dataclass
from typing import Literal

from gitmd.diagnosis.result import Bottleneck, Cause, Causes, Ceiling


@dataclass(frozen=True)
class Iteration:
    """The expected iteration, from the steady state's regular ones."""

    count: int
    kernels: int
    mean_ns: int
    median_ns: int
    p10_ns: int
    p90_ns: int
    example_ns: tuple[int, int]  # the start and end of one of median length
    meets_host: bool  # if not, what repeats may be a model's layer rather than the program's step
    marked: bool  # it comes from the trace's step marks


@dataclass(frozen=True)
class Phase:
    """An `other` phase lies inside the steady state's span, and is not one of its iterations."""

    name: Literal["warm-up", "steady", "other", "tail", "whole"]
    start_ns: int
    span_ns: int
    kernels: int
    causes: Causes


@dataclass(frozen=True)
class Deviation:
    """A run of iterations that took longer than expected."""

    first: int  # from 1, in the steady state
    iterations: int
    start_ns: int
    span_ns: int
    excess_ns: int
    cause: Cause
    kernel: str | None  # the kernel that grew most, where kernels are the cause


@dataclass(frozen=True)
class Device:
    """`causes` and the verdict cover the judged span: the steady state, or what stands in for it."""

    rank: int
    device: str
    model: str | None
    bottleneck: Bottleneck
    evidence: str
    start_ns: int
    span_ns: int
    causes: Causes
    iteration: Iteration | None
    phases: tuple[Phase, ...]
    deviations: tuple[Deviation, ...]  # the worst few
    deviating_iterations: int | None
    ceiling: Ceiling
