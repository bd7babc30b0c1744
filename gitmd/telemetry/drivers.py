"""The driver that this node's GPUs answer to. On a node with both vendors' cards, NVIDIA's count."""

from gitmd.telemetry.amd import AmdSmi
from gitmd.telemetry.devices import Driver
from gitmd.telemetry.nvml import Nvml


def open_driver() -> Driver:
    if (nvml := Nvml()).gpus:
        return nvml
    return amd if (amd := AmdSmi()).is_installed else nvml
