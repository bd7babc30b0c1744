"""Kineto prints strings without escaping them."""

import gzip

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gitmd.trace import source
from gitmd.trace.load import load
from tests.trace.samples import content, kernels, saved

AWKWARD = [
    'say "hello"',
    '"""A docstring.\n(1): <module>',
    "C:\\users\\net.py(9): go",
    "ends with a backslash\\",
    'step {"name": "a", "sizes": [1, 2]}',
    '"}, {"',
    '"]}',
]


def kineto(frame="go", kernel="gemm", argument="x", thread="main", file="t.json", note='"n"', launches=30):
    """Laid out as libkineto's output_json.cpp does it."""

    def event(cat, name, start_us, args, place='"pid": 41, "tid": 42'):
        head = f'"ph": "X", "cat": "{cat}", "name": "{name}", {place},\n    "ts": {start_us}.000, "dur": 50.000'
        return f'\n  {{\n    {head},\n    "args": {{\n      {args}\n    }}\n  }},'

    text = '{\n  "schemaVersion": 1,\n  "deviceProperties": [{"id": 0, "name": "A", "numSms": 8},\n    {"id": 1}\n  ],'
    text += f'\n  "note": {note},\n  "distributedInfo": {{"rank": 3}},\n  "traceEvents": ['
    for number in range(1, launches + 1):
        stack = f'"Call stack": "{argument}", "correlation": {number}'
        shape = '"device": 0, "stream": 7, "grid": [8, 2, 1]'
        text += event("python_function", frame, 100 * number, '"Python id": 2')
        text += event("cuda_runtime", "cudaLaunchKernel", 100 * number, stack)
        text += event("kernel", kernel, 100 * number + 10, f"{stack}, {shape}", '"pid": 0, "tid": 7')
    text += '\n  {\n    "name": "thread_name", "ph": "M", "pid": 41,'
    text += f'\n    "args": {{\n      "name": "{thread}"\n    }}\n  }},'
    text += (
        '\n  {\n    "name": "Record Window End", "ph": "i", "s": "g",\n    "pid": "", "tid": "", "ts": 9000\n  }\n  ],'
    )
    return f'{text}\n  "traceName": "{file}"\n}}'.encode()


@pytest.mark.parametrize("text", AWKWARD)
@pytest.mark.parametrize("place", ["frame", "argument", "thread", "file"])
def test_no_string_loses_a_record(tmp_path, place, text):
    text = text.replace("\n", "") if place == "file" else text
    (sound,), (other,) = (load([saved(tmp_path, data)]) for data in (kineto(), kineto(**{place: text})))
    assert (content(other), other.warnings, other.holes, other.rank) == (content(sound), (), 0, 3)
    assert (len(kernels(other)), other.facts["device 0"].multiprocessors) == (30, 8)


@pytest.mark.parametrize("name", AWKWARD)
def test_a_kernel_keeps_its_name(tmp_path, name):
    (trace,) = load([saved(tmp_path, gzip.compress(kineto(kernel=name)))])
    assert [trace.names[index] for index in kernels(trace).name] == [name] * 30


def test_what_the_installed_profiler_writes_is_read_whole(tmp_path):
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=99)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], schedule=schedule) as profile:
        for name in ("warm-up", *AWKWARD):
            with torch.profiler.record_function(name):
                torch.ones(3).sum()
            profile.step()
        profile.add_metadata("note", 'a "b"')
    profile.export_chrome_trace(str(path := tmp_path / 'a "b.json'))
    (trace,) = load([path])
    assert (trace.warnings, len(trace.steps_ns)) == ((), len(AWKWARD) + 1)


def test_metadata_whose_backslashes_became_slashes_is_passed_over(tmp_path):
    for note in ('"{/"a/": 1}"', '{"a": "/"b"}'):
        (trace,) = load([saved(tmp_path, kineto(note=note).replace(b"\n", b"\r\n"))])
        assert (len(kernels(trace)), trace.warnings, trace.rank) == (30, (), 3)


@given(st.text('{}[],:"\\ \n\tu', max_size=8), st.integers(300, 900))
def test_any_name_is_read_wherever_the_blocks_end(tmp_path_factory, name, block_bytes):
    path = saved(tmp_path_factory.getbasetemp(), kineto(frame=name, argument=name, launches=5))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "BLOCK_BYTES", block_bytes)
        (trace,) = load([path])
    assert (kernels(trace).correlation.tolist(), len(trace.calls), trace.warnings) == ([1, 2, 3, 4, 5], 5, ())


def test_real_damage_still_counts_and_costs_one_record(tmp_path):
    data = kineto(frame='"').replace(b'"ts": 510.000', b'"ts": 5"0.000')
    (trace,) = load([saved(tmp_path, data)])
    assert (len(kernels(trace)), trace.holes) == (29, 1)
    (trace,) = load([saved(tmp_path, data[: data.index(b'"ts": 410')])])
    assert (len(kernels(trace)), trace.warnings) == (3, ("trace is truncated; only what it holds was read",))
