"""What the lever asks of the device's memory."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from ...torchutil.process_state import Unfit

_BUFFER_ID = 7  # CU_POINTER_ATTRIBUTE_BUFFER_ID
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

    def reserve(self, size_bytes: int) -> int:
        """The address of memory that nothing else is given, and that the allocator frees when it runs short."""
        raise NotImplementedError

    def identity(self, address: int) -> int | None:
        """Of the allocation at this address. It never comes again once that has been freed."""
        raise NotImplementedError


class Card(Host):
    def __init__(self) -> None:
        if torch.cuda.get_allocator_backend() != "native":
            raise Unfit("the program has chosen another allocator")
        self.device = torch.device("cuda", torch.cuda.current_device())
        self._driver = ctypes.PyDLL("libcuda.so.1")

    def is_current(self) -> bool:
        """The arena's bytes are used again without waiting, so all copies are on the default stream."""
        index = self.device.index
        return bool(_C._cuda_getDevice() == index and not _C._cuda_getCurrentRawStream(index))

    def peak_bytes(self) -> int:
        return int(_C._cuda_memoryStats(self.device.index)["allocated_bytes"]["all"]["peak"])

    def limit_and_free_bytes(self) -> tuple[int, int]:
        free, total = torch.cuda.mem_get_info(self.device)
        reserved = _C._cuda_memoryStats(self.device.index)["reserved_bytes"]["all"]["current"]
        limit = min(free + reserved, int(torch.cuda.get_per_process_memory_fraction(self.device) * total))
        return limit, limit - reserved

    def reserve(self, size_bytes: int) -> int:
        """In a private pool that is released at once."""
        index, pool = self.device.index, torch.cuda.graph_pool_handle()
        _C._cuda_beginAllocateCurrentThreadToPool(index, pool)
        try:
            return int(torch.UntypedStorage(size_bytes, device=self.device).data_ptr())
        finally:
            _C._cuda_endAllocateToPool(index, pool)
            _C._cuda_releasePool(index, pool)

    def identity(self, address: int) -> int | None:
        answer = ctypes.c_uint64()
        failed = self._driver.cuPointerGetAttribute(ctypes.byref(answer), _BUFFER_ID, ctypes.c_uint64(address))
        return None if failed else answer.value
