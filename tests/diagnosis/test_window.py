import json
import random
from dataclasses import asdict, replace

import msgspec
import pytest
from pydantic import TypeAdapter

from gitmd.diagnosis.diagnose import analyse
from gitmd.diagnosis.result import Diagnosis
from gitmd.diagnosis.window import diagnose_window
from gitmd.trace.native import parse
from tests.fixtures.build import copies, every, kernels, recorded, trace_file

RECORDED = {
    "fold": "compute-bound",
    "tuned": "compute-bound",
    "tuned-late": "compute-bound",
    "orderbook": "serialized",
    "embed": "launch-bound",
    "lidar": "launch-bound",
    "lidar-late": "launch-bound",
    "sampler": "host-bound",
    "stencil": "host-bound",
    "train": "host-bound",
    "think": "host-bound",
    "upload": "transfer-bound",
}


@pytest.fixture
def judge(tmp_path):
    def judge(data: bytes, whole_run: bool) -> Diagnosis:
        (tmp_path / "trace-1-7").write_bytes(data)
        return diagnose_window(tmp_path, 1, whole_run)

    return judge


@pytest.mark.parametrize("name", RECORDED)
def test_real_traces(judge, name):
    result = judge(recorded(name), whole_run=not name.endswith("-late"))
    assert result.bottleneck == RECORDED[name]
    assert result.graphs == (name == "sampler")
    assert msgspec.json.decode(json.dumps(asdict(result)), type=Diagnosis) == result
    assert TypeAdapter(Diagnosis).validate_json(json.dumps(asdict(result))) == result
    assert sum(result.causes.values()) == result.span_ns
    assert len(json.dumps(asdict(result))) < 6500
    assert result.headroom is {"tuned": False, "tuned-late": False, "fold": None}.get(name, True)


@pytest.mark.parametrize(
    ("name", "steps"),
    {
        "fold": 4,
        "tuned": 301,
        "embed": 45,
        "lidar": 64,
        "stencil": 500,
        "train": 20,
        "orderbook": 4,
        "think": 31,
    }.items(),
)
def test_the_iteration_is_the_programs_own_step(name, steps):
    """`steps` comes from the arguments that the trace was recorded with."""
    found = analyse([parse(recorded(name))])
    assert found.pacer.device.iteration.kernels == pytest.approx(found.whole.kernels / steps, rel=0.02)
    assert 0.75 * steps <= found.steady.iterations < steps


@pytest.mark.parametrize("name", ["embed", "lidar-late", "train", "stencil", "tuned-late", "upload"])
def test_a_window_cut_anywhere_finds_the_same_iteration(name):
    trace, rng = parse(recorded(name)), random.Random(0)
    whole, starts = analyse([trace]).pacer, trace.activities.start_ns
    for _ in range(10):
        length = rng.uniform(3, 9) * whole.device.iteration.mean_ns
        first = rng.randrange(whole.span[0], whole.span[1] - int(length))
        cut = replace(trace, activities=trace.activities.take((starts >= first) & (starts < first + int(length))))
        if len(cut.activities) >= 8:
            found = analyse([cut]).pacer.device
            assert found.bottleneck == whole.device.bottleneck
            assert found.iteration.kernels == pytest.approx(whole.device.iteration.kernels, rel=0.1)


def test_without_an_iteration_a_whole_run_is_still_trimmed(judge):
    rng = random.Random(0)
    names = [*range(10), *(rng.randrange(10) for _ in range(2990))]
    data = trace_file(copies(every(1000, 900, 500)), kernels(every(100, 99, 3000, 600_000), name=names))
    assert (judge(data, True).bottleneck, judge(data, True).iterations) == ("compute-bound", None)
    assert judge(data, False).bottleneck == "transfer-bound"


def test_a_whole_run_leaves_out_start_up_and_tear_down(judge):
    data = trace_file(
        copies(every(1000, 900, 200)),
        kernels([(500_000, 500_010)], name=1),
        kernels(every(1000, 995, first_us=900_000), name=2),
        kernels([(1_400_000, 1_400_010)], name=3),
        copies(every(1000, 900, 200, 1_500_000)),
    )
    result = judge(data, whole_run=True)
    assert (result.bottleneck, result.kernels) == ("compute-bound", 99)


def test_a_job_that_keeps_bringing_new_kernels_is_not_all_start_up(judge):
    bursts = [kernels(every(10, 9, first_us=index * 100_000), name=index) for index in range(10)]
    assert judge(trace_file(*bursts), whole_run=True).bottleneck == "host-bound"


def test_the_stall_of_attaching_is_trimmed(judge):
    data = trace_file(kernels([(0, 5)]), kernels(every(100, 99, first_us=50_000)))
    assert judge(data, whole_run=False).bottleneck == "compute-bound"


def test_one_burst_does_not_stand_for_a_long_window(judge):
    result = judge(trace_file(kernels(every(100, 99)), recorded_us=1_000_000), whole_run=False)
    assert result.bottleneck == "unknown"
    assert "1% of the window" in result.reason


def test_a_truncated_trace_is_diagnosed_and_says_so(judge):
    result = judge(trace_file(kernels(every(100, 99)))[:-20], whole_run=False)
    assert result.bottleneck == "compute-bound"
    assert "truncated" in result.reason


def test_without_a_trace_the_reason_is_this_windows(tmp_path):
    status = "gitm-status 1\npid=7\nstate=clean\ngraphs=0\nfinished_window=1\ngpus=\nreason=no CUPTI\n"
    (tmp_path / "status-7").write_text(status)
    assert diagnose_window(tmp_path, 1) == Diagnosis.unknown("Not traced: no CUPTI.")
    assert diagnose_window(tmp_path, 2) == Diagnosis.unknown("Not traced: no process wrote a trace.")
    assert diagnose_window(tmp_path / "missing", 1).bottleneck == "unknown"


@pytest.mark.filterwarnings("error")
def test_damaged_files_never_raise(judge):
    rng, whole = random.Random(0), recorded("think")
    verdicts = set()
    for attempt in range(300):
        data = bytearray(whole[: rng.choice((len(whole), rng.randrange(1, len(whole))))])
        for _ in range(rng.randrange(1, 6)):
            data[rng.randrange(min(len(data), rng.choice((300, len(data)))))] = rng.randrange(256)
        result = judge(bytes(data), whole_run=attempt % 2 == 0)
        json.dumps(asdict(result), allow_nan=False)
        assert "analysis failed" not in result.reason
        verdicts.add(result.bottleneck)
    assert verdicts >= {"unknown", "host-bound"}
