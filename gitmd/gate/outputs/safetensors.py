"""safetensors. Its library checks the file; tensors are then mapped, since it gives NumPy no 8-bit floats."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gitmd.gate.outputs.parts import MAX_STREAMED_BYTES, Format, Part, dtype_named

_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
}  # the others are compared as bytes


def _read(path: Path) -> Iterator[Part]:
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        names, metadata = sorted(file.keys()), file.metadata() or {}
    yield [each for pair in sorted(metadata.items()) for each in pair]
    whole = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(whole[:8].tobytes(), "little")
    header = json.loads(whole[8:start].tobytes())
    for name in names:
        kind, shape, (first, last) = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
        yield [name, kind, str(shape)]
        yield whole[start + first : start + last].view(dtype_named(_TYPES.get(kind, "uint8")))


FORMAT = Format("safetensors", lambda head: head[4:9] == b"\0\0\0\0{", _read, MAX_STREAMED_BYTES, np.isnan)
