"""A buffer for copies that PyTorch may take back at any time, so that it can never cost the job its memory.

On a GPU the buffer lies in a private pool that has already been released. Nothing else allocates from that pool, so its
bytes stay good until the allocator runs short or the program empties the cache; both free it. The driver's identity of
the address tells whether that has happened. So allocate nothing between `is_there` and a use of the buffer.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import torch

from ..torchutil import process_state
from ..torchutil.tensor_compare import Tensor

_BUFFER_ID = 7  # CU_POINTER_ATTRIBUTE_BUFFER_ID
_C = torch._C


@functools.cache
def _driver() -> Any:
    return ctypes.PyDLL("libcuda.so.1")


def _identity(address: int) -> int | None:
    answer = ctypes.c_uint64()
    failed = _driver().cuPointerGetAttribute(ctypes.byref(answer), _BUFFER_ID, ctypes.c_uint64(address))
    return None if failed else answer.value


def _released_storage(device: Any, size_bytes: int) -> Any:
    if torch.cuda.get_allocator_backend() != "native":
        raise process_state.Unfit("the program has chosen another allocator")
    pool = torch.cuda.graph_pool_handle()
    _C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        address = torch.empty(size_bytes, dtype=torch.uint8, device=device).data_ptr()
    finally:
        _C._cuda_endAllocateToPool(device.index, pool)
        _C._cuda_releasePool(device.index, pool)
    return _C._construct_storage_from_data_pointer(address, device, size_bytes)


class SpareMemory:
    """For use on one device and stream. On the host it is ordinary memory, freed with this object."""

    def __init__(self, device: Any, size_bytes: int) -> None:
        self.device, self.size_bytes, self.stream = device, size_bytes, process_state.stream()
        self.is_reclaimable = device.type == "cuda"
        self._storage = (
            _released_storage(device, size_bytes) if self.is_reclaimable else torch.UntypedStorage(size_bytes)
        )
        self._identity = _identity(self._storage.data_ptr()) if self.is_reclaimable else 0
        if self._identity is None:
            raise process_state.Unfit("has memory that the driver cannot identify")

    def is_there(self) -> bool:
        """Not if another thread uses PyTorch: it could make the allocator take the buffer in the middle of a use."""
        if not self.is_reclaimable:
            return True
        return process_state.State.is_alone() and _identity(self._storage.data_ptr()) == self._identity

    def place(self, offset_bytes: int, like: Tensor) -> Tensor:
        """A tensor in the buffer, with the dtype, shape and strides of a dense one."""
        with torch.inference_mode(False):
            empty = torch.empty(0, dtype=like.dtype, device=self.device)
            return empty.set_(self._storage, offset_bytes // like.element_size(), like.shape, like.stride())
