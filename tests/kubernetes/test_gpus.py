import pytest

from gitmd.kubernetes import gpus
from gitmd.telemetry.devices import Gpu

SLICE = Gpu("MIG-c1", 0, "1g.10gb", "580")
NODE = [Gpu("GPU-a", 0, "H100", "580"), Gpu("GPU-b", 1, "H100", "580"), Gpu("GPU-c", 2, "H100", "580", slices=(SLICE,))]


@pytest.mark.parametrize(
    ("listed", "minors", "asked", "expected"),
    [
        ("GPU-b,GPU-a", [], 2, ["GPU-b", "GPU-a"]),
        ("1", [], 1, ["GPU-b"]),
        ("MIG-c1", [], 1, ["MIG-c1"]),
        ("2:0", [], 1, ["MIG-c1"]),
        ("void", ["5"], 1, ["GPU-b"]),
        ("all", ["5"], 1, ["GPU-b"]),
        ("all", [], 0, ["GPU-a", "GPU-b", "GPU-c"]),
        ("all", [], 1, []),
        ("", [], 0, []),
    ],
)
def test_a_containers_gpus(monkeypatch, tmp_path, listed, minors, asked, expected):
    (tmp_path / "0000:1b:00.0").mkdir()
    (tmp_path / "0000:1b:00.0/information").write_text("Model: \t\t H100\nGPU UUID: \t GPU-b\nDevice Minor: \t 5\n")
    monkeypatch.setattr(gpus, "DRIVER", tmp_path)
    assert [(gpu.index, gpu.uuid) for gpu in gpus.of_container(NODE, listed, minors, asked)] == [*enumerate(expected)]
