"""The state of libraries' objects that a dataset holds, where a snapshot cannot walk it as Python objects."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Callable
from typing import Any

from ..purity.watched import are_same
from ..shared import resource_limits
from ..torchutil.memory_spans import Span
from ..torchutil.process_state import Unfit
from . import batch_codec

MAX_COPIED_BYTES = 128 << 20
SPARE_COPIES = 8  # memory must be free for this many, before one is made


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


class Held:
    def __init__(self, watch: Callable[[Any, Held], bool]) -> None:
        self._watch = watch
        self.ordinary: list[Any] = []  # Python objects, for the snapshot to walk
        self.files: set[str] = set()  # which every batch counts as having read
        self.descriptors: set[int] = set()  # which a worker needs, to read
        self.spans: list[Span] = []
        self._values: list[tuple[Callable[[], object], object]] = []
        self._objects: list[tuple[Callable[[], list[Any]], list[Any]]] = []
        self._copies: dict[Span, tuple[bytes, object]] = {}
        self._copied_bytes = 0

    def part(self, value: Any) -> None:
        """Watches a library's object that is part of the present one."""
        if not self._watch(value, self):
            raise Unfit(f"holds a {type(value).__name__}, whose state cannot be watched")

    def value(self, read: Callable[[], object]) -> None:
        """Watches that what `read` returns stays equal."""
        self._values.append((read, read()))

    def objects(self, read: Callable[[], list[Any]]) -> None:
        """Watches that `read` keeps returning the very same objects."""
        self._objects.append((read, read()))

    @functools.cached_property
    def _mapped(self) -> list[tuple[int, int, str]]:
        """The start, end and path of each mapping whose bytes are always those of its file."""
        found = re.findall(
            r"^(\w+)-(\w+) r(?:-..|..s) \S+ \S+ \S+ +(/.*)", resource_limits.read("/proc/self/maps"), re.M
        )
        return [(int(start, 16), int(end, 16), path) for start, end, path in found if os.path.isfile(path)]

    def memory(self, span: Span, owner: object) -> None:
        """Watches that this memory keeps its bytes. `owner` keeps it allocated."""
        address, length = span
        if not length or span in self._copies:
            return
        if path := next((path for start, end, path in self._mapped if start <= address < end), None):
            if path not in self.files:
                self.files.add(path)
                self.value(functools.partial(_inode, path))
            return
        self.spans.append(span)
        self._copied_bytes += length
        if self._copied_bytes > MAX_COPIED_BYTES or SPARE_COPIES * self._copied_bytes > self._free_bytes:
            raise Unfit("holds a table that is too large to compare for each batch")
        self._copies[span] = ctypes.string_at(address, length), owner

    @functools.cached_property
    def _free_bytes(self) -> float:
        return min(resource_limits.free_bytes(), resource_limits.resident_room())

    def holds(self) -> bool:
        return (
            all(are_same(read(), before) for read, before in self._objects)
            and all(read() == before for read, before in self._values)
            and not any(
                batch_codec.memcmp(address, copy, length) for (address, length), (copy, _) in self._copies.items()
            )
        )
