"""NumPy's .npy and .npz. Arrays of objects are pickles, which NumPy is not allowed to load."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gitmd.gate.outputs.parts import MAX_STREAMED_BYTES, Format, Part, limit, not_finite, of_array

MAX_UNPACKED_BYTES = 1 << 30


def _read_one(path: Path) -> Iterator[Part]:
    values = np.load(path, mmap_mode="r")
    yield from of_array(values)
    yield np.memmap(path, np.uint8, "r")[values.offset + values.nbytes :]  # np.save may have appended more arrays


def _read_archive(path: Path) -> Iterator[Part]:
    with zipfile.ZipFile(path) as archive:
        limit(sum(member.file_size for member in archive.infolist()), MAX_UNPACKED_BYTES, "an unpacked .npz")
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            yield [member.filename]
            with archive.open(member) as file:
                yield from of_array(np.lib.format.read_array(file))
                yield np.frombuffer(file.read(), np.uint8)


def _is_archive(head: bytes) -> bool:
    first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return head.startswith(b"PK\3\4") and first_member.endswith(b".npy")


NPY = Format(".npy", lambda head: head.startswith(b"\x93NUMPY"), _read_one, MAX_STREAMED_BYTES, not_finite)
NPZ = Format(".npz", _is_archive, _read_archive, MAX_UNPACKED_BYTES, not_finite)
