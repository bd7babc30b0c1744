"""What is known of one checkpointed function: the paths through its Python on which it has no effect."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ...purity.call_tracer import Reads
from ...purity.snapshot import Snapshot
from ...torchutil import hidden_writes
from ...torchutil.content_checks import Sampler
from ...torchutil.process_state import Unfit
from ...torchutil.shared_storages import key, may_overlook, storage_of
from . import rehearsal
from .call import Call

MAX_PATHS = 4
MAX_LAYOUTS = 4096
BACKOFF = 4
CALLS_PER_FAILURE = 16  # so many kept calls take one failure off the count
_HIDDEN_EFFECTS = {"data", "print"}  # which another size could switch on within a line that is already known
_GRADIENT_MODE = {"is_grad_enabled", "requires_grad", "grad_fn", "is_autocast_cache_enabled"}
_SOLE_USE = 2  # the use count of a storage with one tensor over it, while Python holds the storage too
_numbers = itertools.count()


def _roots(objects: Sequence[Any]) -> list[Any]:
    """A class that a method closes over, for `super()`, is watched through its instance."""
    roots = list({id(each): each for each in objects if not issubclass(type(each), type)}.values())
    watched = {id(each) for root in roots for each in (root, *type(root).__mro__)}
    for each in objects:
        cls: Any = type(each)
        hides = any(vars(base).get("__slots__") for base in cls.__mro__)
        is_native = cls.__new__ is not object.__new__ and not issubclass(cls, type)
        if id(each) not in watched or hides or is_native:
            raise Unfit(f"takes a {cls.__name__}")
    return roots


class Path:
    """The lines that a call ran, and the state that they can read."""

    def __init__(self, call: Call, seen: Reads) -> None:
        self.seen, self.number = seen, next(_numbers)
        self._snapshots = [Snapshot(root, seen) for root in _roots(call.objects) or [object()]]
        self.tensors = list({id(each): each for part in self._snapshots for each in part.tensors}.values())
        self.storages = frozenset(map(key, self.tensors))
        self.layouts: set[Any] = set()  # of the inputs with which it was seen to have no effect
        self.cached_casts: dict[Any, list[Any]] = {}  # by layouts, for a reentrant checkpoint
        self.needs_rehearsal = True  # for each new layout
        self.has_waited = False  # for the GPU, which the program may rely on without knowing it
        hidden_writes.find_older_aliases()  # now, while the gate is not timing
        if any(map(hidden_writes.is_shared, self.tensors)):
            raise Unfit("holds a tensor that has no version, or shares its memory with another library")
        if may_overlook(self.tensors):
            raise Unfit("holds a tensor whose aliases `gc.freeze` may have hidden")
        self.sampler = Sampler(self.tensors)
        self.statistics: list[Any] = []  # batch norm's, which it reads

    def holds(self) -> bool:
        return all(each.holds() for each in self._snapshots)

    def may_have_aliases(self) -> bool:
        """Whether the program may have a tensor that shares memory with one of these, but not its version."""
        suspects = hidden_writes.suspects(self.storages)
        storages = (storage_of(each) for each in self.tensors if key(each) in suspects) if suspects else ()
        is_shared = any(torch._C._storage_Use_Count(each._cdata) > _SOLE_USE for each in storages)
        return is_shared or hidden_writes.is_exported(self.storages)

    def rehearse(self, call: Call, device: Any, is_reentrant: bool) -> int:
        """Returns the bytes that the call saves."""
        if not is_reentrant:
            (run := rehearsal.Rehearsal(device)).run(call, call.args)
            self.needs_rehearsal = run.has_batch_norm or bool(_HIDDEN_EFFECTS & self.seen.names)
        elif _GRADIENT_MODE & self.seen.names:
            raise Unfit("asks whether gradients are on")
        else:
            run, self.cached_casts[call.layouts] = rehearsal.of_reentrant(call, device)
        if not self.storages.issuperset(map(key, run.statistics)):
            raise Unfit("is given batch norm's statistics")
        self.statistics = list({key(each): each for each in (*self.statistics, *run.statistics)}.values())
        self.has_waited |= run.has_waited
        return run.saved_bytes

    def accept(self, call: Call) -> None:
        if len(self.layouts) >= MAX_LAYOUTS:
            self.layouts.clear()
        self.layouts.add(call.layouts)


class Proof:
    """The paths that are known for calls of one function with one kind of arguments."""

    def __init__(self, call: Call) -> None:
        try:
            self._objects = list(map(weakref.ref, call.objects))
        except TypeError:
            raise Unfit("takes an object that cannot be watched") from None
        self.paths: list[Path] = []
        self.saved_bytes = 0  # the most that a call has saved
        self.failures = 0.0
        self.used_at = 0  # the last step that had such a call
        self._pause = 1  # calls to let pass. The first only fills caches, and the function may never come again.
        self._sizes: list[int] = []
        self._grown_at = 0

    @property
    def is_alive(self) -> bool:
        return all(each() is not None for each in self._objects)

    def is_paused(self) -> bool:
        self._pause -= 1
        return self._pause >= 0

    def find(self, call: Call) -> Path | None:
        """The path that this call will take, if it is known. If not, all of `paths` hold."""
        known = next((path for path in self.paths if call.layouts in path.layouts), None)
        if known and known.holds():
            self.failures = max(0.0, self.failures - 1 / CALLS_PER_FAILURE)
            return known
        paths = [path for path in self.paths if path is not known and path.holds()]
        if len(paths) < len(self.paths):
            self.fail()
        self.paths = paths
        return None

    def add(self, path: Path) -> None:
        if len(self.paths) == MAX_PATHS:
            self.fail()
        self.paths.append(path)

    def fail(self) -> None:
        """The cause may pass, so the function is tried again, ever more rarely."""
        self.paths, self._pause = [], int(BACKOFF**self.failures) - 1
        self.failures += 1

    def has_been_as_large(self, call: Call, step: int) -> bool:
        """Whether a whole step has run with inputs this large, so that the job's peak allows for them."""
        sizes = [size for shape, _ in call.layouts for size in (*shape, shape.numel())]
        if not self._sizes or any(map(operator.gt, sizes, self._sizes)):
            self._sizes, self._grown_at = list(map(max, sizes, self._sizes or sizes)), step
        return self._grown_at < step
