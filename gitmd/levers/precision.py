"""Matrix products on tensor cores. All of these change result bits."""

from gitmd.levers.lever import Lever, Settings, Situation

_TF32 = {"torch": "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "cupy": "CUPY_TF32"}
_DOUBLE, _SINGLE = "CUBLAS_EMULATE_DOUBLE_PRECISION", "CUBLAS_EMULATE_SINGLE_PRECISION"
_AMPERE, _BLACKWELL = (8, 0), (10, 0)
_HIP_TF32, _CDNA3 = "HIPBLASLT_ALLOW_TF32", (9, 4)  # some releases of PyTorch for ROCm need both switches


def _tf32(job: Situation) -> list[Settings]:
    if job.vendor == "amd":
        return (
            [{_TF32["torch"]: "1", _HIP_TF32: "1"}] if "torch-hip" in job.libraries and job.capability == _CDNA3 else []
        )
    settings = {variable: "1" for library, variable in _TF32.items() if library in job.libraries}
    return [settings] if settings and (job.capability or _AMPERE) >= _AMPERE else []


def _emulation(job: Situation) -> list[Settings]:
    capability = job.capability or _AMPERE
    if "cublas" not in job.libraries or capability < _AMPERE:
        return []
    return [{_DOUBLE: "1"}, {_SINGLE: "1"}] if capability >= _BLACKWELL else [{_DOUBLE: "1"}]


TF32 = Lever(
    name="tf32",
    treats=frozenset({"compute-bound", "memory-bound"}),
    variables=(*_TF32.values(), _HIP_TF32),
    propose=_tf32,
    applies_to="PyTorch or CuPy on Ampere or later, or PyTorch on an MI300",
    numerics="tolerant",
    vetoes=("NVIDIA_TF32_OVERRIDE",),
)
EMULATION = Lever(
    name="cublas-emulation",
    treats=frozenset({"compute-bound"}),
    variables=(_DOUBLE, _SINGLE),
    propose=_emulation,
    applies_to="cuBLAS on Ampere or later",
    vendor="nvidia",
    several=True,
    numerics="tolerant",
)
