"""gzip, tar and zip, whose headers hold the time at which they were written. A member is text, or else bytes."""

import gzip
import io
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gitmd.gate.outputs.parts import Format, Part, limit

MAX_UNPACKED_BYTES = 64 << 20
_WHAT = "an unpacked archive"


def _member(data: bytes) -> Part:
    try:
        return np.frombuffer(data, np.uint8) if b"\0" in data else data.decode()
    except UnicodeDecodeError:
        return np.frombuffer(data, np.uint8)


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def _tarred(data: bytes) -> Iterator[Part]:
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:", ignore_zeros=True) as archive:
        limit(sum(member.size for member in archive.getmembers()), MAX_UNPACKED_BYTES, _WHAT)
        for member in archive.getmembers():
            yield [member.name, f"{member.type!r} {member.mode:o}", member.linkname]
            if member.isfile() and (file := archive.extractfile(member)):
                yield _member(file.read())


def _read_gzip(path: Path) -> Iterator[Part]:
    with gzip.open(path) as file:
        data = file.read(MAX_UNPACKED_BYTES + 1)
    limit(len(data), MAX_UNPACKED_BYTES, _WHAT)
    yield from _tarred(data) if _is_tar(data) else [_member(data)]


def _read_zip(path: Path) -> Iterator[Part]:
    with zipfile.ZipFile(path) as archive:
        limit(sum(member.file_size for member in archive.infolist()), MAX_UNPACKED_BYTES, _WHAT)
        yield _member(archive.comment)
        for member in archive.infolist():
            yield [member.filename, f"{member.external_attr:o}"]
            yield _member(archive.read(member))


GZIP = Format("gzip", lambda head: head.startswith(b"\x1f\x8b\x08"), _read_gzip, MAX_UNPACKED_BYTES)
TAR = Format("tar", _is_tar, lambda path: _tarred(path.read_bytes()), MAX_UNPACKED_BYTES)
ZIP = Format("zip", lambda head: head.startswith(b"PK\3\4"), _read_zip, MAX_UNPACKED_BYTES)
