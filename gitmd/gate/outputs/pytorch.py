"""What torch.save writes, read without PyTorch: a pickle whose persistent ids name storages, and the storages' bytes.

A tensor is compared by its type, device, shape and values, not by its strides or its place in a storage.
"""

import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gitmd.gate.outputs import pickles
from gitmd.gate.outputs.parts import (
    MAX_LOADED_BYTES,
    MAX_STREAMED_BYTES,
    Array,
    Format,
    Part,
    Unreadable,
    dtype_named,
    limit,
)

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_RANDOM_ID = ".data/serialization_id"
_TENSORS = {"torch._utils._rebuild_tensor" + version for version in ("", "_v2", "_v3")}
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Long": "int64",
    "Int": "int32",
    "QInt32": "int32",
    "Short": "int16",
    "Char": "int8",
}  # the others have elements of one byte


def _dtype(storage_class: type[pickles.Call]) -> np.dtype[Any]:
    return dtype_named(_STORAGES.get(storage_class.name.rpartition(".")[2].removesuffix("Storage"), "uint8"))


class _Checkpoint(pickles.Flattener):
    def __init__(self, storage_bytes: Callable[[str], Array]) -> None:
        super().__init__()
        self._storage_bytes = storage_bytes

    def contents(self, call: pickles.Call) -> Iterable[Any]:
        match call.args:
            case [("storage", kind, key, device, _) | ("storage", kind, key, device, _, None)] if isinstance(
                call, pickles.Persistent
            ):
                return [kind, device, self._storage_bytes(key).view(_dtype(kind)), *call.changes]
            case [pickles.Persistent(args=[("storage", kind, key, device, _, *view)]), offset, shape, strides, *rest]:
                if call.name in _TENSORS and not any(view):
                    dtype = self._element_type(rest[2]) if call.name.endswith("_v3") else _dtype(kind)
                    if dtype is not None:
                        size, data = dtype.itemsize, self._storage_bytes(key)
                        start, steps = (0, None) if 0 in shape else (offset * size, [each * size for each in strides])
                        values: Array = np.ndarray(shape, dtype, data, start, steps)  # which checks the bounds
                        limit(values.nbytes, MAX_STREAMED_BYTES, "a tensor")
                        return [kind, device, values, *rest, *call.changes]
        return super().contents(call)

    @staticmethod
    def _element_type(named: type[pickles.Call]) -> np.dtype[Any] | None:
        """None for a packed type, such as float4_e2m1fn_x2, whose storage is then compared as bytes."""
        name = named.name.removeprefix("torch.")
        return dtype_named(name) if name.startswith("float8_") or name in ("uint16", "uint32", "uint64") else None


def _read_zip(path: Path) -> Iterator[Part]:
    whole = np.memmap(path, np.uint8, "r")
    with zipfile.ZipFile(path) as archive:
        members = {
            each.filename.partition("/")[2]: each for each in archive.infolist()
        }  # the folder is the file's name
        if len(members) != len(archive.infolist()):
            raise ValueError("two members have one name")
        unread = set(members) - {"data.pkl", _RANDOM_ID}

        def member_bytes(name: str) -> Array:
            unread.discard(name)
            member = members[name]
            if member.compress_type != zipfile.ZIP_STORED:
                limit(member.file_size, MAX_LOADED_BYTES, "a compressed member of a checkpoint")
                return np.frombuffer(archive.read(member), np.uint8)
            start = member.header_offset + 30 + sum(struct.unpack_from("<HH", whole.data, member.header_offset + 26))
            return whole[start : start + member.file_size]

        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise Unreadable("is a big-endian checkpoint, which gitm does not read")
        limit(members["data.pkl"].file_size, MAX_LOADED_BYTES, "the pickle in a checkpoint")
        with archive.open(members["data.pkl"]) as file:
            root = pickles.load(file)
        yield from _Checkpoint(lambda key: member_bytes(f"data/{key}")).parts(root)
        for name in sorted(unread):  # versions, and a TorchScript archive's code and constants
            yield [name]
            yield member_bytes(name)


class _StorageSizes(pickles.Flattener):
    """Finds the size of each storage's elements, which the legacy format gives only in the pickle."""

    def __init__(self) -> None:
        super().__init__()
        self.by_key: dict[str, int] = {}

    def contents(self, call: pickles.Call) -> Iterable[Any]:
        match call:
            case pickles.Persistent(args=[("storage", kind, key, *_)]):
                self.by_key.setdefault(key, _dtype(kind).itemsize)
        return super().contents(call)


def _read_legacy(path: Path) -> Iterator[Part]:
    """Five pickles, then each storage after its length. Keys are addresses, so they differ from run to run."""
    with path.open("rb") as file:
        _, version, system, root, keys = (pickles.load(file) for _ in range(5))
        limit(position := file.tell(), MAX_LOADED_BYTES, "the pickle in a checkpoint")
    whole, sizes, storages = np.memmap(path, np.uint8, "r"), _StorageSizes(), {}
    sizes.walk(root)
    for key in keys:
        start = position + 8
        position = start + struct.unpack_from("<Q", whole.data, position)[0] * sizes.by_key[key]
        storages[key] = whole[start:position]
    if position != whole.size:
        raise ValueError("the storages do not end where the file does")
    yield from _Checkpoint(storages.__getitem__).parts((version, system, root))


def _is_zip(head: bytes) -> bool:
    first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return head.startswith(b"PK\3\4") and first_member.partition(b"/")[2] in (b"data.pkl", b"data/0", b"version")


def _is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]


ZIP = Format("a PyTorch checkpoint", _is_zip, _read_zip, MAX_STREAMED_BYTES, np.isnan)
LEGACY = Format("a legacy PyTorch checkpoint", _is_legacy, _read_legacy, MAX_STREAMED_BYTES, np.isnan)
