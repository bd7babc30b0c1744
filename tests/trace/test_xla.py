"""JAX's traces, laid out as XLA's trace_events_to_json.cc and cupti_collector.cc make them."""

import gzip
import json

import pytest

from gitmd.diagnosis.diagnose import analyse
from gitmd.trace.events import CallKind, Kind, Memory
from gitmd.trace.load import TraceError, load
from tests.trace.samples import content, saved

DETAILS = {"kernel_details": "regs:32 static_shared:16 dynamic_shared:512 grid:8,2,1 block:64,1,1 occ_pct:100"}
HOST, GPU = 701, 2


def events(device="/device:GPU:1", details=DETAILS):
    def event(pid, tid, name, start_us, length_us, **args):
        args = {key: str(value) for key, value in args.items()}
        return {"ph": "X", "pid": pid, "tid": tid, "ts": start_us, "dur": length_us, "name": name, "args": args}

    for pid, name in ((GPU, device), (HOST, "/host:CPU")):
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
    for tid, name in ((13, "Stream #13(Compute)"), (14, "Stream #14(MemcpyH2D)"), (3735928563, "XLA Ops")):
        yield {"ph": "M", "pid": GPU, "tid": tid, "name": "thread_name", "args": {"name": name}}
    for step in range(10):
        now, first = 1000 + 300 * step, 10 * step
        copy = {
            "correlation_id": first + 1,
            "memcpy_details": "kind_src:pinned kind_dst:device size:4096 dest:0 async:1",
        }
        yield event(HOST, 9, "train", now, 300, step_num=step)
        yield event(HOST, 9, "$train.py:7 update", now, 20)
        yield event(HOST, 9, "MemcpyH2D", now, 2, **copy)
        yield event(GPU, 14, "MemcpyH2D", now + 3, 2, **copy)
        for part in (0, 1):
            yield event(HOST, 9, "gemm_fusion", now + 3 + part, 1, correlation_id=first + 2 + part)
            yield event(GPU, 13, "gemm_fusion", now + 6 + 140 * part, 139.5, correlation_id=first + 2 + part, **details)
        yield event(GPU, 3735928563, "fusion", now + 6, 280)
        yield event(HOST, 9, "cuStreamSynchronize", now + 6, 285, correlation_id=first + 4)
        yield event(HOST, 9, "cuCtxSetCurrent", now + 292, 1, correlation_id=first + 5)
    yield {}


def xla(**options):
    whole = {"displayTimeUnit": "ns", "metadata": {"highres-ticks": True}, "traceEvents": list(events(**options))}
    return json.dumps(whole, separators=(",", ":")).encode()


def test_work_calls_and_steps_are_read_and_the_summary_lines_are_not(tmp_path):
    (trace,) = load([saved(tmp_path, xla())])
    work, calls = content(trace)
    assert (trace.format, trace.devices, len(work), len(calls)) == ("XLA profiler JSON", ("device 1",), 30, 40)
    copy = {"kind": Kind.COPY, "size_bytes": 4096, "source": Memory.PINNED, "destination": Memory.DEVICE}
    kernel = {"kind": Kind.KERNEL, "start_ns": 1_006_000, "end_ns": 1_145_500, "stream": 13, "correlation": 2}
    kernel |= {"grid": [8, 2, 1], "block": [64, 1, 1], "shared_bytes": 528, "registers": 32}
    assert (work[0] | copy, work[1] | kernel) == (work[0], work[1])
    assert [row["kind"] for row in calls[:4]] == [CallKind.COPY, *[CallKind.LAUNCH] * 2, CallKind.SYNCHRONIZATION]
    assert trace.steps_ns[:2] == ((1_000_000, 1_300_000), (1_300_000, 1_600_000))


@pytest.mark.parametrize("details", [DETAILS, {}])
def test_it_is_diagnosed_with_or_without_the_kernels_details(tmp_path, details):
    found = analyse(load([saved(tmp_path, xla(details=details))]))
    assert (found.whole.kernels, found.steady.bottleneck, found.steady.iteration_ns) == (20, "compute-bound", 300_000)


def test_the_copy_for_perfetto_is_read_alone_and_is_no_second_rank(tmp_path):
    copy = gzip.compress(json.dumps({"displayTimeUnit": "ns", "traceEvents": list(events())}).encode())
    folder = saved(tmp_path, {"n1.trace.json.gz": gzip.compress(xla()), "perfetto_trace.json.gz": copy})
    (both,), (alone,) = load([folder]), load([folder / "perfetto_trace.json.gz"])
    assert (both.path.name, content(both)) == ("n1.trace.json.gz", content(alone))


def test_other_chrome_traces_are_refused_and_not_called_idle(tmp_path):
    with pytest.raises(TraceError, match="a trace of a TPU"):
        load([saved(tmp_path, xla(device="/device:TPU:0"))])
    other = {"traceEvents": [{"ph": "X", "cat": "gpu", "name": "draw", "pid": 1, "tid": 1, "ts": 5, "dur": 9}]}
    with pytest.raises(TraceError, match="no event of the PyTorch profiler's or of XLA's"):
        load([saved(tmp_path, json.dumps(other).encode())])
