"""Which Python a workload will get, and which packages and environment modules bear on a verdict."""

import itertools
import re
from collections.abc import Iterable

from gitmd.shape import files
from gitmd.shape.command import Workload

MAX_PACKAGES = 64
PREFIXES = (
    "torch- torchvision- triton- pytorch_triton jax- jaxlib- jax_cuda tensorflow- keras- cupy numba- numpy- "
    "onnxruntime tensorrt- vllm- sglang- transformers- diffusers- accelerate- deepspeed- lightning- pytorch_lightning- "
    "flash_attn xformers- openmm- transformer_engine- nvidia_cublas nvidia_cudnn_cu nvidia_nccl nvidia_cuda_runtime"
)
CONDA_VARIABLES = ("HOME", "CONDA_EXE", "MAMBA_ROOT_PREFIX")

_PACKAGE = re.compile(r"([A-Za-z]\w{0,39})-(\d[\w.+!]{0,39})(?:-.*)?", re.ASCII)
_MODULE = re.compile(
    r"(?:^|/)(?:py-)?(cuda|cudnn|nccl|rocm|nvhpc|openmpi|mpich|ucx|pytorch|tensorflow|jax|gromacs|lammps|namd|amber)",
    re.IGNORECASE,
)
_CHANGES_PATH = {"source", ".", "module", "ml"}


def _conda(name: str, variables: dict[str, str]) -> list[str]:
    home, conda, mamba = (variables.get(each) for each in CONDA_VARIABLES)
    roots = (home and f"{home}/.conda", conda and conda.rsplit("/", 2)[0], mamba)
    return [name] if "/" in name else [f"{root}/envs/{name}" for root in roots if root]


def _environments(words: tuple[str, ...], variables: dict[str, str]) -> list[str] | None:
    """The prefixes that the launchers or a shell string may switch to; None if they leave PATH alone."""
    found, in_conda, runs = None, False, "run" in words
    for word, following in itertools.pairwise((*words, "")):
        in_conda |= word in ("conda", "mamba", "micromamba")
        if word.endswith("bin/activate") and not (following and following.isidentifier() and "conda" in word):
            found = [word.removesuffix("bin/activate") + "."]
        elif word.endswith("activate") or (in_conda and word in ("-n", "--name", "-p", "--prefix")):
            found, in_conda = _conda(following, variables), False
        elif word in ("uv", "poetry", "pixi") and runs:
            found = [".pixi/envs/default" if word == "pixi" else ".venv"]
        elif found is None and (word in _CHANGES_PATH or word.startswith("PATH=")):
            found = []
    return found


def pythons(workload: Workload, variables: dict[str, str]) -> list[str]:
    """Programs that may be, or name in their #! line, the workload's Python."""
    program = workload.interpreter or ("python3" if workload.kind == "shell" else workload.entry)
    switched = _environments(workload.wrapping, variables)
    if switched is None or (workload.interpreter and "/" in program):
        return files.places(workload, program) if "/" in program else [program]
    home = variables.get("HOME", "~") + "/"
    prefixes = (home + prefix[2:] if prefix.startswith("~/") else prefix for prefix in switched)
    return [place for prefix in prefixes for place in files.places(workload, f"{prefix}/bin/python")]


def versions(packages: Iterable[str]) -> dict[str, str]:
    """A package that is on the path twice has both its versions."""
    found: dict[str, str] = {}
    for name, version in sorted({(m[1].lower(), m[2]) for m in map(_PACKAGE.fullmatch, packages) if m})[:MAX_PACKAGES]:
        found[name] = f"{found[name]} {version}" if name in found else version
    return found


def modules(loaded: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for module in sorted(loaded.split(":")):
        if match := _MODULE.search(module):
            found.setdefault(f"module {match[1].lower()}", []).append(module)
    return found
