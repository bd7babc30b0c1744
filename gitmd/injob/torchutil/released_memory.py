"""GPU memory that PyTorch's allocator may take back at any time, so that it can never cost the job its own.

It lies in a private pool that has been released. Nothing else allocates from that pool, so its bytes stay good until
the allocator runs short or the program empties the cache. Both free every released pool. The driver's identity of an
address tells whether that has happened, so allocate nothing between asking for it and using the memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from . import releases
from .process_state import Unfit

BLOCK_BYTES = 512  # to which the allocator aligns its blocks
_BUFFER_ID = 7  # CU_POINTER_ATTRIBUTE_BUFFER_ID
_C = torch._C


@functools.cache
def driver() -> Any:
    """Its calls keep the interpreter's lock."""
    return ctypes.PyDLL("libcuda.so.1")


def require_native_allocator() -> None:
    """Only PyTorch's own caching allocator treats released pools this way."""
    if torch.cuda.get_allocator_backend() != "native":
        raise Unfit("the program has chosen another allocator")


def identity(address: int) -> int | None:
    """Of the allocation at this address, or None if there is none. It never comes again once that has been freed."""
    answer = ctypes.c_uint64()
    failed = driver().cuPointerGetAttribute(ctypes.byref(answer), _BUFFER_ID, ctypes.c_uint64(address))
    return None if failed else answer.value


@contextlib.contextmanager
def allocating(device: torch.device, pool: Any, releasing: contextlib.ExitStack) -> Iterator[None]:
    """Sends this thread's allocations to `pool`. Closing `releasing` releases it."""
    releases.begin_pool(device.index, pool)
    releasing.callback(_C._cuda_releasePool, device.index, pool)
    try:
        yield
    finally:
        releases.end_pool(device.index, pool)


def reserve(device: torch.device, size_bytes: int) -> int:
    """The address of memory in a pool of its own, which is released at once."""
    with contextlib.ExitStack() as at_once, allocating(device, torch.cuda.graph_pool_handle(), at_once):
        return int(torch.UntypedStorage(size_bytes, device=device).data_ptr())


def aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % BLOCK_BYTES


def packed_offsets(sizes: Iterable[int]) -> list[int]:
    """Where each part begins in one buffer, and where that ends."""
    return [0, *itertools.accumulate(map(aligned, sizes))]


def reserved_bytes(device: torch.device) -> int:
    """All that the allocator holds."""
    return int(_C._cuda_memoryStats(device.index)["reserved_bytes"]["all"]["current"])
