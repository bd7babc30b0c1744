from pathlib import Path

import pytest

from gitmd.diagnosis.diagnose import analyse
from gitmd.trace import jsonl_writer
from gitmd.trace.load import TraceError, load

TRACES = Path(__file__).parents[1] / "fixtures/traces"


@pytest.mark.parametrize("name", ["fold", "stencil", "upload", "sampler"])
def test_a_recorded_trace_keeps_its_diagnosis(tmp_path, name):
    [trace], path = load([TRACES / f"{name}.xz"]), tmp_path / "trace.jsonl"
    with path.open("wb") as file:
        jsonl_writer.write(file, {"duration_ns": trace.recorded_ns}, trace)
    assert analyse(load([path])).whole == analyse([trace]).whole


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "trace.jsonl").write_text('{"_header": {"format_version": 2}}\n')
    with pytest.raises(TraceError, match="format 2"):
        load([tmp_path])
