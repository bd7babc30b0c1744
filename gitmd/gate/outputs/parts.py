"""What a format's reader gives to the comparison."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Part = list[str] | Array | str
"""Labels, which are names, shapes and strings; numbers; or the whole of a text file. Only floats get a tolerance."""

BLOCK = 1 << 20  # numbers held in memory at a time
MAX_STREAMED_BYTES = 64 << 30  # read in blocks, so this bounds the time and not the memory
MAX_LOADED_BYTES = 256 << 20  # held in memory, which counts against the job's limit


class Unreadable(Exception):
    """The message follows the file's name in the ledger, so it quotes nothing from the file."""


@dataclass(frozen=True)
class Format:
    name: str
    recognises: Callable[[bytes], bool]  # from the first 4096 bytes
    read: Callable[[Path], Iterator[Part]]
    max_bytes: int
    invalid: Callable[[Array], Array] | None = None  # marks the floats that show a failed computation


def limit(size: int, max_bytes: int, what: str) -> None:
    if size > max_bytes:
        amount = f"{max_bytes >> 30} GiB" if max_bytes >> 30 else f"{max_bytes >> 20} MiB"
        raise Unreadable(f"is over the limit of {amount} for {what}")


def not_finite(values: Array) -> Array:
    return ~np.isfinite(values)


def is_float(values: Array) -> bool:
    return values.dtype.kind in "fc" or values.dtype.name.startswith(("bfloat", "float"))


def dtype_named(name: str) -> np.dtype[Any]:
    """NumPy's types, and bfloat16 and the 8-bit floats."""
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name, name))


def blocks(values: Array) -> Iterator[Array]:
    """In row-major order, whatever the strides."""
    flat = values.reshape(-1) if values.flags.c_contiguous else values.flat
    for start in range(0, values.size, BLOCK):
        yield np.asarray(flat[start : start + BLOCK])


def of_array(values: Array) -> Iterator[Part]:
    """An array of records goes field by field, and strings become labels."""
    yield [f"{values.dtype} {values.shape}"]
    if values.dtype.names:
        for field in values.dtype.names:
            yield from of_array(values[field])
    elif values.dtype.kind in "SU":
        for block in blocks(values):
            yield [each.decode("latin-1") if isinstance(each, bytes) else each for each in block.tolist()]
    else:
        yield values
