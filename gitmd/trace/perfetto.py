"""Writes traces as Chrome trace JSON, which ui.perfetto.dev opens, and reads that file back."""

import gzip
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import count, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gitmd.trace.builder import Builder, links, nanoseconds
from gitmd.trace.document import Document
from gitmd.trace.events import Activities, CallKind, Calls, DeviceFacts, Events, Kind, Memory, Trace, TraceError
from gitmd.trace.source import Source
from gitmd.trace.vocabulary import memory

VERSION = 1
BATCH_ROWS = 8192
# Ranks that start further apart than this are on different clocks, and each is drawn from zero.
SAME_CLOCK_NS = 3600 * 10**9
CATEGORIES: dict[type[Events], dict[int, str]] = {
    Activities: {kind: f"gpu_{kind.name.lower()}" for kind in Kind},
    Calls: {kind: f"host_{kind.name.lower()}" for kind in CallKind},
}
MEMORIES = {kind.value: kind.name.lower() for kind in Memory}
_HEADER = re.compile(rb'\s*\{[^{]*"gitm"\s*:\s*\{')


class Rank(msgspec.Struct):
    """The fields of a Trace that are no columns."""

    devices: tuple[str, ...]
    pids: tuple[int, ...]
    recorded_ns: int | None
    launch_overhead_ns: int
    dropped: int
    holes: int
    graphs: bool
    warnings: tuple[str, ...]
    facts: dict[str, DeviceFacts]
    rank: int | None
    world_size: int | None
    steps_ns: tuple[tuple[int, int], ...] = ()


class Header(msgspec.Struct):
    version: int
    origins_ns: list[int]
    ranks: list[Rank]


class Outline(msgspec.Struct):
    gitm: Header


class Args(msgspec.Struct, gc=False, omit_defaults=True):
    """`trace` is an index into the header's ranks. The others are columns, with labels in place of indices."""

    trace: int = 0
    process: int = 0
    correlation: int = 0
    thread: int = 0
    device: str = ""
    stream: int = 0
    graph: int = 0
    grid: tuple[int, int, int] = (0, 0, 0)
    block: tuple[int, int, int] = (0, 0, 0)
    shared_bytes: int = 0
    registers: int = 0
    size_bytes: int = 0
    source: str = "unknown"
    destination: str = "unknown"


class Slice(msgspec.Struct, gc=False):
    cat: str = ""
    name: str = ""
    ts: float | None = None
    dur: float | None = None
    args: Args = msgspec.field(default_factory=Args)


class Tracks:
    """Perfetto cannot draw slices that overlap on one track, so a stream or a thread gets as many as it needs."""

    def __init__(self) -> None:
        self.names: list[dict[str, Any]] = []
        self._ids = count(1)
        self._pids: dict[str, int] = {}
        self._lanes: dict[tuple[str, str], list[list[int]]] = defaultdict(list)

    def place(self, group: str, track: str, start_ns: int, end_ns: int) -> dict[str, int]:
        """Slices must come in the order of their starts."""
        if group not in self._pids:
            self._pids[group] = next(self._ids)
            self.names.append({"ph": "M", "name": "process_name", "pid": self._pids[group], "args": {"name": group}})
        pid, lanes = self._pids[group], self._lanes[group, track]
        lane = next((lane for lane in lanes if lane[1] <= start_ns), None)
        if lane is None:
            name = f"{track}, overlap {len(lanes)}" if lanes else track
            lanes.append(lane := [next(self._ids), 0])
            self.names.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": lane[0], "args": {"name": name}})
        lane[1] = end_ns
        return {"pid": pid, "tid": lane[0]}


def write(traces: Sequence[Trace], path: Path) -> None:
    """A name that ends in .gz is compressed. Raises OSError."""
    starts = [min((int(e.start_ns.min()) for e in (t.activities, t.calls) if len(e)), default=None) for t in traces]
    first = min((start for start in starts if start is not None), default=0)
    # A microsecond early, since a record that ends at zero reads as having no time.
    origins = [(first if start is None or start - first < SAME_CLOCK_NS else start) - 1000 for start in starts]
    ranks = [Rank(**{name: getattr(trace, name) for name in Rank.__struct_fields__}) for trace in traces]
    with gzip.open(path, "wb", 3) if path.suffix.lower() == ".gz" else path.open("wb") as file:
        header = msgspec.json.encode(Header(VERSION, origins, ranks))
        file.write(b'{"gitm":%b,"displayTimeUnit":"ns","traceEvents":[' % header)
        events, separator = _events(traces, origins), b"\n"
        while batch := list(islice(events, BATCH_ROWS)):
            file.write(separator + b",\n".join(map(msgspec.json.encode, batch)))
            separator = b",\n"
        file.write(b"\n]}\n")


def matches(head: bytes) -> bool:
    return bool(_HEADER.match(head))


def read(source: Source) -> list[Trace]:
    document = Document(source)
    if not next(arrays := document.arrays("traceEvents"), None):
        raise TraceError("it is truncated before its first GPU record")
    header = document.outline(Outline).gitm
    if header.version != VERSION:
        raise TraceError(f"the export has format {header.version}, and this gitm reads format {VERSION}")
    builders = [Builder(rank.devices, rank.pids) for rank in header.ranks]
    tables = {name: table for table, names in CATEGORIES.items() for name in names.values()}
    for batch in document.items(Slice):
        groups = defaultdict(list)
        for event in batch:
            if event.cat in tables:
                groups[event.args.trace, tables[event.cat]].append(event)
        for (index, table), slices in groups.items():
            if not 0 <= index < len(builders):
                raise TraceError(f"an event belongs to trace {index}, which the header lacks")
            builders[index].add(table, **_columns(table, slices))
    for _ in arrays:
        pass
    document.close(Outline)
    traces = []
    for builder, rank, origin_ns in zip(builders, header.ranks, header.origins_ns, strict=True):
        known = {name: getattr(rank, name) for name in Rank.__struct_fields__ if name not in ("devices", "pids")}
        traces.append(builder.finish(document.damaged, origin_ns=origin_ns, **known))
    return traces


def _events(traces: Sequence[Trace], origins: Sequence[int]) -> Iterator[dict[str, Any]]:
    tracks = Tracks()
    for index, (trace, origin_ns) in enumerate(zip(traces, origins, strict=True)):
        title = f"trace {index}" if trace.rank is None else f"trace {index}, rank {trace.rank}"
        linked = np.intersect1d(links(trace.calls), links(trace.activities))
        for events, flow in ((trace.calls, "flow_out"), (trace.activities, "flow_in")):
            for link, kind, name, start_ns, end_ns, args in _rows(trace, events, linked):
                args.trace = index
                if events is trace.calls:
                    place = tracks.place(f"{title}: process {args.process}", f"thread {args.thread}", start_ns, end_ns)
                else:
                    place = tracks.place(f"{title}: {args.device}", f"stream {args.stream}", start_ns, end_ns)
                yield from tracks.names
                tracks.names.clear()
                times = {"ts": (start_ns - origin_ns) / 1000, "dur": (end_ns - start_ns) / 1000}
                arrow = {"bind_id": hex(index << 48 | link), flow: True} if link else {}
                yield {"ph": "X", "cat": kind, "name": name, **place, **times, **arrow, "args": args}


def _rows(trace: Trace, events: Events, linked: Any) -> Iterator[tuple[int, str, str, int, int, Args]]:
    labels: dict[str, Any] = {"name": trace.names, "process": trace.pids, "device": trace.devices}
    labels |= {"kind": CATEGORIES[type(events)], "source": MEMORIES, "destination": MEMORIES}
    order = np.argsort(events.start_ns, kind="stable")
    link = np.where(np.isin(links(events), linked) & (events.correlation != 0), links(events), 0)
    for first in range(0, len(order), BATCH_ROWS):
        rows = order[first : first + BATCH_ROWS]
        columns = {column.name: getattr(events, column.name)[rows].tolist() for column in fields(events)}
        for name in columns.keys() & labels.keys():
            columns[name] = [labels[name][value] for value in columns[name]]
        own = [columns.pop(name) for name in ("kind", "name", "start_ns", "end_ns")]
        args = (Args(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))
        yield from zip(link[rows].tolist(), *own, args, strict=True)


def _columns(table: type[Events], slices: list[Slice]) -> dict[str, Any]:
    given = [column.name for column in fields(table) if column.name in Args.__struct_fields__]
    columns = {name: [getattr(event.args, name) for event in slices] for name in given}
    kinds = {name: kind for kind, name in CATEGORIES[table].items()}
    for side in columns.keys() & {"source", "destination"}:
        columns[side] = [memory(word) for word in columns[side]]
    times = nanoseconds([event.ts for event in slices], [event.dur for event in slices])
    return {**columns, **times, "kind": [kinds[e.cat] for e in slices], "name": [e.name for e in slices]}
