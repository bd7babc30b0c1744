"""The formats that can be read. They are told by content, and each imports its library only when it reads."""

from collections.abc import Iterator
from pathlib import Path

from gitmd.gate.outputs import archives, events, hdf5, npy, parquet, pickles, pytorch, safetensors, text
from gitmd.gate.outputs.parts import Format, Part, Unreadable, blocks, is_float, limit

FORMATS = (  # the first that recognises a file reads it
    npy.NPY,
    pytorch.ZIP,
    npy.NPZ,
    pytorch.LEGACY,
    safetensors.FORMAT,
    events.FORMAT,
    pickles.FORMAT,
    hdf5.FORMAT,
    parquet.FORMAT,
    archives.GZIP,
    archives.TAR,
    archives.ZIP,
    text.FORMAT,
)


def identify(path: Path) -> Format:
    with path.open("rb") as file:
        head = file.read(4096)
    for each in FORMATS:
        if each.recognises(head):
            return each
    raise Unreadable("is in no format that gitm reads")


def read(path: Path) -> Iterator[Part]:
    """Raises Unreadable, possibly after some parts."""
    found = identify(path)
    limit(path.stat().st_size, found.max_bytes, found.name)
    yield [found.name]
    try:
        yield from found.read(path)
    except Unreadable:
        raise
    except ImportError as error:
        raise Unreadable(f"cannot be read as {found.name}: gitm's Python cannot import {error.name}") from None
    except Exception as error:  # each library has its own errors for a damaged file, and they quote it
        kind = type(error).__name__
        raise Unreadable(f"cannot be read as {found.name}: it is damaged or unsupported ({kind})") from None


def is_valid(path: Path) -> bool:
    """False if a number shows a failed computation. A file that cannot be read shows nothing."""
    try:
        if (invalid := identify(path).invalid) is None:
            return True
        arrays = (text.numbers(p).values if isinstance(p, str) else p for p in read(path) if not isinstance(p, list))
        return not any(invalid(block).any() for values in arrays if is_float(values) for block in blocks(values))
    except Unreadable:
        return True
