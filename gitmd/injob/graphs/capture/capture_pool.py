"""CUDA graphs whose memory PyTorch may take back at any time.

A graph's pool is released once nothing more will be captured into it. Nothing else allocates from it, so its addresses
stay good until the allocator runs short or the program empties the cache. Both free every released pool, and so also a
small marker pool, which is looked up in the driver before each replay.

Graphs that keep nothing between replays share one pool, inputs included, and that is released when it has grown large.
Not so in a threaded program, where another thread could make the allocator free it in the middle of a replay.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ...torchutil import process_state, released_memory, releases, tensor_compare
from ...torchutil.process_state import Unfit
from ...torchutil.tensor_compare import Tensor
from ...torchutil.weak_set import WeakSet

MAX_SHARE = 0.35  # of the card, for all graphs
MIN_FREE_SHARE = 0.25
MAX_SHARED_BYTES = 256 << 20
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_C = torch._C


class Pool:
    def __init__(self, holds: Callable[[Any], bool], handle: Any) -> None:
        self._holds, self.handle, self.bytes = holds, handle, 0
        self.marker: object = None  # from when it is released

    @property
    def is_lost(self) -> bool:
        return self.marker is not None and not self._holds(self.marker)


class Captured(NamedTuple):
    """The tensors do not own their memory."""

    pool: Pool
    graphs: list[Any]
    statics: list[Tensor]
    results: list[list[Tensor]]  # of each graph


def activity() -> int:
    """How many tensors the program has allocated on GPUs so far. Safe on any thread."""
    devices = [index for index in range(torch.cuda.device_count()) if _C._cuda_hasPrimaryContext(index)]
    is_ready = torch.cuda.is_initialized()
    return sum(_C._cuda_memoryStats(index)["allocation"]["all"]["allocated"] for index in devices if is_ready)


class Card:
    def __init__(self) -> None:
        released_memory.require_native_allocator()
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.generator = torch.cuda.default_generators[self.device.index]
        self.total_bytes = torch.cuda.get_device_properties(self.device).total_memory
        self._stream: Any = None
        self._default_stream, self._event = torch.cuda.default_stream(self.device), torch.cuda.Event()
        self._marker: tuple[int, int | None] = (0, -1)
        self._prepared = threading.local()
        self._shared: tuple[Pool, contextlib.ExitStack] | None = None  # and what releases it
        self._released, self._released_bytes = WeakSet[Pool](), 0

    def is_current(self) -> bool:
        """Graphs share cuBLAS's workspace, so they all run on the default stream."""
        return process_state.is_on_default_stream(self.device)

    def holds(self, marker: Any) -> bool:
        return bool(released_memory.identity(marker[0]) == marker[1])

    def mark(self) -> Any:
        """An event that the GPU reaches once it has done all that it has been given so far."""
        self._event.record(self._default_stream)
        return self._event

    def random_position(self) -> Any:
        return self.generator.get_offset()

    def rewind(self, position: Any) -> None:
        """Through a twin that shares its state, because setting the generator itself resets the dropout of RNNs."""
        self.generator.graphsafe_get_state().set_offset(position)

    def cached_cast(self, weight: Tensor) -> Tensor:
        """The very tensor that autocast gives every use of this weight until its context ends."""
        cast = torch.einsum("...->...", weight)
        return cast if cast._base is None else cast._base

    def has_room(self) -> bool:
        """For a graph and its checks, each of which may need as much as the job does."""
        peak = torch.cuda.max_memory_allocated(self.device)
        return tensor_compare.has_room(self.device, int(max(peak, MIN_FREE_SHARE * self.total_bytes / 2)))

    def _make_room(self) -> None:
        """Frees the pools of graphs that are gone, and with them all the others, once they fill half the cap."""
        if not self.holds(self._marker):
            self._released_bytes = 0
        used_bytes = sum(pool.bytes for pool in self._released if not pool.is_lost)
        if self._released_bytes - used_bytes > MAX_SHARE * self.total_bytes / 2:
            torch.cuda.empty_cache()
        elif self._released_bytes > MAX_SHARE * self.total_bytes:
            raise Unfit("needs more memory than graphs may take")

    def _prepare_stream(self) -> None:
        if self._stream is None:  # not one of PyTorch's, which it hands to the program too
            if released_memory.driver().cuStreamCreate(ctypes.byref(handle := ctypes.c_void_p()), _NON_BLOCKING):
                raise Unfit("gets no stream to capture on")
            self._stream = torch.cuda.ExternalStream(handle.value, self.device)
        if not vars(self._prepared):  # cuBLAS's workspaces live for good, so not in a graph's pool
            self._prepared.has_workspace = True
            with torch.cuda.stream(self._stream), _C._DisableAutocast():
                square = torch.zeros(16, 16, dtype=torch.float32, device=self.device)
                torch.addmm(square[0], square @ square, square)

    def _release(self, pool: Pool, releasing: contextlib.ExitStack) -> None:
        if not self.holds(self._marker):
            address = released_memory.reserve(self.device, 1)
            self._marker, self._released_bytes = (address, released_memory.identity(address) or -1), 0
        pool.marker = self._marker
        self._released.add(pool)
        self._released_bytes += pool.bytes
        releasing.close()

    def release_shared(self) -> None:
        if self._shared:
            shared, self._shared = self._shared, None
            self._release(*shared)

    @property
    def shared_bytes(self) -> int:
        return self._shared[0].bytes if self._shared else 0

    def drop_shared(self) -> None:
        """Releases it, and its graphs count as lost at once."""
        if self._shared:
            (pool, releasing), self._shared = self._shared, None
            pool.marker = 0, -1
            releasing.close()

    def _begin(self, pool: Any) -> Any:
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False):  # it makes the generator's own tensors, which outlive the graph
            graph.capture_begin(pool, capture_error_mode="thread_local")
        return graph

    def _capture_one(self, run: Callable[[], list[Tensor]], allocating: Any) -> tuple[Any, list[Tensor]]:
        """An operator that would wait for the GPU raises before it can spoil the capture."""
        graph = self._begin(own_pool := torch.cuda.graph_pool_handle())  # which it releases itself, and so stays empty
        try:
            _C._cuda_set_sync_debug_mode(2)
            with allocating, releases.passing_over(self.device.index, own_pool):
                results = run()
        finally:
            _C._cuda_set_sync_debug_mode(0)
            try:
                graph.capture_end()
            except RuntimeError:
                self._repair(own_pool)
                raise
        return graph, results

    def _repair(self, pool: Any) -> None:
        """A failed capture leaves the allocator and the generator believing that it goes on."""
        with contextlib.suppress(RuntimeError):
            releases.end_pool(self.device.index, pool)
        self._begin(torch.cuda.graph_pool_handle()).capture_end()

    def _borrow(self, tensor: Tensor) -> Tensor:
        owned = tensor.untyped_storage()
        borrowed = _C._construct_storage_from_data_pointer(owned.data_ptr(), tensor.device, owned.nbytes())
        return tensor_compare.placed(borrowed, tensor)

    def capture(
        self, allocate: Callable[[], list[Tensor]], runs: Sequence[Callable[[], list[Tensor]]], is_private: bool
    ) -> Captured:
        """`allocate` makes the inputs. With `is_private`, no other graph touches the memory of these."""
        self._prepare_stream()
        self._make_room()
        shared = None if is_private else self._shared
        pool, releasing = shared or (Pool(self.holds, torch.cuda.graph_pool_handle()), contextlib.ExitStack())
        self._shared = self._shared if is_private else (pool, releasing)
        allocating = functools.partial(released_memory.allocating, self.device, pool.handle, releasing)
        before = released_memory.reserved_bytes(self.device)
        torch.cuda.current_stream().synchronize()  # beginning a capture resets the seed that running graphs read
        try:
            with torch.cuda.stream(self._stream):
                with allocating():
                    statics = allocate()
                graphs, results = zip(*(self._capture_one(run, allocating()) for run in runs))
            borrowed = [list(map(self._borrow, tensors)) for tensors in (statics, *results)]
            return Captured(pool, list(graphs), borrowed[0], borrowed[1:])
        finally:
            self._stream.synchronize()
            pool.bytes += max(0, released_memory.reserved_bytes(self.device) - before)
            if is_private:
                self._release(pool, releasing)
            elif pool.bytes > MAX_SHARED_BYTES and not process_state.State.is_threaded:
                self.release_shared()
