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
from typing import Any, NamedTuple

from ..torchutil.process_state import Unfit
from . import batch_codec, file_versions, hidden_fork, index_prediction, resource_limits, row_tracking
from .fetch_purity import Snapshot
from .random_streams import SHARED, UNEVEN, UNSCOUTED, Draws, States
from .scout import Scout
from .warned import Warned
from .worker import MAX_MESSAGE, Lesson, Worker

DEPTH = 2  # batches ahead, for each worker
SLACK_BYTES = 16 << 20  # pages that are never written cost nothing
STARTING_MS = 0  # the program fetches for itself until the last worker has spoken
PATIENCE_S, PATIENCE_FETCHES = 2.0, 10
SPARE_MISSES, MAX_MISS_SHARE = 2, 0.1  # of batches that began from other random numbers than the program's
CHANGED = "reads state that the program keeps changing"
DIED = "made a worker die or hang"


class Taken(NamedTuple):
    batch: Any
    start: States  # of the generators
    end: States
    warnings: list[Warned]


def _readable(lines: list[socket.socket], timeout_ms: float) -> list[socket.socket]:
    poll = select.poll()
    for line in lines:
        poll.register(line, select.POLLIN)
    ready = dict(poll.poll(timeout_ms))
    return [line for line in lines if line.fileno() in ready]


def _post(line: socket.socket, *order: object) -> None:
    if len(message := pickle.dumps(order)) > MAX_MESSAGE:
        raise Unfit("has too many items in a batch")
    with contextlib.suppress(OSError):  # it shows when the answer is due
        line.send(message, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _hear(line: socket.socket) -> tuple[int, Any]:
    """A ticket, and its answer. Text is the reason for which the worker has ended."""
    while True:
        with contextlib.suppress(ConnectionResetError):  # it left orders unread, and its last words follow
            return pickle.loads(message) if (message := line.recv(MAX_MESSAGE)) else (-1, DIED)


class Crew:
    """Ticket n goes to worker n modulo their number, and is answered in a slot of its own in shared memory.

    With a scout, a ticket goes to that first, and to its worker once the scout has said where its draws begin.
    """

    def __init__(self, lesson: Lesson, batch_bytes: int, fetch_s: float, siblings: int) -> None:
        self._owner = os.getpid()
        self._sockets: list[socket.socket] = []
        by_cpus, by_memory = resource_limits.workers(batch_bytes, siblings or 1)
        least = 2 if siblings else 1  # the loader's own worker runs ahead already
        if (count := min(by_cpus, by_memory)) < least:
            raise Unfit(f"has no {'CPU' if by_cpus < least else 'memory'} to spare for a worker")
        self._patience_ms = 1000 * (PATIENCE_S + PATIENCE_FETCHES * fetch_s)
        self.draws: Draws = lesson.draws
        has_scout = self.draws.may_scout and min(count, by_memory - 1) > 1
        self.count = count = min(count, by_memory - 1) if has_scout else 1 if self.draws.is_chained else count
        if count < least:
            raise Unfit(UNSCOUTED)
        self._start: States | None = None  # of the next batch to be ordered; None: where the last one ends
        self._can_order = False
        self._taken = self._misses = 0
        self._slots, self._room = DEPTH * count, 8 * batch_bytes + SLACK_BYTES
        self._memory = mmap.mmap(-1, mmap.PAGESIZE + self._slots * self._room, mmap.MAP_SHARED)
        self._floor = ctypes.c_int64.from_buffer(self._memory)  # the first ticket that is still wanted
        self._ordered: collections.deque[Any] = collections.deque()
        self._handed_on = 0  # the first ticket that no worker has
        for _ in range(count + has_scout + 1):
            self._sockets += socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for each in self._sockets:
            each.setblocking(True)
        self._lines, (lifeline, *theirs) = self._sockets[2::2], self._sockets[1::2]
        self._scout = [self._lines.pop(0)] if has_scout else []
        kinds = [Scout] * has_scout + [Worker] * count
        jobs = [kind(lesson, line, self._floor) for kind, line in zip(kinds, theirs)]
        self._reason = UNSCOUTED if has_scout else SHARED if self.draws.is_chained else UNEVEN  # for too many misses
        hidden_fork.start(
            [(job.run, line.fileno()) for job, line in zip(jobs, theirs)],
            lifeline.fileno(),
            ctypes.addressof(self._floor),
            lesson.snapshot.held.descriptors,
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
        if time.monotonic() < self._ready_by and _readable(self._lines[-1:], STARTING_MS):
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

    def order(self, guess: index_prediction.Forecast) -> None:
        while self._can_order and len(self._ordered) < self._slots:
            if not index_prediction.is_plain(index := guess.ahead(len(self._ordered) + 1)):
                return
            self._send(index)

    def _send(self, index: Any) -> None:
        ticket = self._floor.value + len(self._ordered)
        self._ordered.append(index[:] if type(index) is list else index)
        if self._reason != UNSCOUTED:
            self._hand_on(ticket, self._start)
        for line in self._scout:
            _post(line, ticket, index, self._start, 0, 0)
        self._start = self._start and self.draws.next_start(self._start)

    def _hand_on(self, ticket: int, start: States | None) -> None:
        index = self._ordered[ticket - self._floor.value]
        _post(self._lines[ticket % self.count], ticket, index, start, self._slot(ticket), self._room)
        self._handed_on = ticket + 1

    def _await(self, ticket: int) -> int:
        line = self._lines[ticket % self.count]
        while self._scout or ticket < self._handed_on:
            if not (ready := _readable([*self._scout, line], self._patience_ms)):
                raise Unfit(DIED)
            answered, answer = _hear(ready[0])
            if ready[0] is line and isinstance(answer, str):
                raise Unfit(answer)
            if ready[0] is line and answered == ticket:
                return int(answer)
            if isinstance(answer, str):  # the worker that has the scout's last ticket may tell more
                self._scout = []
            elif ready[0] is not line and answered >= ticket:
                self._hand_on(answered, answer)
        raise Unfit(UNSCOUTED)

    def take(self, now: States, snapshot: Snapshot) -> Taken | None:
        """The oldest batch ordered, if it is the program's own. Raises Unfit if the workers are of no more use."""
        address, length = self._slot(self._floor.value), self._await(self._floor.value)
        self._floor.value += 1
        self._ordered.popleft()
        self._taken += 1
        if not snapshot.holds():
            raise Unfit(CHANGED + snapshot.changed_at())
        batch, rows, rows_length, keys, files, start, end, heard = pickle.loads(ctypes.string_at(address, length))
        if start != now and not self.draws.is_free:
            self._misses += 1
            if self._misses > SPARE_MISSES + MAX_MISS_SHARE * self._taken:
                raise Unfit(self._reason)
            self.restart(now)
            return None
        if keys:
            present = row_tracking.gather(snapshot.large, keys)
            if present.text != rows or not present.is_at(address + length):
                raise Unfit("reads rows that the program keeps changing")
        if not all(file_versions.holds(*each) for each in files.items()):
            return None
        try:
            return Taken(batch_codec.unpack(batch, address + length + rows_length), start, end, heard)
        except KeyError:
            raise Unfit("gives batches of several classes") from None
