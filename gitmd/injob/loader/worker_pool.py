"""Orders batches from the workers, and takes one only if nothing that it was made from has changed."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import mmap
import os
import pickle
import resource
import select
import socket
import time
from typing import Any, NamedTuple

from ..shared import resource_limits
from ..torchutil.process_state import Unfit
from . import batch_codec, file_versions, hidden_fork, index_prediction, row_tracking
from .fetch_purity import Snapshot
from .fetch_warnings import Raised
from .random_streams import SHARED, UNEVEN, UNSCOUTED, Draws, States
from .scout import Scout
from .worker import MAX_MESSAGE, Lesson, Worker, worker_seed

DEPTH = 2  # batches ahead, for each worker
SLACK_BYTES = 16 << 20  # pages that are never written cost nothing
STARTING_MS = 0  # the program fetches for itself until the last worker says that it has started
PATIENCE_S, PATIENCE_FETCHES = 2.0, 10
SPARE_MISSES, MAX_MISS_SHARE = 2, 0.1  # of batches that began from other random numbers than the program's
CHANGED = "reads state that the program keeps changing"
DIED = "made a worker die or hang"

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None)


class Taken(NamedTuple):
    batch: Any
    start: States  # of the generators
    end: States
    warnings: Raised


class _Order(NamedTuple):
    indices: Any
    start: States | None  # None: where the last batch ends


def _readable(channels: list[socket.socket], timeout_ms: float) -> list[socket.socket]:
    poll = select.poll()
    for channel in channels:
        poll.register(channel, select.POLLIN)
    ready = dict(poll.poll(timeout_ms))
    return [channel for channel in channels if channel.fileno() in ready]


def _send_order(channel: socket.socket, *order: object) -> None:
    if len(message := pickle.dumps((*order, worker_seed()))) > MAX_MESSAGE:
        raise Unfit("has too many items in a batch")
    with contextlib.suppress(OSError):  # a dead worker is noticed when its answer is due
        channel.send(message, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _receive(channel: socket.socket) -> tuple[int, Any]:
    """A ticket, and its answer. Text is the reason for which the worker has ended."""
    while True:
        with contextlib.suppress(ConnectionResetError):  # it exited with orders unread; its reason still follows
            return pickle.loads(message) if (message := channel.recv(MAX_MESSAGE)) else (-1, DIED)


class Layout(NamedTuple):
    workers: int  # without the scout
    has_scout: bool
    slot_bytes: int
    patience_ms: float  # after which a silent worker counts as hung

    @property
    def memory_bytes(self) -> int:
        """One page for the number of the first ticket that is still wanted, and then the slots."""
        return mmap.PAGESIZE + DEPTH * self.workers * self.slot_bytes


class Pool:
    """Each order has a number, its ticket. Ticket n goes to worker n modulo their count, and is answered in a slot of
    its own in shared memory.

    With a scout, a ticket goes to that first, and to its worker once the scout has said where its draws begin.
    """

    def __init__(self, layout: Layout, draws: Draws, sockets: list[socket.socket], memory_file: Any) -> None:
        """The workers run until the first of `sockets` closes. The others lead to the scout and to each worker.
        Without a `memory_file`, the pool cannot be handed over."""
        self._owner, self._sockets, self.memory_file = os.getpid(), sockets, memory_file
        self.layout, self.count, self.draws = layout, layout.workers, draws
        for each in sockets:
            each.setblocking(True)
        self._scout, self._channels = sockets[1 : 1 + layout.has_scout], sockets[1 + layout.has_scout :]
        self._memory = mmap.mmap(memory_file.fileno() if memory_file else -1, layout.memory_bytes, mmap.MAP_SHARED)
        self._first_wanted = ctypes.c_int64.from_buffer(self._memory)  # workers skip earlier tickets
        self._slots = DEPTH * layout.workers
        self._ordered: collections.deque[_Order] = collections.deque()
        self._start: States | None = None  # of the next batch to be ordered; None: where the last one ends
        self._can_order = False
        self._taken = self._misses = self._first_unsent = 0
        self._reason = UNSCOUTED if layout.has_scout else SHARED if draws.is_chained else UNEVEN  # for too many misses
        self._ready_by = 0.0

    def fork(self, lesson: Lesson, their_sockets: list[socket.socket], program: int) -> None:
        """The workers do not outlive the process `program`."""
        lifeline, *channels = their_sockets
        kinds = [Scout] * self.layout.has_scout + [Worker] * self.count
        jobs: list[hidden_fork.Job] = [
            (kind(lesson, each, self._first_wanted).run, each.fileno()) for kind, each in zip(kinds, channels)
        ]
        output, readable = ctypes.addressof(self._first_wanted), lesson.snapshot.held.descriptors
        hidden_fork.start(jobs, lifeline.fileno(), output, readable, program)
        self._ready_by = time.monotonic() + 5 * PATIENCE_S

    def hand_over(self) -> list[int]:
        """Ends the use of the pool, but not its workers. Returns the descriptors of its memory and its sockets."""
        self.rest()
        return [os.dup(self.memory_file.fileno()), *(each.detach() for each in self._sockets)]

    def __del__(self, getpid: Any = os.getpid) -> None:
        if self.memory_file:
            self.memory_file.close()
        for each in self._sockets:
            try:
                with each:
                    if getpid() == self._owner:
                        each.shutdown(2)  # a child of the program's may hold a copy
            except OSError:
                pass

    def _slot(self, ticket: int) -> int:
        """Its offset in the shared memory."""
        return mmap.PAGESIZE + ticket % self._slots * self.layout.slot_bytes

    def is_ready(self) -> bool:
        if time.monotonic() < self._ready_by and _readable(self._channels[-1:], STARTING_MS):
            self._ready_by = 0
        return time.monotonic() >= self._ready_by

    def rest(self) -> None:
        """Cancels all orders."""
        self._first_wanted.value += len(self._ordered)
        self._ordered.clear()
        self._can_order = False

    def restart(self, now: States, index: Any = None) -> None:
        """`now` is where the present batch begins. With its `index`, that batch is ordered too. Chained draws need
        it, since nothing else shows where the next batch begins."""
        self.rest()
        if index is not None:
            self._start, self._can_order = now, True
            self._send(index)
        elif not self.draws.is_chained:
            self._start, self._can_order = self.draws.next_start(now), True

    def has_ordered(self, index: Any) -> bool:
        return bool(self._ordered) and self._ordered[0].indices == index

    @property
    def oldest_start(self) -> States | None:
        return self._ordered[0].start

    def order(self, guess: index_prediction.Forecast, oldest: int = 1) -> None:
        """Fills the free slots. `oldest` is how far ahead the oldest order is: 0 if it is the present batch."""
        while self._can_order and len(self._ordered) < self._slots:
            if not index_prediction.is_plain(index := guess.ahead(len(self._ordered) + oldest)):
                return
            self._send(index)

    def _send(self, index: Any) -> None:
        ticket = self._first_wanted.value + len(self._ordered)
        self._ordered.append(_Order(index[:] if type(index) is list else index, self._start))
        if not self.layout.has_scout:
            self._send_to_worker(ticket, self._start)
        for channel in self._scout:
            _send_order(channel, ticket, index, self._start, 0, 0)
        self._start = self._start and self.draws.next_start(self._start)

    def _send_to_worker(self, ticket: int, start: States | None) -> None:
        index, channel = self._ordered[ticket - self._first_wanted.value].indices, self._channels[ticket % self.count]
        _send_order(channel, ticket, index, start, self._slot(ticket), self.layout.slot_bytes)
        self._first_unsent = ticket + 1

    def _await(self, ticket: int) -> int:
        channel = self._channels[ticket % self.count]
        while self._scout or ticket < self._first_unsent:
            if not (ready := _readable([*self._scout, channel], self.layout.patience_ms)):
                raise Unfit(DIED)
            answered, answer = _receive(ready[0])
            if ready[0] is channel and isinstance(answer, str):
                raise Unfit(answer)
            if ready[0] is channel and answered == ticket:
                return int(answer)
            if isinstance(answer, str):  # the scout has ended; the worker that has its last ticket may say why
                self._scout = []
            elif ready[0] is not channel and answered >= ticket:
                self._send_to_worker(answered, answer)
        raise Unfit(UNSCOUTED)

    def take(self, now: States, snapshot: Snapshot) -> Taken | None:
        """The oldest batch ordered, if it is the program's own. Raises Unfit if the workers are of no more use."""
        ticket = self._first_wanted.value
        address, length = ctypes.addressof(self._first_wanted) + self._slot(ticket), self._await(ticket)
        self._first_wanted.value += 1
        self._ordered.popleft()
        self._taken += 1
        if not snapshot.holds():
            raise Unfit(CHANGED + snapshot.changed_at())
        batch, rows, rows_length, keys, files, start, end, raised = pickle.loads(ctypes.string_at(address, length))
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
        if not all(file_versions.holds(path, question, version) for (path, question), version in files.items()):
            return None
        try:
            return Taken(batch_codec.unpack(batch, address + length + rows_length), start, end, raised)
        except KeyError:
            raise Unfit("gives batches of several classes") from None


def _layout(draws: Draws, batch_bytes: int, fetch_s: float, own_workers: int) -> Layout:
    by_cpus, by_memory = resource_limits.workers(batch_bytes, own_workers or 1)
    least = 2 if own_workers else 1  # the loader's own worker runs ahead already
    if (count := min(by_cpus, by_memory)) < least:
        raise Unfit(f"has no {'CPU' if by_cpus < least else 'memory'} to spare for a worker")
    has_scout = draws.may_scout and min(count, by_memory - 1) > 1
    count = min(count, by_memory - 1) if has_scout else 1 if draws.is_chained else count
    if count < least:
        raise Unfit(UNSCOUTED)
    return Layout(count, has_scout, 8 * batch_bytes + SLACK_BYTES, 1000 * (PATIENCE_S + PATIENCE_FETCHES * fetch_s))


def _memory_file(size: int) -> Any:
    """A file that is only in memory, or None. Some builds of Python lack `os.memfd_create`."""
    with contextlib.suppress(AttributeError, ValueError, OSError):
        if resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY:
            file = open(_libc.memfd_create(b"gitm-loader", _CLOSE_ON_EXEC), "r+b", buffering=0)  # noqa: SIM115
            file.truncate(size)
            return file
    return None


def start_pool(lesson: Lesson, batch_bytes: int, fetch_s: float, own_workers: int) -> Pool:
    """Inside one of a loader's `own_workers`, the pool may outlive this process, but not its parent."""
    layout = _layout(lesson.draws, batch_bytes, fetch_s, own_workers)
    pairs = [
        socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(1 + layout.has_scout + layout.workers)
    ]
    ours, theirs = map(list, zip(*pairs))
    try:
        pool = Pool(layout, lesson.draws, ours, _memory_file(layout.memory_bytes) if own_workers else None)
        for each in theirs:
            each.setblocking(True)
        pool.fork(lesson, theirs, os.getppid() if own_workers else os.getpid())
    finally:
        for each in theirs:
            each.close()
    return pool
