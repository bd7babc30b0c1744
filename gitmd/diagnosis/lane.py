"""One device's share of a trace, in order of time, with each activity linked to the call that asked for it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gitmd.diagnosis.intervals import Intervals, Mask, Span, Times
from gitmd.diagnosis.names import Family, family
from gitmd.trace.events import HOST_MEMORY, Activities, CallKind, Calls, DeviceFacts, Kind, Memory, Trace

BLOCKING_SHARE = 0.9
MIN_BLOCKING_LAUNCHES = 16


@dataclass(frozen=True, eq=False)
class Lane:
    """The arrays have one row for each activity."""

    trace: Trace
    rank: int
    device: str
    kind: NDArray[np.uint8]
    start_ns: Times
    end_ns: Times
    name: NDArray[np.uint32]
    family: NDArray[np.uint8]
    blocks: NDArray[np.float32]  # zero where the grid is not recorded
    threads: NDArray[np.float32]
    size_bytes: NDArray[np.uint64]
    on_link: Mask  # copies that leave or enter the device
    to_host: Mask
    asked_ns: Times  # when its call returned; zero where none is recorded
    allocating: Intervals
    copying: Intervals
    waiting: Intervals  # calls that held a thread until the device had caught up
    waits: Times  # those calls' rows in the trace
    blocking_launches: bool

    @property
    def facts(self) -> DeviceFacts:
        return self.trace.facts.get(self.device) or DeviceFacts()

    @cached_property
    def span(self) -> Span:
        return int(self.start_ns[0]), int(self.end_ns.max())

    def rows(self, span: Span) -> slice:
        """The activities that start within `span`."""
        return slice(*map(int, self.start_ns.searchsorted(span)))


def lanes(trace: Trace, rank: int) -> list[Lane]:
    gpu = trace.activities
    families = np.zeros(len(trace.names), np.uint8)
    for index in np.flatnonzero(np.bincount(gpu.name[gpu.kind == Kind.KERNEL])):
        families[index] = family(trace.names[index])
    links = _links(gpu, trace.calls)
    return [_lane(trace, rank, int(device), families, links) for device in np.flatnonzero(np.bincount(gpu.device))]


def _lane(trace: Trace, rank: int, device: int, families: NDArray[np.uint8], links: NDArray[np.int32]) -> Lane:
    gpu, calls = trace.activities, trace.calls
    rows = _in_order(gpu, device)
    kind, end_ns, name, link = gpu.kind[rows], gpu.end_ns[rows], gpu.name[rows], links[rows]
    kernel, linked = kind == Kind.KERNEL, link >= 0
    asked_ns = np.append(calls.end_ns, 0)[link]
    on_device = (gpu.source[rows] == Memory.DEVICE) & (gpu.destination[rows] == Memory.DEVICE)
    on_link = (kind == Kind.COPY) & ~on_device

    # A short kernel may end before its call returns by chance; when nearly all do, launches are synchronous.
    outlasted, launched = linked & (asked_ns >= end_ns), np.count_nonzero(kernel & linked)
    blocking = launched >= MIN_BLOCKING_LAUNCHES and np.count_nonzero(kernel & outlasted) > BLOCKING_SHARE * launched
    waits = calls.kind == CallKind.SYNCHRONIZATION
    waits[link[outlasted & (on_link | (kernel & blocking))]] = True

    # Only threads that feed this device can starve it; a watchdog may sit in a synchronization all day.
    if linked.any():
        feeders = _pair(calls.process, calls.thread)
        own = np.isin(feeders, _distinct(feeders[link[linked]]))
    else:
        own = np.isin(calls.process, _distinct(gpu.process[rows]))

    def during(chosen: Mask) -> Intervals:
        return Intervals.union(calls.start_ns[own & chosen], calls.end_ns[own & chosen])

    blocks = _volume(gpu.grid)[rows]
    return Lane(
        trace=trace,
        rank=rank,
        device=trace.devices[device],
        kind=kind,
        start_ns=gpu.start_ns[rows],
        end_ns=end_ns,
        name=name,
        family=np.where(kernel, families[name], np.uint8(Family.OTHER)),
        blocks=blocks,
        threads=np.minimum(blocks, 2**40) * _volume(gpu.block)[rows],
        size_bytes=gpu.size_bytes[rows],
        on_link=on_link,
        to_host=on_link & np.isin(gpu.destination[rows], HOST_MEMORY),
        asked_ns=asked_ns,
        allocating=during(calls.kind == CallKind.ALLOCATION),
        copying=during(calls.kind == CallKind.COPY),
        waiting=during(waits),
        waits=np.flatnonzero(own & waits),
        blocking_launches=bool(blocking),
    )


def _in_order(gpu: Activities, device: int) -> Times | slice:
    """The device's rows by their start; a slice, which copies nothing, if the trace has just those."""
    own = gpu.device == device
    if own.all() and (gpu.start_ns[1:] >= gpu.start_ns[:-1]).all():
        return slice(None)
    rows = np.flatnonzero(own)
    return rows[np.argsort(gpu.start_ns[rows], kind="stable")]


def _links(gpu: Activities, calls: Calls) -> NDArray[np.int32]:
    """For each activity the row of its call, or -1."""
    if not len(calls):
        return np.full(len(gpu), -1, np.int32)
    keys, wanted = _pair(calls.process, calls.correlation), _pair(gpu.process, gpu.correlation)
    order = np.argsort(keys, kind="stable").astype(np.int32)
    found = order[np.minimum(keys[order].searchsorted(wanted), len(keys) - 1)]
    return np.where((keys[found] == wanted) & (gpu.correlation != 0), found, np.int32(-1))


def _pair(process: NDArray[np.uint16], number: NDArray[np.uint32]) -> Times:
    return process.astype(np.int64) << 32 | number


def _distinct(values: NDArray[np.integer]) -> NDArray[np.integer]:
    return np.unique(values[np.r_[True, values[1:] != values[:-1]]])


def _volume(sizes: NDArray[np.integer]) -> NDArray[np.float32]:
    return np.asarray(sizes[:, 0].astype(np.float32) * sizes[:, 1] * sizes[:, 2], np.float32)
