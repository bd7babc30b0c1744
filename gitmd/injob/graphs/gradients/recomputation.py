"""A checkpoint recomputes its function with the state and the weights of the backward pass, while a replay has saved
what those of the forward pass gave. Where the program has changed them, the real checkpoints are set up after all."""

from __future__ import annotations

import _thread
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ...purity.arguments import Arguments
from ...purity.call_tracer import Reads
from ...purity.effects import Before
from ...purity.snapshot import Snapshot
from ...torchutil import hidden_writes, process_state, shared_storages, tensor_compare, torch_settings
from ...torchutil.content_checks import Sampler
from ...torchutil.process_state import Unfit
from ...torchutil.random_state import RandomState
from ...torchutil.releases import Hooks
from ...torchutil.shared_storages import key, storage_of
from ...torchutil.tensor_compare import Tensor
from ...torchutil.weak_set import WeakSet
from ..capture.capture_pool import Card
from ..tape.recorder import Recorder
from . import checkpoint_hooks
from .checkpoint_hooks import Checkpoint, TensorInfo

HAS_EFFECTS = "has effects that a checkpoint's recomputation would repeat"
MAX_RERUNS = 8  # of the real checkpoints, and one more for each four replays
MAX_SEARCHES = 2048
_DATA, _resize = torch._C.TensorBase.data, torch._C.StorageBase.resize_  # which announce no write
_NOWHERE: Hooks = (lambda _: None, lambda _: None)


class CheckpointFacts(NamedTuple):
    """What is known of the checkpoints in a recorded call."""

    seen: Reads
    dropped: list[list[TensorInfo]]  # by each of them
    values_read: list[Any]
    settings: tuple[Any, ...]


class Owner(Protocol):
    def set_up_if_stale(self) -> None: ...


class _History:
    """What the replays with checkpoints under one snapshot have shown so far."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._storages = frozenset(map(key, snapshot.tensors))
        self._anchors = [StorageWeakRef(each.untyped_storage()) for each in snapshot.tensors]  # keys are addresses
        self._aliased: dict[int, bool] = {}  # by how many tensors use each storage
        self._tensors = tensors = snapshot.tensors
        self._is_shared = any(map(hidden_writes.is_shared, tensors)) or shared_storages.may_overlook(tensors)
        self.sampler = Sampler(snapshot.tensors)
        self._weights = [(each, each.detach(), storage_of(each).nbytes()) for each in snapshot.tensors]
        self.replays = self.reruns = 0
        self.is_threaded = True  # the last backward pass ran on one of autograd's own threads

    def has_aliases(self) -> bool:
        """gitm's own tensors use the storages too, so the process is searched when their number has changed."""
        if self._is_shared or hidden_writes.is_exported(self._storages):
            return True
        if not (suspects := hidden_writes.suspects(self._storages)):
            return False
        uses = hash(tuple(map(torch._C._storage_Use_Count, sorted(suspects))))
        if uses not in self._aliased and len(self._aliased) < MAX_SEARCHES:
            is_found = not suspects.isdisjoint(shared_storages.find()[0])
            self._aliased[uses] = is_found or shared_storages.may_overlook(self._tensors)
        return self._aliased.get(uses, True)

    @contextlib.contextmanager
    def weights_at_hand(self) -> Iterator[None]:
        """Meanwhile, each weight has the layout and the memory that it had. FSDP and offloading take a weight away
        until the backward pass needs it. One whose memory was freed gets values that keep a model's results finite."""
        with contextlib.ExitStack() as undo:
            for weight, earlier, size in self._weights:
                if (storage := storage_of(earlier)).nbytes() < size:
                    undo.callback(_resize, storage, storage.nbytes())
                    was_freed = not storage.nbytes()
                    _resize(storage, size)
                    if was_freed:
                        tensor_compare.raw(storage).view(earlier.dtype).fill_(1 / max(2, *earlier.shape, 0))
                if _form(weight) != _form(earlier):
                    undo.callback(_DATA.__set__, weight, weight.detach())
                    _DATA.__set__(weight, earlier)
            yield


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device, bool(storage_of(tensor).nbytes())


def _history_of(snapshot: Snapshot) -> _History:
    """It is kept on the snapshot, and so goes with it."""
    if "history" not in (table := vars(snapshot)):
        table["history"] = _History(snapshot)
    return table["history"]  # type: ignore[no-any-return]


class Recomputation:
    """Watches one replayed call, which has no effects, and can set its real checkpoints up afterwards. `values` then
    has a function for each value that each of them would recompute."""

    def __init__(
        self, card: Card, snapshot: Snapshot, arguments: Arguments, run: Callable[[], Any], statistics: Sequence[Tensor]
    ) -> None:
        """Before the replay. Raises Unfit if that is not safe. `statistics` are those that batch norm reads."""
        self._history = history = _history_of(snapshot)
        is_watching = hidden_writes.start_for_checkpoints("graphs")
        if hidden_writes.may_miss_any():
            raise Unfit(f"has a checkpoint that {hidden_writes.MAY_MISS_ANY}")
        if not is_watching or history.has_aliases():
            raise Unfit("has a checkpoint, and weights that can be changed through an alias")
        if hidden_writes.may_miss(arguments.tensors):
            raise Unfit("has a checkpoint, and inputs that can be changed through an alias")
        if history.reruns > MAX_RERUNS + history.replays // 4:
            raise Unfit("has a checkpoint whose state keeps changing between the two passes")
        history.replays += 1
        self._card, self._snapshot, self._before, self._run = card, snapshot, Before(arguments), run
        self._streams, self._forward_context = RandomState(card.device), contextvars.copy_context()
        device = card.device.type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self._inputs = list(arguments.tensors)
        self._contents = history.sampler.before_call(self._inputs, statistics)
        self._versions = [each._version for each in self._inputs]
        self.values: list[list[Callable[[], Tensor]]] | None = None
        self.owner: Callable[[], Owner | None] = lambda: None
        self._context: contextvars.Context | None = None  # the main thread's, when the backward pass began

    def before_backward(self) -> None:
        """On the main thread, whose thread-local state the call has read. A pass on another thread cannot see that
        state, so it is compared here."""
        self._context = contextvars.copy_context()
        if self._history.is_threaded and (owner := self.owner()):
            owner.set_up_if_stale()

    def in_context(self, action: Callable[..., Any], *args: Any) -> Any:
        if _thread.get_ident() == process_state.MAIN or self._context is None:
            return action(*args)
        return self._context.copy().run(action, *args)

    def storages(self) -> Iterator[int]:
        return map(key, self._inputs)

    def has_other_state(self, facts: CheckpointFacts) -> bool:
        self._history.is_threaded = _thread.get_ident() != process_state.MAIN
        return not (
            self.in_context(self._snapshot.are_entries_same)
            and Before(self._before.arguments).is_like(self._before)
            and [each._version for each in self._inputs] == self._versions
            and self._snapshot.are_tensors_in_place()
            and torch_settings.of_kernels() == facts.settings
            and not process_state.batching_levels()  # where a recomputation that draws raises an error
            and not hidden_writes.may_miss_any()
            and (self._contents is None or self._contents.are_same())
        )

    def set_up_checkpoints(self, facts: CheckpointFacts, inputs: Iterable[Tensor]) -> None:
        """Makes the call again, unseen, on the path that it took. The weights may have changed, so the tensors that it
        gives its checkpoints then get the values of `inputs`."""
        self._history.reruns += 1
        now, streams = Before(self._before.arguments), RandomState(self._card.device)
        recorder, found = Recorder(self._card.device, self._before.arguments.tensors, {}), list[Checkpoint]()
        recorder.forced_reads = list(facts.values_read)

        def inside(checkpoint: Checkpoint) -> contextlib.AbstractContextManager[Hooks]:
            found.append(checkpoint)
            return contextlib.nullcontext((lambda _: None, _NOWHERE[1]))  # not the outer hook, so that nesting shows

        with contextlib.ExitStack() as undo:
            for each in (process_state.undisturbed(), process_state.unheard(), self._snapshot.as_it_was()):
                undo.enter_context(each)
            undo.enter_context(self._history.weights_at_hand())
            inputs = list(inputs)  # some are views of weights
            undo.enter_context(process_state.more_batching(-process_state.batching_levels()))
            undo.callback(streams.restore)
            undo.callback(now.restore)
            self._before.restore()
            self._streams.restore()
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.autocast(*self._autocast),
                torch.autograd.graph.saved_tensors_hooks(*_NOWHERE),
                checkpoint_hooks.in_front(_NOWHERE[0], inside, recorder.refuse),
                recorder.recording(),
            ):
                self._forward_context.run(self._run)
            tensors = checkpoint_hooks.tensors_of(found, facts.seen)
        for tensor, value in zip(tensors, inputs):
            slot = recorder.known_slot(tensor)
            if value is not None and slot is not None and recorder.placements[slot].root not in recorder.outside:
                _DATA.__set__(tensor, value)
        self.values = [
            [functools.partial(checkpoint.unpack, checkpoint.pack(each)) for each in dropped]
            for checkpoint, dropped in zip(found, facts.dropped)
        ]


class Awaiting:
    """The calls with checkpoints whose backward pass is still to come."""

    def __init__(self) -> None:
        self._calls: WeakSet[Recomputation] = WeakSet()
        hidden_writes.watch_exports()

    def add(self, call: Recomputation) -> None:
        self._calls.add(call)

    def before_backward(self) -> None:
        for call in list(self._calls) if self._calls else ():
            call.before_backward()

    def after_backward(self) -> None:
        hidden_writes.after_backward()

    def close(self) -> None:
        hidden_writes.stop("graphs")
