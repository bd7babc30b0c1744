import os

import numpy as np
import pytest

from gitmd.trace import native
from gitmd.trace.events import CallKind, Kind, Memory
from gitmd.trace.native import CHUNK, HEADER, TraceError, parse, read_window
from tests.fixtures.build import copies, every, kernels, recorded, trace_file

SMALL = trace_file(kernels(every(10, 5, 3)), copies(every(10, 1, 2)))


def test_a_recorded_trace_holds_what_its_program_did():
    trace = parse(recorded("stencil"))
    gpu = trace.activities
    launched, copied = gpu.take(gpu.kind == Kind.KERNEL), gpu.take(gpu.kind == Kind.COPY)
    assert [trace.names[name] for name in launched.name] == ["_Z7diffusePKfPf"] * 1000
    assert (launched.grid == (8, 2048, 1)).all()
    assert (launched.block == (256, 1, 1)).all()
    assert list(copied.size_bytes) == [2048 * 2048 * 4] * 2
    assert list(copied.source) == [Memory.PAGEABLE, Memory.DEVICE]
    assert np.count_nonzero(trace.calls.kind == CallKind.ALLOCATION) == 1001
    assert np.isin(gpu.correlation, trace.calls.correlation).all()
    assert (trace.warnings, trace.dropped, trace.graphs) == ((), 0, False)


def test_a_file_cut_at_any_byte_gives_its_whole_records():
    counts = [len(parse(SMALL[:size]).activities) for size in range(HEADER.size, len(SMALL) + 1)]
    assert counts == sorted(counts)
    assert set(counts) == set(range(6))
    assert parse(SMALL[:-1]).warnings == ("the trace of process 7 is truncated",)


def test_a_graph_launch_whose_end_times_were_overwritten_is_cut_off():
    """As on an H100: the last launch's ends came 10.6 ms late, after the copy that followed it."""
    launches = [[(1500 * n + 10 * k, 1500 * n + 10 * k + 8) for k in range(20)] for n in range(3)]
    late, sound = [(start, end + 10_580) for start, end in launches[2]], kernels(launches[0] + launches[1], graph=2)

    def count(last, **columns):
        return len(parse(trace_file(sound, kernels(last, **columns), copies([(3210, 3212)]))).activities)

    assert count(late, graph=2) == 40
    assert count(launches[2], graph=2) == 61
    assert count(late, graph=2, stream=range(20)) == 61  # parallel branches
    assert count(launches[2][:17] + late[17:], graph=2) == 61


def test_a_chunk_of_an_unknown_type_is_skipped():
    assert len(parse(trace_file(CHUNK.pack(99, 3) + b"new", kernels(every(10, 5, 3)))).activities) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a gitm trace"),
        (b"{}" * 100, "not a gitm trace"),
        (SMALL[:8] + b"\2" + SMALL[9:], "format 2"),
        (trace_file(kernels([(5, 4)])), "impossible"),
        (trace_file(kernels([(1, 2)], name=10)), "impossible"),
        (trace_file(kernels([(1, 2)], start_ns=-1)), "impossible"),
        (trace_file(CHUNK.pack(1, 70_000) + bytes(70_000)), "names"),
        (trace_file(bytes(CHUNK.size * native.MAX_CHUNKS)), "chunks"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_a_clear_error(data, message):
    with pytest.raises(TraceError, match=message):
        parse(data)


def test_a_window_is_read_past_its_bad_files(tmp_path):
    for name, data in {"trace-1-a": SMALL, "trace-1-b": SMALL, "trace-1-c": b"junk", "trace-11-a": SMALL}.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "trace-1-link").symlink_to("trace-11-a")
    os.mkfifo(tmp_path / "trace-1-pipe")
    trace = read_window(tmp_path, 1)
    assert list(trace.activities.process) == [0] * 5 + [1] * 5
    assert len(trace.warnings) == 3


@pytest.mark.parametrize(("limit", "value"), [("MAX_FILES", 2), ("MAX_WINDOW_BYTES", 2 * len(SMALL))])
def test_a_window_is_read_only_up_to_its_limits(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(native, limit, value)
    for index in range(5):
        (tmp_path / f"trace-1-{index}").write_bytes(SMALL)
    trace = read_window(tmp_path, 1)
    assert len(trace.pids) == 2
    assert "3 trace files were left unread" in trace.warnings[0]
