"""The real probe and bindings over a stand-in card, through `gitm doctor`."""

import json

import pytest

from gitmd.telemetry.datasheets import datasheet
from gitmd.telemetry.peaks import PeakFile, Peaks
from tests.telemetry.card import MODEL

PEAKS = Peaks(driver="580", measured=1, rates={"dram": 3e12})


def doctor(user, card, *flags):
    done = user.run("gitm", "doctor", "--json", *flags, env=card.env | {"SLURM_JOB_GPUS": "0"}, status=None)
    return {check["name"]: check["detail"] for check in json.loads(done.stdout)}


def test_the_datasheet_serves_until_the_peaks_are_measured(user, card, tmp_path):
    assert "from its datasheet" in doctor(user, card)["peaks"]
    said = doctor(user, card, "--measure-peaks")
    assert "measured dram" in said["peaks"] and "with GPM" in said["gpu"]
    peaks = PeakFile(tmp_path / "home").get(MODEL)
    limits = {"dram": 3e12, "fp16": 800e12, "tf32": 400e12, "fp32": 50e12, "fp64": 50e12}  # the stand-in's
    assert {name: rate <= limits[name] for name, rate in peaks.rates.items()} == dict.fromkeys(limits, True)
    assert peaks.reached_percent == {"dram": 88, "tensor": 93, "fp32": 73}


def test_without_cublas_or_gpm_only_the_bandwidth_is_measured(user, card, tmp_path):
    card.set("no-cublas", 1)
    card.set("gpm", 0)
    assert "needs cuBLAS" in doctor(user, card, "--measure-peaks")["peaks"]
    peaks = PeakFile(tmp_path / "home").get(MODEL)
    assert (list(peaks.rates), peaks.reached_percent) == (["dram"], {})


@pytest.mark.parametrize(
    ("state", "value", "why", "probes"),
    [
        ("processes", 1, "a process is using it", 0),
        ("mode", 3, "exclusive", 0),
        ("reasons", 0x40, "throttled", 1),
        ("full", 1, "CUDA_ERROR_OUT_OF_MEMORY", 1),
    ],
)
def test_a_card_that_is_taken_or_unwell_gives_no_peaks(user, card, state, value, why, probes):
    card.set(state, value)
    said = doctor(user, card, "--measure-peaks")
    assert why in said["measure"] and "from its datasheet" in said["peaks"]
    assert len(card.probes()) == probes


def test_a_damaged_file_is_replaced_and_a_newer_one_is_left(tmp_path):
    file = PeakFile(tmp_path)
    file.path.write_text('{"version": 1, "models": {"a": {"rates": {"dram": -1}}}}')
    assert file.get("a") is None
    file.put("a", PEAKS)
    file.put("b", PEAKS)
    assert file.get("a") == file.get("b") == PEAKS
    file.path.write_text(newer := file.path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(OSError, match="newer gitm"):
        file.put("c", PEAKS)
    assert (file.get("a"), file.path.read_text()) == (None, newer)


def test_a_datasheet_is_for_its_model_alone():
    assert datasheet("NVIDIA L4")["fp16"] < datasheet("NVIDIA L40S")["fp16"]
    assert datasheet("NVIDIA H200 NVL") == datasheet("NVIDIA A10G") == {}
