"""PyTorch's caching allocator: growing segments in place saves the stalls of freeing and allocating again."""

from gitmd.levers.lever import Lever

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")  # the second is the older name

ALLOCATOR = Lever(
    name="allocator",
    treats=frozenset({"host-bound", "sync-bound", "memory-bound"}),
    variables=_VARIABLES,
    propose=lambda job: [dict.fromkeys(_VARIABLES, "expandable_segments:True")] if "torch" in job.libraries else [],
    applies_to="PyTorch on an NVIDIA GPU",
    vendor="nvidia",
)
