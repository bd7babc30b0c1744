from dataclasses import replace

import pytest

from gitmd.diagnosis.diagnose import analyse
from gitmd.report.findings import as_json
from tests.diagnosis.programs import repeat


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda p, _: p.launch("step", 10, blocking=True), "CUDA_LAUNCH_BLOCKING"),
        (lambda p, _: p.launch("sgemm", 900), "numerics: tolerant"),
        (lambda p, _: p.allocate(100).launch("step", 20), "Allocate buffers once"),
        (lambda p, _: p.launch("scan", 900, blocks=1), "more blocks"),
    ],
)
def test_the_first_advice_is_for_the_largest_cause(step, words):
    assert words in as_json(analyse([repeat(step).trace()]))["advice"][0]


def test_a_job_at_its_limit_gets_none():
    assert as_json(analyse([repeat(lambda p, _: p.launch("gemm_bf16", 900)).trace()]))["advice"] == []


def test_long_phases_outside_the_loop_are_pointed_out():
    program = repeat(lambda p, i: p.think(2e6 * (i == 1)).launch("gemm_bf16", 900)).think(3e6).launch("save", 5)
    warm_up, tail = as_json(analyse([program.trace()]))["advice"]
    assert ("Warm-up took 2.00 s" in warm_up, "mostly host" in tail) == (True, True)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (
            lambda p, _: p.launch("a", 10).sync().think(10),
            "cudaDeviceSynchronize empty the GPU's queue, 1 an iteration. Wait once",
        ),
        (lambda p, _: p.launch("a", 10).copy(2, 4, to_host=True).sync().think(10), "cudaMemcpy empty"),
        (lambda p, _: p.launch("a", 10).copy(2, 4, to_host=True).think(10), "They read results back"),
    ],
)
def test_a_sync_bound_job_is_told_which_call(step, words):
    assert words in as_json(analyse([repeat(step).trace()]))["advice"][0]


def test_only_a_vendors_call_is_named():
    trace = repeat(lambda p, _: p.launch("a", 10).sync().think(10)).trace()
    found = analyse([replace(trace, names=("my secret",) * len(trace.names))]).steady
    assert (found.bottleneck, found.wait) == ("sync-bound", None)
