"""What the lever asks of the device's memory."""

from __future__ import annotations

from typing import Any

import torch

from ...torchutil import process_state, released_memory

_C = torch._C


class Host:
    """For a build without CUDA. Its memory counts as endless, so no arena is made."""

    device: Any = torch.device("cpu")

    def is_current(self) -> bool:
        return True

    def peak_bytes(self) -> int:
        """The most that the job's tensors have taken at once."""
        return 0

    def limit_and_free_bytes(self) -> tuple[int, int]:
        """What PyTorch's allocator could hold in all, and how much more than it holds now."""
        return 1 << 60, 0


class Card(Host):
    def __init__(self) -> None:
        released_memory.require_native_allocator()
        self.device = torch.device("cuda", torch.cuda.current_device())

    def is_current(self) -> bool:
        """The arena's bytes are used again without waiting, so all copies are on the default stream."""
        return process_state.is_on_default_stream(self.device)

    def peak_bytes(self) -> int:
        return int(_C._cuda_memoryStats(self.device.index)["allocated_bytes"]["all"]["peak"])

    def limit_and_free_bytes(self) -> tuple[int, int]:
        free, total = torch.cuda.mem_get_info(self.device)
        reserved = released_memory.reserved_bytes(self.device)
        limit = min(free + reserved, int(torch.cuda.get_per_process_memory_fraction(self.device) * total))
        return limit, limit - reserved

    def reserve(self, size_bytes: int) -> int:
        """The address of memory that nothing else is given, and that the allocator frees when it runs short."""
        return released_memory.reserve(self.device, size_bytes)

    def identity(self, address: int) -> int | None:
        return released_memory.identity(address)
