"""NVIDIA GPUs through NVML, which ignores CUDA_VISIBLE_DEVICES: devices are joined on their UUID."""

from collections.abc import Callable, Sequence
from typing import Any

import pynvml

from gitmd.telemetry.devices import Gpu, Reading, State
from gitmd.telemetry.gpm import Gpm

_SLOWDOWNS = {
    "heat": pynvml.nvmlClocksEventReasonSwThermalSlowdown | pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "power brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
}


def _optional(query: Callable[[], Any]) -> Any:
    try:
        return query()
    except pynvml.NVMLError:
        return None


class Nvml:
    def __init__(self) -> None:
        self.gpus: Sequence[Gpu] = ()
        self.absence = "NVML shows no GPU"
        self._handles: dict[str, Any] = {}
        self._gpms: dict[str, Gpm] = {}
        try:
            pynvml.nvmlInit()
            found = (_optional(lambda i=i: self._open(i)) for i in range(pynvml.nvmlDeviceGetCount()))  # type: ignore[misc]
            self.gpus = tuple(gpu for gpu in found if gpu)
        except pynvml.NVMLError as error:
            self.absence = str(error)

    def _open(self, index: int) -> Gpu:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        self._handles[uuid] = handle
        capability = _optional(lambda: tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)))
        return Gpu(uuid, index, pynvml.nvmlDeviceGetName(handle), pynvml.nvmlSystemGetDriverVersion(), capability)

    def gpm(self, uuid: str) -> Gpm:
        if uuid not in self._gpms:
            self._gpms[uuid] = Gpm(self._handles[uuid])
        return self._gpms[uuid]

    def state(self, uuid: str) -> State:
        handle = self._handles[uuid]
        reasons = _optional(lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)) or 0
        mode = _optional(lambda: pynvml.nvmlDeviceGetComputeMode(handle))
        split = _optional(lambda: pynvml.nvmlDeviceGetMigMode(handle)[0])
        return State(
            processes=_optional(lambda: len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle))),
            slowdowns=frozenset(name for name, bits in _SLOWDOWNS.items() if reasons & bits),
            power_limited=bool(reasons & pynvml.nvmlClocksEventReasonSwPowerCap),
            shareable=mode == pynvml.NVML_COMPUTEMODE_DEFAULT and not split,
        )

    def read(self, uuid: str) -> Reading:
        handle = self._handles[uuid]
        rates = _optional(lambda: pynvml.nvmlDeviceGetUtilizationRates(handle))
        return Reading(
            busy_percent=rates.gpu if rates else None,
            memory_busy_percent=rates.memory if rates else None,
            memory_bytes=_optional(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle).used),
            power_w=_optional(lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000),
            counters=self.gpm(uuid).read(),
        )
