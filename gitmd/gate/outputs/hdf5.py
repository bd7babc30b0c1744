"""HDF5, which NetCDF-4 and Keras also write: groups, links, attributes and values, but not chunking or compression."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gitmd.gate.outputs.parts import BLOCK, MAX_STREAMED_BYTES, Format, Part, Unreadable, limit, of_array


def _slabs(shape: tuple[int, ...]) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cover a dataset in pieces of at most BLOCK elements."""
    if math.prod(shape) <= BLOCK:
        yield ()
    elif rows := BLOCK // math.prod(shape[1:]):
        yield from ((slice(start, start + rows),) for start in range(0, shape[0], rows))
    else:
        yield from ((row, *rest) for row in range(shape[0]) for rest in _slabs(shape[1:]))


def _value(value: Any, file: Any) -> Iterator[Part]:
    import h5py

    if isinstance(value, h5py.RegionReference):
        raise Unreadable("holds HDF5 region references, which gitm does not read")
    if isinstance(value, h5py.Reference):
        yield ["reference", file[value].name if value else ""]
    elif isinstance(value, h5py.Empty):
        yield ["empty", str(value.dtype)]
    elif isinstance(value, str | bytes):
        yield ["string", value if isinstance(value, str) else value.decode(errors="surrogateescape")]
    elif not (values := np.asarray(value)).dtype.hasobject:
        yield from of_array(values)
    else:
        yield [f"{values.dtype} {values.shape}"]
        for each in [values[field] for field in values.dtype.names] if values.dtype.names else values.flat:
            yield from _value(each, file)


def _object(node: Any, seen: dict[Any, str]) -> Iterator[Part]:
    import h5py

    if node.id in seen:
        yield ["hard link", seen[node.id]]
        return
    seen[node.id] = node.name
    yield [type(node).__name__, *sorted(node.attrs)]
    for name in sorted(node.attrs):
        yield [str(node.attrs.get_id(name).dtype.metadata)]
        yield from _value(node.attrs[name], node.file)
    if isinstance(node, h5py.Group):
        yield sorted(node)
        for name in sorted(node):
            link = node.get(name, getlink=True)
            if isinstance(link, h5py.HardLink):
                yield from _object(node[name], seen)
            else:  # not followed: if the run wrote the target, it is compared by itself
                yield ["link", getattr(link, "filename", ""), link.path]
        return
    yield [f"{node.dtype} {node.dtype.metadata}"]  # which holds an enumeration's names
    if isinstance(node, h5py.Dataset):
        if node.is_virtual or node.external:
            raise Unreadable("holds an HDF5 dataset whose values lie in other files")
        limit(node.nbytes if node.shape else 0, MAX_STREAMED_BYTES, "an unpacked dataset")
        yield [f"{node.shape} {node.maxshape}"]
        for index in _slabs(node.shape or ()):
            yield from _value(node[index], node.file)


def _read(path: Path) -> Iterator[Part]:
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        yield from _object(file["/"], {})


FORMAT = Format("HDF5", lambda head: head.startswith(b"\x89HDF\r\n\x1a\n"), _read, MAX_STREAMED_BYTES)
