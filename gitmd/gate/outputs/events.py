"""TensorBoard's event files: records that each hold one protocol buffer, read without TensorBoard.

Only the fields that hold floats or text are decoded. All others, images among them, must keep their bytes.
"""

import hashlib
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from gitmd.gate.outputs.parts import MAX_LOADED_BYTES, Format, Part, dtype_named

Schema = Mapping[int, "str | Schema"]
"""By field number, from event.proto, summary.proto and tensor.proto: a float type, "text", or a nested message."""

_TENSOR: Schema = {5: "float32", 6: "float64", 8: "text"}
_TENSOR_TYPE, _TENSOR_CONTENT = 1, 4
_CONTENT_TYPES = {1: "float32", 2: "float64", 14: "bfloat16", 19: "float16"}
_HISTOGRAM: Schema = dict.fromkeys(range(1, 8), "float64")
_VALUE: Schema = {1: "text", 2: "float32", 5: _HISTOGRAM, 8: _TENSOR}  # the tag, a scalar, a histogram, a tensor
_EVENT: Schema = {1: "float64", 5: {1: _VALUE}}  # wall_time, and the summary's values
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while data[position] & 128:
        value, shift, position = value | (data[position] & 127) << shift, shift + 7, position + 1
    return value | data[position] << shift, position + 1


def _fields(data: bytes) -> Iterator[tuple[int, int | bytes]]:
    position = 0
    while position < len(data):
        key, position = _varint(data, position)
        if key & 7 == 0:
            value, position = _varint(data, position)
            yield key >> 3, value
            continue
        size, start = _varint(data, position) if key & 7 == 2 else (_FIXED_BYTES[key & 7], position)
        if (position := start + size) > len(data):
            raise ValueError("a field is longer than its message")
        yield key >> 3, data[start:position]


def _message(data: bytes, schema: Schema, labels: list[str], floats: dict[str, bytearray]) -> None:
    for number, value in _fields(data):
        kind = schema.get(number)
        if isinstance(value, int):
            labels.append(f"{number} is {value}")
            if schema is _TENSOR and number == _TENSOR_TYPE and value in _CONTENT_TYPES:
                schema = {**_TENSOR, _TENSOR_CONTENT: _CONTENT_TYPES[value]}
        elif kind is None:
            labels.append(f"{number} has the digest {hashlib.sha256(value).hexdigest()}")
        elif kind == "text":
            labels.append(f"{number} says {value.decode('latin-1')}")
        elif isinstance(kind, str):
            labels.append(f"{number} holds {len(value)} bytes")
            floats.setdefault(kind, bytearray()).extend(value)
        else:
            labels.append(f"{number} begins")
            _message(value, kind, labels, floats)
    labels.append("end")


def _read(path: Path) -> Iterator[Part]:
    """A record is a length, its checksum, the message and its checksum."""
    data, position = path.read_bytes(), 0
    while position < len(data):
        labels: list[str] = []
        floats: dict[str, bytearray] = {}
        for _ in range(1000):
            if position < len(data):
                start = position + 12
                position = start + struct.unpack_from("<Q", data, position)[0] + 4
                if position > len(data):
                    raise EOFError
                _message(data[start : position - 4], _EVENT, labels, floats)
        yield labels
        yield from (np.frombuffer(values, dtype_named(kind)) for kind, values in sorted(floats.items()))


def _recognises(head: bytes) -> bool:
    """The first message is short, and begins with wall_time."""
    return head[4:8] == bytes(4) and head[12:13] == b"\t" and (b"brain.Event:" in head[:64] or head[0] == 9)


FORMAT = Format("TensorBoard events", _recognises, _read, MAX_LOADED_BYTES, np.isnan)
