"""The main process's side of the workers: it orders batches, and takes one only if all that it was made from stands."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import mmap
import os
import pickle
import select
import socket
import time
from typing import Any

from ..torchutil import process_state
from ..torchutil.process_state import Unfit
from . import batch_codec, file_versions, hidden_fork, index_prediction, resource_limits, row_tracking
from .random_streams import SHARED, UNEVEN, Draws, States
from .worker import MAX_MESSAGE, Lesson, Worker

DEPTH = 2  # batches ahead, for each worker
SLACK_BYTES = 16 << 20  # pages that are never written cost nothing
STARTING_MS = 0  # the program fetches for itself until the last worker has spoken
PATIENCE_S, PATIENCE_FETCHES = 2.0, 10
SPARE_MISSES, MAX_MISS_SHARE = 2, 0.1  # of batches that began from other random numbers than the program's


def _polling(line: socket.socket) -> Any:
    poll = select.poll()
    poll.register(line, select.POLLIN)
    return poll


class Crew:
    """Ticket n goes to worker n modulo their number, and is answered in a slot of its own in shared memory."""

    def __init__(self, lesson: Lesson, batch_bytes: int, fetch_s: float) -> None:
        self._owner = os.getpid()
        self._sockets: list[socket.socket] = []
        by_cpus, by_memory = resource_limits.workers(batch_bytes)
        if (count := min(by_cpus, by_memory)) < 1:
            raise Unfit(f"has no {'CPU' if by_cpus < 1 else 'memory'} to spare for a worker")
        self._snapshot, self._patience_ms = lesson.snapshot, 1000 * (PATIENCE_S + PATIENCE_FETCHES * fetch_s)
        self.draws: Draws = lesson.draws
        self.count = count = 1 if self.draws.is_chained else count
        self._start: States | None = None  # of the next batch to be ordered; None: where the last one ends
        self._can_order = False
        self._taken = self._misses = 0
        self._slots, self._room = DEPTH * count, 8 * batch_bytes + SLACK_BYTES
        self._memory = mmap.mmap(-1, mmap.PAGESIZE + self._slots * self._room, mmap.MAP_SHARED)
        self._floor = ctypes.c_int64.from_buffer(self._memory)  # the first ticket that is still wanted
        self._ordered: collections.deque[Any] = collections.deque()
        for _ in range(count + 1):
            self._sockets += socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for each in self._sockets:
            each.setblocking(True)
        self._lines, (lifeline, *theirs) = self._sockets[2::2], self._sockets[1::2]
        jobs: list[Any] = [Worker(lesson, line, self._floor) for line in theirs]
        hidden_fork.start(
            [(job.run, line.fileno()) for job, line in zip(jobs, theirs)],
            lifeline.fileno(),
            ctypes.addressof(self._floor),
        )
        for each in (lifeline, *theirs):
            each.close()
        self._ready_by = time.monotonic() + 5 * PATIENCE_S

    def __del__(self, getpid: Any = os.getpid) -> None:
        for each in self._sockets:
            try:
                with each:
                    if getpid() == self._owner:
                        each.shutdown(2)  # a child of the program's may hold a copy
            except OSError:
                pass

    def _slot(self, ticket: int) -> int:
        return ctypes.addressof(self._floor) + mmap.PAGESIZE + ticket % self._slots * self._room

    def is_ready(self) -> bool:
        if time.monotonic() < self._ready_by and _polling(self._lines[-1]).poll(STARTING_MS):
            self._ready_by = 0
        return time.monotonic() >= self._ready_by

    def rest(self) -> None:
        self._floor.value += len(self._ordered)
        self._ordered.clear()
        self._can_order = False

    def restart(self, now: States, index: Any = None) -> None:
        """`now` is where the present batch begins. A worker whose draws are chained has to fetch that one too."""
        self.rest()
        if not self.draws.is_chained:
            self._start, self._can_order = self.draws.next_start(now), True
        elif index is not None:
            self._start, self._can_order = now, True
            self._send(index)

    def has_ordered(self, index: Any) -> bool:
        return bool(self._ordered) and self._ordered[0] == index

    def order(self, guess: index_prediction.Guess) -> None:
        while self._can_order and len(self._ordered) < self._slots:
            if not index_prediction.is_plain(index := guess.ahead(len(self._ordered) + 1)):
                return
            self._send(index)

    def _send(self, index: Any) -> None:
        ticket = self._floor.value + len(self._ordered)
        message = pickle.dumps((ticket, index, self._start, self._slot(ticket), self._room))
        if len(message) > MAX_MESSAGE:
            raise Unfit("has too many items in a batch")
        with contextlib.suppress(OSError):  # it shows when the answer is due
            self._lines[ticket % len(self._lines)].send(message, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        self._ordered.append(index[:] if type(index) is list else index)
        self._start = self._start and self.draws.next_start(self._start)

    def _await(self, ticket: int) -> int:
        line = self._lines[ticket % len(self._lines)]
        while _polling(line).poll(self._patience_ms):
            try:
                message = line.recv(1024)
            except ConnectionResetError:  # it left orders unread, and its last words follow
                continue
            if not message:
                break
            answered, answer = pickle.loads(message)
            if isinstance(answer, str):
                raise Unfit(answer)
            if answered == ticket:
                return int(answer)
        raise Unfit("made a worker die or hang")

    def take(self, now: States) -> tuple[Any, States]:
        """The oldest batch ordered, or PASS, and the states in which it leaves the generators. Raises Unfit if the
        workers are of no more use."""
        address, length = self._slot(self._floor.value), self._await(self._floor.value)
        self._floor.value += 1
        self._ordered.popleft()
        self._taken += 1
        if not self._snapshot.holds():
            raise Unfit("reads state that the program keeps changing")
        batch, rows, rows_length, keys, files, start, end = pickle.loads(ctypes.string_at(address, length))
        if start != now:
            self._misses += 1
            if self._misses > SPARE_MISSES + MAX_MISS_SHARE * self._taken:
                raise Unfit(SHARED if self.draws.is_chained else UNEVEN)
            self.restart(now)
            return process_state.PASS, now
        if keys:
            present = row_tracking.gather(self._snapshot.large, keys)
            if present.text != rows or not present.is_at(address + length):
                raise Unfit("reads rows that the program keeps changing")
        if not all(file_versions.holds(*each) for each in files.items()):
            return process_state.PASS, now
        try:
            return batch_codec.unpack(batch, address + length + rows_length), end
        except KeyError:
            raise Unfit("gives batches of several classes") from None
