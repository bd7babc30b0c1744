"""NVML's GPM metrics (Hopper and later): how hard each part of a GPU worked between two samples. No CUPTI is needed."""

import contextlib
import math
import time
from typing import Any

import pynvml

MIN_INTERVAL_S = 0.2  # NVML's figures are invalid under 0.1 s
MAX_INTERVAL_S = 5.0  # an older sample is from another job

_METRICS = {
    "active": pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL,
    "sm": pynvml.NVML_GPM_METRIC_SM_UTIL,
    "tensor": pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    "fp64": pynvml.NVML_GPM_METRIC_FP64_UTIL,
    "fp32": pynvml.NVML_GPM_METRIC_FP32_UTIL,
    "fp16": pynvml.NVML_GPM_METRIC_FP16_UTIL,
    "dram": pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
}


class Gpm:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._samples: list[Any] = []  # the latest first
        self._taken = -math.inf
        self._latest: dict[str, float] | None = None
        with contextlib.suppress(pynvml.NVMLError):
            if pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                self._samples = [pynvml.nvmlGpmSampleAlloc() for _ in range(2)]

    @property
    def supported(self) -> bool:
        return bool(self._samples)

    def read(self) -> dict[str, float] | None:
        """Percentages since the last reading. Callers who come close together share one."""
        now = time.monotonic()
        if self._samples and (age_s := now - self._taken) >= MIN_INTERVAL_S:
            self._samples.reverse()
            try:
                pynvml.nvmlGpmSampleGet(self._handle, self._samples[0])
                self._taken, self._latest = now, self._between() if age_s <= MAX_INTERVAL_S else None
            except pynvml.NVMLError:
                self._taken, self._latest = -math.inf, None
        return self._latest

    def _between(self) -> dict[str, float] | None:
        query = pynvml.c_nvmlGpmMetricsGet_t()
        query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_METRICS)
        query.sample2, query.sample1 = self._samples
        for index, identifier in enumerate(_METRICS.values()):
            query.metrics[index].metricId = identifier
        pynvml.nvmlGpmMetricsGet(query)
        found = dict(zip(_METRICS, query.metrics, strict=False))
        if any(metric.nvmlReturn != pynvml.NVML_SUCCESS or not 0 <= metric.value < 110 for metric in found.values()):
            return None
        return {name: min(metric.value, 100.0) for name, metric in found.items()}
