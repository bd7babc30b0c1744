"""cuDNN times its algorithms for each new shape. It remembers them for good, so this can be proved only by trial."""

from __future__ import annotations

import torch

from .live import LiveGate
from .patch import Patch


class Lever:
    def __init__(self, gate: LiveGate) -> None:
        self.patches: list[Patch] = []
        self._is_ours = gate.tolerance is not None and not torch._C._get_cudnn_benchmark()
        if self._is_ours:
            torch._C._set_cudnn_benchmark(True)
        self.watch()

    def watch(self) -> None:
        """What the program sets later stands too."""
        self._is_ours &= torch._C._get_cudnn_benchmark()
        if torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms():
            self.close()

    def close(self) -> None:
        if self._is_ours:
            torch._C._set_cudnn_benchmark(False)
        self._is_ours = False
