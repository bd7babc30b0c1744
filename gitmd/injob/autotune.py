"""cuDNN times its algorithms for each new shape. It remembers them for good, so this can be proved only by trial."""

from __future__ import annotations

import torch

from . import hooks
from .live import LiveGate


class Lever:
    def __init__(self, gate: LiveGate) -> None:
        self.patches: list[hooks.Patch] = []
        self._was_on = torch._C._get_cudnn_benchmark()
        is_set = torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms()
        if gate.tolerance is not None and not is_set:
            torch._C._set_cudnn_benchmark(True)

    def close(self) -> None:
        torch._C._set_cudnn_benchmark(self._was_on)
