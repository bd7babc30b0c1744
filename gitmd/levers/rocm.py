"""AMD's runtime and matrix libraries. None of these has run on an AMD GPU; like any lever, each needs its proof."""

from gitmd.levers.lever import Lever

_KERNARG, _QUEUES, _BLAS = "HIP_FORCE_DEV_KERNARG", "GPU_MAX_HW_QUEUES", "TORCH_BLAS_PREFER_HIPBLASLT"
_SERIALIZED = ("AMD_SERIALIZE_KERNEL", "HIP_LAUNCH_BLOCKING")

KERNEL_ARGUMENTS = Lever(
    name="device-kernargs",
    treats=frozenset({"unknown", "launch-bound", "host-bound"}),
    variables=(_KERNARG,),
    propose=lambda job: [{_KERNARG: "1"}] if "hip" in job.libraries else [],
    applies_to="HIP programs on AMD GPUs",
    vendor="amd",
    rank_local=True,
)
HARDWARE_QUEUES = Lever(
    name="hardware-queues",
    treats=frozenset({"launch-bound", "transfer-bound", "serialized"}),
    variables=(_QUEUES,),
    propose=lambda job: [{_QUEUES: count} for count in ("2", "8") if "hip" in job.libraries],  # the default is 4
    applies_to="HIP programs on AMD GPUs",
    vendor="amd",
    several=True,
    vetoes=_SERIALIZED,
)
HIPBLASLT = Lever(
    name="hipblaslt",
    treats=frozenset({"compute-bound", "memory-bound"}),
    variables=(_BLAS,),
    propose=lambda job: [{_BLAS: "1"}] if "torch-hip" in job.libraries else [],
    applies_to="PyTorch on AMD GPUs",
    numerics="tolerant",
    vendor="amd",
    vetoes=("TORCH_BLAS_PREFER_CUBLASLT",),
)
