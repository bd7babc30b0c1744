"""A worker process. It exits if a fetch leaves the learnt lines, changes any state or has an outside effect."""

from __future__ import annotations

import _thread
import contextvars
import ctypes
import functools
import gc
import os
import pickle
import select
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from ..purity import program_lines
from ..shared import resource_limits
from ..torchutil import process_state
from ..torchutil.memory_spans import overlap, span
from ..torchutil.process_state import Unfit
from . import fetch_purity, fetch_warnings, file_versions, libraries, random_streams, row_tracking
from .batch_codec import Packed
from .fence import Fence
from .fetch_purity import Reads, Snapshot
from .libraries import pytorch
from .libraries.library import Guard

MAX_MESSAGE = 1 << 17
C_STREAM_BYTES = 128  # the state of `rand()`
_libc = ctypes.CDLL(None)
_HARMLESS_EVENTS = frozenset({"builtins.id", "object.__getattr__", "sys._getframe"})
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


def check_ownership(batch: Packed, snapshot: Snapshot, rows: row_tracking.Watch | None = None) -> None:
    """Refuses a batch that shares memory with the dataset or within itself. If the program changed it in place, a
    worker's copy would not pass the change on."""
    dense = (each for each in snapshot.large.values() if hasattr(each, "shape") and not row_tracking.is_sparse(each))
    spans = [*map(span, (*snapshot.arrays, *dense)), *snapshot.held.spans, *(rows.spans() if rows else ())]
    objects = snapshot.containers.union(*(row[2].mutables() for row in (rows.rows if rows else ())))
    batch.check_round_trip()
    ours = sorted(batch.spans)
    if overlap(ours, spans) or any(overlap([a], [b]) for a, b in zip(ours, ours[1:])) or batch.mutables() & objects:
        raise Unfit("gives batches that share memory with the dataset")


def worker_seed() -> int | None:
    """What `get_worker_info()` gives as the seed, inside a loader's own worker or a fork of one."""
    return getattr(torch.utils.data.get_worker_info(), "seed", None)


class Lesson(NamedTuple):
    """What the program's own fetches have shown."""

    fetch: functools.partial[Any]  # PyTorch's function, bound to the loader's fetcher
    seen: Reads
    snapshot: Snapshot
    draws: random_streams.Draws


class Worker:
    def __init__(self, lesson: Lesson, channel: socket.socket, first_wanted: Any) -> None:
        self._seen, self._fetch, self._snapshot = lesson.seen, lesson.fetch, lesson.snapshot
        self._drawn, self._channel, self._first_wanted = lesson.draws.generators, channel, first_wanted
        self._undrawn = [each for each in random_streams.shared_generators() if each not in self._drawn]
        self._settings = fetch_purity.settings()
        self._files: dict[Any, file_versions.Version] = {}
        self._is_fetching, self._ticket = False, -1
        self._fence: Any = None

    def run(self) -> None:
        """Serves on a new thread, since OpenMP's threads did not survive the fork and only a new thread gets new ones.
        It needs as many as the program has, or sums would round differently."""
        _thread.start_new_thread(contextvars.copy_context().run, (self._serve,))
        while True:
            time.sleep(3600)

    def _reply(self, answer: object) -> None:
        self._channel.send(pickle.dumps((self._ticket, answer)))

    def _give_up(self, obstacle: str) -> NoReturn:
        try:
            if self._fence:
                self._fence.pause()
            self._reply(obstacle + program_lines.running())
        finally:
            os._exit(0)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _HARMLESS_EVENTS or not self._is_fetching:
            return
        if event == "open":
            if args[2] & _WRITING:
                self._give_up("writes to a file")
            self._note(args[0])
        elif event == "pickle.find_class":
            found = vars(sys.modules.get(args[0], sys)).get(args[1], self)
            if not (pytorch.is_rebuilder(*args) or id(found) in self._snapshot.containers):
                self._give_up(f"unpickles a {args[1][:80]}, which its own lines do not name")
        elif event in ("os.listdir", "os.scandir"):
            self._note("." if args[0] is None else args[0], "listdir")
        elif event.startswith(("os.", "socket.", "subprocess.", "mmap.")):
            self._give_up(f"calls {event}")

    def _note(self, path: Any, question: str = "") -> None:
        """Without a `question` about the path, the file's content is about to be read."""
        if isinstance(path, int):
            self._give_up("reads from a descriptor")
        self._is_fetching = False  # or the audit hook would see this check open the file
        try:
            if (key := (os.fspath(path), question)) not in self._files:
                self._files[key] = file_versions.take(*key)
        except Unfit as reason:
            self._give_up(str(reason))
        finally:
            self._is_fetching = True

    def _serve(self) -> None:
        try:
            shared = [each[:2] for each in resource_limits.shared_mappings()]
            if overlap([*map(span, self._snapshot.arrays), *self._snapshot.held.spans], shared):
                raise Unfit("holds a small array in shared memory")
            for each in filter(row_tracking.is_sparse, self._snapshot.large.values()):
                if overlap([*map(span, (each.data, each.indices, each.indptr))], shared):
                    raise Unfit("holds a sparse matrix in shared memory")  # `is_intact` does not cover its rows
            self._snapshot.holds()  # creates this thread's thread-local objects now, outside the fence
            random_streams.scramble(self._undrawn)
            self._untouched = random_streams.states(self._undrawn)
            self._c_stream = ctypes.create_string_buffer(C_STREAM_BYTES)
            _libc.initstate(1, self._c_stream, C_STREAM_BYTES)
            self._c_untouched = self._c_stream.raw
            _libc.fflush(None)  # discards the program's buffered output, which is not this worker's
            self._printed, printing = os.pipe2(os.O_NONBLOCK)
            for stream in (1, 2):
                os.dup2(printing, stream)
            sys.addaudithook(self._audit)
            self._reply(0)
            threads, has_grad, infers = self._settings[:3]
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            self._fence = Fence(self._seen, self._give_up, self._note)
            guard = Guard(self._note, self._give_up, self._fence.pause, self._fence.resume)
            self._warnings = fetch_warnings.Listener(guard)
            self._guards = [*libraries.guards(guard), *self._warnings.guards]
            with torch.inference_mode(infers), torch.set_grad_enabled(has_grad):
                while message := self._channel.recv(MAX_MESSAGE):
                    self._ticket, index, start, offset, room, seed = pickle.loads(message)
                    if self._ticket >= self._first_wanted.value:
                        random_streams.set_states(self._drawn, start or ())
                        if seed != worker_seed():
                            object.__setattr__(torch.utils.data.get_worker_info(), "seed", seed)
                            self._accept_new_seed()
                        self._answer(index, ctypes.addressof(self._first_wanted) + offset, room)
                        gc.collect()
        except BaseException as error:
            self._give_up(process_state.describe(error))
        os._exit(0)

    def _accept_new_seed(self) -> None:
        """This worker now serves a later epoch. All else in the snapshot held after its last fetch."""
        self._snapshot = Snapshot(self._fetch.args[0], self._seen)

    def _fenced(self, fetch: Callable[[Any], Any], index: Any) -> Any:
        self._is_fetching = True
        try:
            with libraries.replaced(self._guards), self._fence.following():
                return fetch(index)
        finally:
            self._is_fetching = False

    def _answer(self, index: Any, address: int, room: int) -> None:
        """Writes a header, the rows that were read and the batch to `address`, and replies with the header's length."""
        self._files, snapshot = {}, self._snapshot
        for path in snapshot.held.files:
            self._note(path)
        self._is_fetching = False
        self._warnings.begin()
        start, asked = random_streams.states(self._drawn), repr(index)
        with row_tracking.Watch(snapshot.large, self._give_up, self._fence.pause, self._fence.resume) as rows:
            try:
                value = self._fenced(self._fetch, index)
            except BaseException:
                self._give_up("raises")
        _libc.fflush(None)
        if select.select([self._printed], [], [], 0)[0]:  # as a decoder's warning about a damaged file
            raise Unfit("prints from a library in C")
        if random_streams.states(self._undrawn) != self._untouched:
            raise Unfit("draws global random numbers only now and then")
        if self._c_stream.raw != self._c_untouched:  # as Pillow's noise does
            raise Unfit("draws from the C library's random numbers")
        if not snapshot.holds() or repr(index) != asked:
            raise Unfit("changes state" + snapshot.changed_at())
        batch, read = Packed(value), row_tracking.gather(snapshot.large, rows.keys)
        check_ownership(batch, snapshot, rows)
        if not {id(cls) for row in rows.rows for cls in row[2].classes} <= snapshot.containers:
            raise Unfit("reads rows of several classes")
        end = random_streams.states(self._drawn)
        raised = self._warnings.raised
        head = pickle.dumps((batch.text, read.text, read.length, rows.keys, self._files, start, end, raised))
        if len(head) + read.length + batch.length > room:
            raise Unfit("gives batches of very different sizes")
        ctypes.memmove(address, head, len(head))
        read.write(address + len(head))
        batch.write(address + len(head) + read.length)
        if not rows.is_intact():  # only now, since the program may write to rows in shared memory at any moment
            raise Unfit("changes state" + snapshot.changed_at())
        self._reply(len(head))
