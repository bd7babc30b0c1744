import json

import pytest

from gitmd.diagnosis import roofline
from gitmd.diagnosis.diagnose import analyse
from gitmd.policy.model import Model
from gitmd.telemetry.devices import Reading, Usage
from gitmd.telemetry.peaks import Peaks
from gitmd.trace.native import parse
from tests.fixtures.build import recorded
from tests.support import ROOT
from tests.telemetry.card import MODEL

PEAKS = Peaks(driver="580", measured=1, rates={"fp16": 800e12}, reached_percent={"tensor": 93, "fp32": 73, "dram": 88})
TUNED = Model(flops=2 * 8192**3)


def steady(name):
    return analyse([parse(recorded(name))]).steady


def usage(active=100, **percent):
    return {"counted_samples": 9, "active_percent": active} | {
        f"{name}_percent": each for name, each in percent.items()
    }


@pytest.mark.parametrize(
    ("trace", "counted", "peaks", "speedup", "exact", "tolerant"),
    [
        ("tuned", usage(tensor=93, dram=24), None, 100 / 93, False, False),
        ("tuned", usage(tensor=93, dram=24), PEAKS, 1, False, False),
        ("tuned", usage(50, tensor=46.5, dram=12), PEAKS, 2, False, False),  # idle beside the traced part
        ("tuned", usage(tensor=31, dram=24), PEAKS, 3, None, None),  # the names mislead
        ("fold", usage(fp32=73, tensor=4, dram=8), PEAKS, 1, False, True),
        ("fold", usage(fp32=73, tensor=4, dram=8), None, 100 / 73, None, True),
        ("fold", usage(fp32=30, dram=44), PEAKS, 2, None, True),
        ("embed", usage(10, tensor=1, dram=2), PEAKS, 44, True, True),
        ("embed", usage(10), PEAKS, None, True, True),
        ("fold", {"samples": 9}, PEAKS, None, None, True),
    ],
)
def test_the_roofline_and_the_gates(trace, counted, peaks, speedup, exact, tolerant):
    roof = roofline.estimate(MODEL, peaks, None, None, [counted])
    found = roofline.informed(steady(trace), roof)
    assert (roof.speedup.value, roof.mfu, roof.mbu) == (pytest.approx(speedup), None, None)
    assert (found.headroom, found.ceiling.headroom, found.ceiling.tolerant_headroom) == (exact, exact, tolerant)


def test_the_gpu_nearest_its_roof_counts():
    roof = roofline.estimate(MODEL, None, None, None, [usage(tensor=5, dram=9), usage(fp32=50, dram=20), {}])
    assert (roof.flop_utilization.value, roof.bandwidth_utilization.value) == (0.5, 0.2)
    assert "FP32" in roof.flop_utilization.basis and "datasheet" in roof.speedup.basis


def test_mfu_is_against_the_datasheet_and_its_bound_against_the_measured_peak():
    roof = roofline.estimate(MODEL, PEAKS, Model(flops=400e9, bytes=335e6), 10**6)
    assert (roof.mfu.value, roof.mbu.value, roof.speedup.value) == pytest.approx((400 / 989.4, 0.1, 2))
    assert "datasheet's 989.4" in roof.mfu.basis and "measured 800" in roof.speedup.basis


@pytest.mark.parametrize(
    ("gpu", "iteration_ns", "why"),
    [(MODEL, None, "no iteration"), ("Other", 10**7, "no fp16 peak"), (MODEL, 10**5, "beyond the card's peak")],
)
def test_an_mfu_that_cannot_be_known_says_why(gpu, iteration_ns, why):
    roof = roofline.estimate(gpu, None, TUNED, iteration_ns)
    assert (roof.mfu.value, roof.speedup.value, why in roof.mfu.basis) == (None, None, True)


def test_counters_leave_out_start_up_and_the_end_and_keep_the_pauses():
    total = Usage()
    for percent in (0, 0, 5, 0, 20, 40, 90, 0, 90, 30, 0, 0):
        total.add(Reading(None, None, None, counters={"active": percent, "tensor": percent / 2}))
    assert [total.summary()[key] for key in ("counted_samples", "tensor_percent")] == [3, 30]


def test_no_verified_gain_beats_its_ceiling_by_a_tenth():
    weeks = json.loads((ROOT / "benchmarks/results/weeks.json").read_text())
    for case, trace, numerics in (
        ("fold-tolerant", "fold", "tolerant"),
        ("lidar", "lidar", "speedup"),
        ("sampler", "sampler", "speedup"),
    ):
        gain = max(trial["speedup"] for trial in weeks[case]["trials"] if trial["verdict"] == "kept")
        assert 1 < gain <= 1.1 * getattr(steady(trace).ceiling, numerics).value
