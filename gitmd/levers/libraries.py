"""Which libraries that levers act on a program loads, told from the paths of its shared objects."""

import re
from collections.abc import Iterable

_PATTERNS = {
    "cuda": r"/libcuda\.so",
    "cublas": r"/libcublas\.so",
    "torch": r"/libtorch_cuda\.so",
    "hip": r"/libamdhip64[^/]*\.so",
    "torch-hip": r"/libtorch_hip\.so",
    "triton": r"/libtriton\.so",
    "jax": r"/jaxlib/",
    "cupy": r"/cupy/",
    "threads": r"/lib(gomp|i?omp|mkl_|\w*openblas|blis)[^/]*$",
    "intel": r"/lib(mkl_|intlc|ifcore|svml)[^/]*$",
    "nccl": r"/libnccl\.so",
    "openmpi": r"/libopen-pal\.so",
    "mpich": r"/libmpich\.so|/libmpi\.so\.12$",
    "ucx": r"/libucp\.so",
    "glibc": r"/libc\.so\.6$",
}


def recognise(paths: Iterable[str]) -> frozenset[str]:
    unique = set(paths)
    return frozenset(name for name, pattern in _PATTERNS.items() if any(re.search(pattern, path) for path in unique))
