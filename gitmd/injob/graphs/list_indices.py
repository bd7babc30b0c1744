"""`x[:, [-1]]` copies its list to the GPU and waits for that, and so for the whole of a replay before it. With the list
copied in the background, the host prepares the next replay meanwhile."""

from __future__ import annotations

from typing import Any

import torch

from ..gate.patch import Patch
from ..torchutil import process_state
from ..torchutil.process_state import PASS
from ..torchutil.tensor_compare import Tensor
from .context import Context

MAX_LENGTH = 4096  # the driver takes up to 64 KiB from ordinary memory without waiting
MAX_MISSES = 2000  # subscripts, less 20 for each that has gained. Each costs about a microsecond.


def _is_short_list(part: Any) -> bool:
    return type(part) is list and len(part) <= MAX_LENGTH and set(map(type, part)) == {int}


class ListIndices:
    """Stands in front of every tensor's subscripts only for as long as enough of them have lists."""

    def __init__(self, context: Context) -> None:
        self._context, self._misses = context, 0
        self._patch: Patch | None = None

    def start(self) -> None:
        self._misses = 0
        if self._patch is None and "__getitem__" not in vars(torch.Tensor):
            self._patch = Patch(torch.Tensor, "__getitem__", [self._context.graphs], self._index, self._count)
            self._patch.apply()

    def stop(self) -> None:
        if self._patch:
            self._patch.undo()
            self._patch = None

    def _count(self, _: Tensor) -> bool:
        self._misses += 1
        if self._misses > MAX_MISSES:
            self.stop()
        return True

    def _index(self, original: Any, tensor: Tensor, key: Any, /) -> Any:
        parts, context = key if type(key) is tuple else (key,), self._context
        if list not in map(type, parts) or tensor.device != context.card.device:
            return PASS
        self._misses = max(0, self._misses - 20)
        if not (context.graphs.was_on and process_state.is_plain() and context.card.is_current()):
            return PASS
        if torch._C._has_torch_function(parts) or not all(_is_short_list(p) for p in parts if type(p) is list):
            return PASS
        if context.card.holds_pinned_memory():  # the program may rely on the wait without knowing it
            return PASS
        try:
            sent = [_sent(part, tensor.device) if type(part) is list else part for part in parts]
        except (OverflowError, RuntimeError, ValueError):  # PyTorch's own code says why
            return PASS
        return process_state.as_program(original, tensor, tuple(sent))


def _sent(numbers: list[int], device: Any) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
