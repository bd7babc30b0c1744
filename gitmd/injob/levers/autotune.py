"""cuDNN times its algorithms for each new shape. It remembers them for good, so this can be proved only by trial."""

from __future__ import annotations

import torch

from ..gate.lever import LeverProtocol
from ..gate.live_gate import LiveGate


class Lever(LeverProtocol):
    def __init__(self, gate: LiveGate) -> None:
        self._is_ours = gate.tolerance is not None and not torch._C._get_cudnn_benchmark()
        if self._is_ours:
            torch._C._set_cudnn_benchmark(True)
        self.poll()

    def poll(self) -> None:
        """What the program sets later stands too."""
        self._is_ours &= torch._C._get_cudnn_benchmark()
        if torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms():
            self.close()

    def close(self) -> None:
        if self._is_ours:
            torch._C._set_cudnn_benchmark(False)
        self._is_ours = False
