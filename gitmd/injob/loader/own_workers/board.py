"""Memory that the program shares with the workers of one of its own DataLoaders.

The program writes which indices are likely to come, and whether the lever is on. Each worker writes a report.
Nothing is locked: an entry that is read while it is being written is only a wrong guess.
"""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

from ...shared.resource_limits import MAX_WORKERS
from ..worker_pool import DEPTH
from .small_batches import Slots

MAX_BATCH = 1 << 14  # indices; pages that are never written cost nothing
AHEAD = DEPTH * MAX_WORKERS  # batches that are forecast for each worker
_SINGLE = -1  # as a length: one index, and not a list


class Header(ctypes.Structure):
    _fields_ = (
        ("is_on", ctypes.c_bool),
        ("can_afford", ctypes.c_bool),
        ("any_random", ctypes.c_bool),
        ("earlier_s", ctypes.c_double),  # that a worker fetched for in the loader's earlier epochs
        ("last", ctypes.c_int64),  # the number of the epoch's last batch
    )


class Report(ctypes.Structure):
    _fields_ = (
        ("served", ctypes.c_int64),
        ("resumed", ctypes.c_bool),  # it uses the helpers of an earlier epoch
        ("one_offs", ctypes.c_int64),
        ("least_work", ctypes.c_int64),
        ("busy_s", ctypes.c_double),
        ("saved_s", ctypes.c_double),
        ("differs", ctypes.c_bool),
        ("excuse", ctypes.c_char * 256),
    )


class _Entry(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int64), ("length", ctypes.c_int64), ("items", ctypes.c_int64 * MAX_BATCH))


def _shared(kind: Any) -> Any:
    return kind.from_buffer(mmap.mmap(-1, ctypes.sizeof(kind), mmap.MAP_SHARED))


class Board:
    """Batches are numbered from 1 in each epoch. Those whose numbers are `workers` apart go to the same worker."""

    def __init__(self, workers: int, prefetch: int, pins: bool) -> None:
        self.slots = Slots(workers) if pins else None
        self.workers, self.header, self.reports = workers, _shared(Header), _shared(Report * workers)
        self._entries = _shared(_Entry * (workers * (AHEAD + prefetch + 1)))

    def clear(self) -> None:
        for entry in self._entries:
            entry.number = 0

    def write(self, number: int, index: Any) -> None:
        entry, items = self._entries[number % len(self._entries)], index if type(index) is list else [index]
        if len(items) <= MAX_BATCH:
            entry.items[: len(items)] = items
            entry.number, entry.length = number, len(items) if items is index else _SINGLE

    def read(self, number: int) -> Any:
        entry = self._entries[number % len(self._entries)]
        if entry.number != number or not 0 < number <= self.header.last:
            return None
        return entry.items[0] if (length := entry.length) == _SINGLE else entry.items[:length]

    def find(self, index: Any) -> int:
        """The earliest batch with these indices. Raises LookupError if there is none."""
        numbers: list[int] = [entry.number for entry in self._entries]
        return sorted(number for number in numbers if self.read(number) == index)[0]


class WorkerForecast:
    """The part of the forecast that goes to one worker."""

    def __init__(self, board: Board, index: Any) -> None:
        self._board, self._number = board, board.find(index)

    def follows(self, index: Any) -> bool:
        self._number += self._board.workers
        return bool(self.ahead(0) == index)

    def ahead(self, batches: int) -> Any:
        return self._board.read(self._number + batches * self._board.workers)

    def reaches(self, batches: int) -> bool:
        return bool(self._number + batches * self._board.workers <= self._board.header.last)
