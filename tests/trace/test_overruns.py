import pytest

from gitmd.diagnosis.diagnose import analyse
from gitmd.trace.load import load
from tests.trace.samples import content, pytorch, pytorch_events, saved

WARNING = "1 of the records outlast later ones of their stream or thread, and were cut to a usual length"


def read(tmp_path, name, change):
    """Twenty steps, with a change to the fifth event whose name has these letters."""
    events = list(pytorch_events(20))
    change([event for event in events if name in event["name"]][4])
    return load([saved(tmp_path, pytorch(events))])[0]


@pytest.mark.parametrize("name", ["gemm", "Memcpy", "cudaStreamSynchronize"])
def test_a_record_that_outlasts_its_successors_gets_its_usual_length(tmp_path, name):
    sound, trace = (read(tmp_path, name, change) for change in (len, lambda event: event.update(dur=1.6e6)))
    assert (content(trace), trace.warnings, sound.warnings) == (content(sound), (WARNING,), ())
    assert analyse([trace]).steady.iteration_ns == 100_000


def test_a_kernel_that_runs_once_ends_where_the_next_record_begins(tmp_path):
    trace = read(tmp_path, "gemm", lambda event: event.update(dur=1.6e6, name="once"))
    [row] = [row for row in content(trace)[0] if row["name"] == "once"]
    assert row["end_ns"] - row["start_ns"] == 60_000


@pytest.mark.parametrize(("length_us", "args"), [(1.6e6, {"stream": 8}), (1.6e6, {"graph id": 2}), (70, {})])
def test_work_that_can_overlap_keeps_its_length(tmp_path, length_us, args):
    trace = read(tmp_path, "gemm", lambda event: event.update(dur=length_us, args=event["args"] | args))
    assert (max(trace.activities.end_ns - trace.activities.start_ns), trace.warnings) == (length_us * 1000, ())
