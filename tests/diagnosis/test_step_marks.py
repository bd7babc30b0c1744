"""What a trace's own step marks add, and the headline for a short steady state."""

from dataclasses import replace

import pytest

from gitmd.diagnosis.diagnose import analyse
from gitmd.report import screen
from gitmd.trace import perfetto
from gitmd.trace.load import load
from tests.diagnosis.programs import Program, model, repeat
from tests.fixtures.build import EPOCH_NS
from tests.trace.samples import at, pytorch, pytorch_events, saved


def marked(passes, waits=True):
    """A step for each number, with that many passes through a model."""
    program, steps_ns = Program(), []
    for count in passes:
        start_us = program.host
        for _ in range(count):
            model(program).sync() if waits else model(program)
        steps_ns.append(tuple(EPOCH_NS + round(1000 * us) for us in (start_us, program.think(1).host)))
    return replace(program.trace(), steps_ns=tuple(steps_ns))


@pytest.mark.parametrize("waits", [True, False])
def test_a_step_of_two_like_halves_is_one_iteration(waits):
    trace = marked([2] * 6, waits)
    half, whole = (analyse([each]).pacer.device.iteration for each in (replace(trace, steps_ns=()), trace))
    assert (half.kernels, half.marked, whole.kernels, whole.count, whole.marked) == (26, False, 52, 5, True)
    assert whole.mean_ns == pytest.approx(2 * half.mean_ns, rel=0.01)
    assert screen.iteration(whole).endswith("from the trace's step marks")


@pytest.mark.parametrize("passes", [[1] * 9, [12], [1, 9, 2, 14, 5, 20]], ids=["agreeing", "one", "unequal"])
def test_other_marks_leave_the_landmarks_iteration(passes):
    iteration = analyse([marked(passes)]).pacer.device.iteration
    assert (iteration.kernels, iteration.marked) == (26, False)


def test_the_hosts_marks_are_read_and_outlast_an_export(tmp_path):
    marks = [
        {"ph": "X", "cat": cat, "name": f"ProfilerStep#{step}", "ts": at(step) / 1e3, "dur": 300}
        for step in range(0, 12, 3)
        for cat in ("user_annotation", "gpu_user_annotation")
    ]
    (trace,) = load([saved(tmp_path, pytorch([*marks, *pytorch_events(12)], baseTimeNanoseconds=7))])
    assert trace.steps_ns == tuple((at(step, 7), at(step + 3, 7)) for step in range(0, 12, 3))
    perfetto.write([trace], tmp_path / "export")
    assert analyse(load([tmp_path / "export"])).steady.iteration_ns == 300_000


def test_the_headline_says_when_the_steady_state_is_a_small_part():
    def reason(loading_us):
        program = repeat(lambda p, _: p.launch("load", 50).think(loading_us), 1)
        for _ in range(40):
            model(program).sync()
        return analyse([program.trace()]).steady.reason

    assert reason(900_000).endswith("This steady state is only 10% of the trace, which as a whole is host-bound.")
    assert reason(50_000) == "The GPU computes for 99% of the time."
