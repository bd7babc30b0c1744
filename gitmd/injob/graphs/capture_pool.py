"""CUDA graphs whose memory PyTorch may take back at any time.

A graph's pool is released as soon as it is captured. Nothing else allocates from it, so its addresses stay good until
the allocator runs short or the program empties the cache. Both free every released pool, and so also a small marker
pool, which is looked up in the driver before each replay.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..torchutil import tensor_compare
from ..torchutil.process_state import Unfit, unheard

MAX_SHARE = 0.2  # of the card, for all graphs
MIN_FREE_SHARE = 0.25
_BUFFER_ID, _NON_BLOCKING = 7, 1  # CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_STREAM_NON_BLOCKING
_C = torch._C


class _SyncWarnings:
    """Stands where a warning filter has its pattern."""

    def __init__(self) -> None:
        self.count = 0

    def match(self, text: str) -> bool:
        self.count += text.startswith("called a synchronizing CUDA operation")
        return text.startswith(("called a synchronizing CUDA operation", "Synchronization debug mode"))


class Card:
    def __init__(self) -> None:
        if torch.cuda.get_allocator_backend() != "native":
            raise Unfit("the program has chosen another allocator")
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.generator = torch.cuda.default_generators[self.device.index]
        self.total_bytes = torch.cuda.get_device_properties(self.device).total_memory
        self._driver, self._answer = ctypes.PyDLL("libcuda.so.1"), ctypes.c_uint64()
        self._stream: Any = None
        self._marker: tuple[int, int | None] = (0, -1)
        self._held_bytes = 0

    def is_current(self) -> bool:
        """Graphs share cuBLAS's workspace, so they all run on the default stream."""
        index = self.device.index
        return bool(_C._cuda_getDevice() == index and not _C._cuda_getCurrentRawStream(index))

    def _identity(self, address: int) -> int | None:
        failed = self._driver.cuPointerGetAttribute(ctypes.byref(self._answer), _BUFFER_ID, ctypes.c_uint64(address))
        return None if failed else self._answer.value

    def holds(self, marker: Any) -> bool:
        return bool(self._identity(marker[0]) == marker[1])

    @contextlib.contextmanager
    def never_waiting(self, found: list[str]) -> Iterator[None]:
        """Adds to `found` if the host waits for the GPU meanwhile, as `.item()` and `if tensor:` make it."""
        with unheard(syncs := _SyncWarnings()):
            try:
                _C._cuda_set_sync_debug_mode(1)
                yield
            finally:
                _C._cuda_set_sync_debug_mode(0)
                found += ["waits for the GPU"] * syncs.count

    def has_room(self) -> bool:
        """For a graph and its checks, each of which may need as much as the job does."""
        peak = torch.cuda.max_memory_allocated(self.device)
        return tensor_compare.has_room(self.device, int(max(peak, MIN_FREE_SHARE * self.total_bytes / 2)))

    def reclaim(self, used_bytes: int) -> None:
        """Frees the pools of graphs that are gone, and with them all the others, once they fill half the cap."""
        if self._held_bytes - used_bytes > MAX_SHARE * self.total_bytes / 2 and self.holds(self._marker):
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _allocating(self, pool: Any, releases: contextlib.ExitStack) -> Iterator[None]:
        _C._cuda_beginAllocateCurrentThreadToPool(self.device.index, pool)
        releases.callback(_C._cuda_releasePool, self.device.index, pool)
        try:
            yield
        finally:
            _C._cuda_endAllocateToPool(self.device.index, pool)

    def _mark(self) -> None:
        if self._stream is None:  # not one of PyTorch's, which it hands to the program too
            if self._driver.cuStreamCreate(ctypes.byref(handle := ctypes.c_void_p()), _NON_BLOCKING):
                raise Unfit("gets no stream to capture on")
            self._stream = torch.cuda.ExternalStream(handle.value, self.device)
        if not self.holds(self._marker):
            with contextlib.ExitStack() as releases, self._allocating(torch.cuda.graph_pool_handle(), releases):
                address = torch.empty(1, device=self.device).data_ptr()
            if (identity := self._identity(address)) is None:
                raise Unfit("has memory that the driver cannot identify")
            self._marker, self._held_bytes = (address, identity), 0

    def _begin(self, pool: Any) -> Any:
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False):  # it makes the generator's own tensors, which outlive the graph
            graph.capture_begin(pool, capture_error_mode="thread_local")
        return graph

    def _capture_one(self, run: Callable[[], list[Any]], allocating: Any) -> tuple[Any, list[Any]]:
        graph = self._begin(own_pool := torch.cuda.graph_pool_handle())  # which it releases itself, and so stays empty
        try:
            with allocating:
                results = run()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                self._repair(own_pool)
                raise
        return graph, results

    def _repair(self, pool: Any) -> None:
        """A failed capture leaves the allocator and the generator believing that it goes on."""
        with contextlib.suppress(RuntimeError):
            _C._cuda_endAllocateToPool(self.device.index, pool)
        self._begin(torch.cuda.graph_pool_handle()).capture_end()

    def _borrow(self, owned: Sequence[Any]) -> list[Any]:
        storages: dict[int, Any] = {}
        for storage in (tensor.untyped_storage() for tensor in owned):
            borrowed = _C._construct_storage_from_data_pointer(storage.data_ptr(), self.device, storage.nbytes())
            storages.setdefault(storage._cdata, borrowed)
        return [tensor_compare.placed(storages[tensor.untyped_storage()._cdata], tensor) for tensor in owned]

    def capture(self, runs: Sequence[Callable[[], list[Any]]]) -> tuple[Any, int, list[tuple[Any, list[Any]]]]:
        """The marker, the bytes taken, and for each run its graph and the tensors that a replay fills."""
        self._mark()
        before, pool = torch.cuda.memory_reserved(self.device), torch.cuda.graph_pool_handle()
        torch.cuda.current_stream().synchronize()  # beginning a capture resets the seed that running graphs read
        with contextlib.ExitStack() as releases, torch.cuda.stream(self._stream):
            releases.callback(self._stream.synchronize)
            captured = [self._capture_one(run, self._allocating(pool, releases)) for run in runs]
        taken = torch.cuda.memory_reserved(self.device) - before
        self._held_bytes += taken
        if self._held_bytes > MAX_SHARE * self.total_bytes:
            raise Unfit("needs more memory than graphs may take")
        return self._marker, taken, [(graph, self._borrow(results)) for graph, results in captured]
