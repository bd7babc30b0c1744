"""Prints one line for each thing that a generated program can observe. Standalone scripts begin with this text."""

import enum
import os
import random
import re
import zlib

import numpy as np
import torch


def begin(device, seed):
    torch.set_num_threads(1)
    if device == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def describe_tensor(path, tensor, first_paths):
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._C._functorch.is_legacy_batchedtensor(tensor):
        return "a tensor that escaped from a transform, and has no storage"
    storage = tensor.untyped_storage()
    data = tensor.detach().cpu()
    data = data.view(torch.int16) if data.dtype == torch.bfloat16 else data
    owner = first_paths.setdefault(("storage", storage.data_ptr()), path) if storage.nbytes() else path
    return (
        f"{type(tensor).__name__} {tensor.dtype} {tensor.device.type} shape={tuple(tensor.shape)} "
        f"strides={tensor.stride()} offset={tensor.storage_offset()} storage={storage.nbytes()} "
        f"requires_grad={tensor.requires_grad} leaf={tensor.is_leaf} inference={tensor.is_inference()} "
        f"bytes={zlib.crc32(data.numpy().tobytes()):08x}" + (f" shares {owner}" if owner != path else "")
    )


def members(value):
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, torch.nn.Module):
        public = {name: each for name, each in vars(value).items() if not name.startswith("_")}
        return public | value._parameters | value._buffers | value._modules
    if isinstance(value, torch.distributions.Distribution):
        return vars(value)
    return {} if callable(value) else getattr(value, "__dict__", {})


def describe(path, value, first_paths):
    """Yields paths with their facts. `first_paths` holds where each object and storage was first met."""
    if value is None or isinstance(value, int | float | str | enum.Enum | np.generic):
        yield path, repr(value)
    elif not isinstance(value, tuple) and first_paths.setdefault(id(value), path) != path:
        yield path, f"is {first_paths[id(value)]}"
    elif isinstance(value, torch.Tensor):
        yield path, describe_tensor(path, value, first_paths)
    elif isinstance(value, np.ndarray):
        yield path, f"array {value.dtype} {value.shape} {value.strides} bytes={zlib.crc32(value.tobytes()):08x}"
    else:
        inside = members(value)
        yield path, f"{type(value).__name__} of {len(inside)}"
        for name, each in inside.items():
            yield from describe(f"{path}.{name}", each, first_paths)


def see(when, **values):
    first_paths = {}
    facts = [fact for name, value in values.items() for fact in describe(name, value, first_paths)]
    print("\n".join(f"step {when}, {path}: {text}" for path, text in facts))


def see_streams(when, device):
    _, key, *rest = np.random.get_state()
    see(
        when,
        python_stream=hash(random.getstate()[1]),
        numpy_stream=f"{zlib.crc32(key.tobytes())} {rest}",
        host_stream=torch.get_rng_state(),
        device_stream=torch.cuda.get_rng_state() if device == "cuda" else None,
        modes=f"grad={torch.is_grad_enabled()} autocast={torch.is_autocast_enabled(device)}",
    )


def see_error(when, error):
    text = re.sub(r"version \d+", "version N", str(error))
    text = re.sub(r"([Oo]utput) \d+ of [\w:]+|[\w:]+Backward\w*", "NODE", text)
    see(when, raised=f"{type(error).__name__}: {re.sub(r'0x[0-9a-f]+', 'ADDRESS', text)}")
