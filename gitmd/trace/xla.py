"""Reads the Chrome trace JSON of XLA's profiler, which JAX and TensorFlow use.

Its events have no category. Metadata, which comes first, says which processes are GPUs and which of their threads are
streams. A GPU's other threads repeat the same time by operator, module and step.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

import msgspec
import numpy as np

from gitmd.trace.builder import Builder, nanoseconds
from gitmd.trace.document import Document
from gitmd.trace.events import Activities, CallKind, Calls, Kind, Memory, Trace, TraceError
from gitmd.trace.overruns import shorten_overruns
from gitmd.trace.source import Source
from gitmd.trace.vocabulary import call_kind, direction, memory

PERFETTO_COPY = "perfetto_trace.json.gz"  # JAX writes it beside the trace, with the same events
_PROCESS = re.compile(rb'"process_name",\s*"args":\s*\{\s*"name":\s*"[^"]{0,200}/(?:device|host):[A-Z]')
_DEVICE = re.compile("/device:([A-Z]+):([0-9]+)")
_DETAIL = re.compile(r"(\w+):(\S+)")
_SIZES = re.compile("([0-9]{1,10}),([0-9]{1,10}),([0-9]{1,10})")
_SHORT_DIRECTION = re.compile("([HDP])2([HDP])")


class Args(msgspec.Struct, gc=False):
    """XLA writes every value as a string."""

    name: str = ""
    correlation_id: int | None = None
    cuda_graph_id: int = 0
    step_num: str | int | None = None
    kernel_details: str = ""  # some releases leave it out
    memcpy_details: str = ""
    memset_details: str = ""
    memalloc_details: str = ""
    memfree_details: str = ""


class Event(msgspec.Struct, gc=False):
    name: str = ""
    pid: int = 0
    tid: int = 0
    ts: float | None = None
    dur: float | None = None
    args: Args = msgspec.field(default_factory=Args)


class Outline(msgspec.Struct):
    pass


def matches(head: bytes) -> bool:
    return b'"traceEvents"' in head and bool(_PROCESS.search(head))


def read(source: Source) -> list[Trace]:
    document, builder = Document(source), Builder()
    devices, streams = dict[int, str](), set[tuple[int, int]]()
    for _ in document.arrays("traceEvents"):
        for batch in document.items(Event):
            for event in (e for e in batch if e.dur is None):
                if event.name == "process_name" and (device := _DEVICE.search(event.args.name)):
                    if device[1] == "TPU":
                        raise TraceError("it is a trace of a TPU, and gitm reads those of GPUs")
                    devices[event.pid] = f"device {device[2]}"
                elif event.name == "thread_name" and event.args.name.startswith("Stream #"):
                    streams.add((event.pid, event.tid))
            timed = [e for e in batch if e.dur is not None]
            on_streams = (e for e in timed if e.pid in devices and (e.pid, e.tid) in streams)
            _add_work(builder, [e for e in on_streams if _work_kind(e) is not None], devices)
            on_host = [e for e in timed if e.pid not in devices]
            _add_calls(builder, [e for e in on_host if _call_kind(e)])
            steps = [e for e in on_host if e.args.step_num is not None and e.args.correlation_id is None]
            builder.add_steps(**nanoseconds([e.ts for e in steps], [e.dur for e in steps]))
    document.close(Outline)
    return [shorten_overruns(builder.finish(document.damaged))]


def join(traces: Sequence[Trace]) -> list[Trace]:
    """Without JAX's copies of traces that were given too."""
    originals = {trace.path.parent for trace in traces if trace.path and trace.path.name != PERFETTO_COPY}
    return [t for t in traces if not (t.path and t.path.name == PERFETTO_COPY and t.path.parent in originals)]


def _work_kind(event: Event) -> Kind | None:
    args = event.args
    if args.memcpy_details or event.name.startswith("Memcpy"):
        return Kind.COPY
    if args.memset_details or event.name == "Memset":
        return Kind.MEMSET
    return None if args.memalloc_details or args.memfree_details else Kind.KERNEL


def _call_kind(event: Event) -> int:
    """Calls have a correlation id. A launch is named after its kernel, and a copy or an allocation after its type."""
    if event.args.correlation_id is None:
        return 0
    if event.args.memalloc_details or event.args.memfree_details:
        return CallKind.ALLOCATION
    if re.match("(cu|cuda|hip)[A-Z]", event.name):
        return call_kind(event.name)
    kinds = {Kind.COPY: CallKind.COPY, Kind.MEMSET: CallKind.MEMSET}
    return kinds.get(_work_kind(event) or Kind.KERNEL, CallKind.LAUNCH)


def _add_work(builder: Builder, events: list[Event], devices: dict[int, str]) -> None:
    details = [_details(e.args.kernel_details or e.args.memcpy_details or e.args.memset_details) for e in events]
    kinds = [_work_kind(e) for e in events]
    sides = np.zeros((len(events), 2), np.int64)
    for row in np.flatnonzero(np.array(kinds)):
        sides[row] = _sides(events[row].name, details[row])
    builder.add(
        Activities,
        **nanoseconds([e.ts for e in events], [e.dur for e in events]),
        kind=kinds,
        name=[e.name for e in events],
        correlation=[e.args.correlation_id or 0 for e in events],
        device=[devices[e.pid] for e in events],
        stream=[e.tid for e in events],
        graph=[e.args.cuda_graph_id for e in events],
        grid=[_sizes(each.get("grid", "")) for each in details],
        block=[_sizes(each.get("block", "")) for each in details],
        shared_bytes=[_sum(each, "static_shared", "dynamic_shared") for each in details],
        registers=[_sum(each, "regs") for each in details],
        size_bytes=[_sum(each, "size", "num_bytes") for each in details],
        source=sides[:, 0],
        destination=sides[:, 1],
    )


def _add_calls(builder: Builder, events: list[Event]) -> None:
    builder.add(
        Calls,
        **nanoseconds([e.ts for e in events], [e.dur for e in events]),
        kind=[_call_kind(e) for e in events],
        name=[e.name for e in events],
        correlation=[e.args.correlation_id for e in events],
        thread=[e.tid for e in events],
    )


@lru_cache(maxsize=4096)
def _details(text: str) -> dict[str, str]:
    """From `regs:32 grid:512,1,1` or `kind_src:pinned kind_dst:device size:4096`."""
    return dict(_DETAIL.findall(text))


@lru_cache(maxsize=4096)
def _sizes(text: str) -> tuple[int, ...]:
    return tuple(map(int, found.groups())) if (found := _SIZES.fullmatch(text)) else (0, 0, 0)


def _sum(details: dict[str, str], *keys: str) -> int:
    return sum(int(value) for key in keys if (value := details.get(key, "")).isdecimal())


def _sides(name: str, details: dict[str, str]) -> tuple[Memory, Memory]:
    """Source and destination. Where the details lack them, a name such as `MemcpyH2D` gives the direction."""
    source, destination = direction(_SHORT_DIRECTION.sub(r" \1to\2", name))
    return memory(details.get("kind_src")) or source, memory(
        details.get("kind_dst", details.get("kind"))
    ) or destination
