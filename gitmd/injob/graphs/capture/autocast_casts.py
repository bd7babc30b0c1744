"""Autocast casts a weight once, and hands that copy to every use until its outermost context ends.

Where that context is older than the call, the copy may be older too, and later uses share it and its gradient. So a
graph never makes such a cast itself: it reads a mirror of the very tensor that autocast has.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...torchutil import hidden_writes
from ...torchutil.process_state import Unfit
from ...torchutil.tensor_compare import Tensor
from ..tape.op_tape import Slot, Step
from ..tape.recorder import Recorder
from . import copies
from .capture_pool import Card

_version = operator.attrgetter("_version")


def is_nested() -> bool:
    torch.autocast_increment_nesting()
    return bool(torch.autocast_decrement_nesting())


def _is_cached(weight: Tensor) -> bool:
    return bool(weight.requires_grad and weight.is_leaf and weight.dtype is torch.float32 and not weight._is_view())


class _NoNewCast(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or it would be imported

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten._to_copy.default:
            raise Unfit
        return operator(*args, **(kwargs or {}))


def existing_cast(card: Card, weight: Tensor) -> Tensor:
    """None if autocast has none. One made only for this question would stay, and the program might get it stale."""
    with contextlib.suppress(Unfit), _NoNewCast():
        return card.cached_cast(weight)


def casts_of_weights(recorder: Recorder) -> list[tuple[Step, Tensor]]:
    """The steps that cast an older tensor whose casts autocast would keep, each with that tensor."""
    steps = (each for each in recorder.tape.steps if each.operator is torch.ops.aten._to_copy.default)
    casts = ((each, recorder.outside.get(each.reads[0])) for each in steps)
    return [(step, weight) for step, weight in casts if weight is not None and _is_cached(weight)]


def find(
    card: Card, recorder: Recorder, reachable: Iterable[Tensor], mirrors: Iterable[Mirrors]
) -> dict[Slot, tuple[Tensor, Tensor]]:
    """The cached casts on a tape, each with its weight. Those that the call made itself are taken off the tape."""
    if not (is_nested() and torch.is_autocast_cache_enabled()):
        return {}
    tape, dtype, found = recorder.tape, torch.get_autocast_dtype(card.device.type), {}
    for step, weight in casts_of_weights(recorder):
        if step.kwargs.get("dtype") in (torch.float16, torch.bfloat16):
            if step.reads[0] in tape.inputs or not torch.is_autocast_enabled(card.device.type):
                raise Unfit("casts a weight that it is given, or under nested autocasts")
            slot, cast = step.results[0], existing_cast(card, weight)
            if slot is not None and cast is not None and recorder.known_slot(cast) == slot:
                found[slot] = weight, cast
    tape.steps = [
        step for step in tape.steps if not (step.results and step.results[0] in found and not step.has_effects)
    ]
    weights = list(filter(_is_cached, reachable)) if torch.is_autocast_enabled(card.device.type) else []
    known = {cast._cdata: weight for each in mirrors for weight, cast in zip(each.weights, each.casts or ())}
    for slot, cast in list(recorder.unguarded.items()):
        if cast._cdata in known:
            found[slot] = known[cast._cdata], recorder.unguarded.pop(slot)
            continue
        alike = (each for each in weights if each.shape == cast.shape and torch.equal(each.detach().to(dtype), cast))
        owners = (each for each in alike if getattr(existing_cast(card, each), "_cdata", None) == cast._cdata)
        if (weight := next(owners, None)) is not None:
            found[slot] = weight, recorder.unguarded.pop(slot)
    if any(cast.dtype is not dtype for _, cast in found.values()):
        raise Unfit("casts a weight under nested autocasts")
    recorder.outside.update((slot, cast) for slot, (_, cast) in found.items())
    return found


class Mirrors:
    """Copies of some weights' casts at fixed addresses, which all graphs that use these weights share."""

    def __init__(self, card: Card, weights: Sequence[Tensor], casts: Sequence[Tensor]) -> None:
        self._card, self.weights, self._tracked = card, list(weights), [each.requires_grad for each in casts]
        with torch.inference_mode(False):
            self.tensors = [torch.empty_like(each, requires_grad=False) for each in casts]
            self._sentinel = torch.zeros(1, dtype=torch.float32, device=card.device, requires_grad=True)
        self._mover = copies.Mover(self.tensors)
        self._versions = sum(map(_version, self.weights))
        self._witness: Tensor = None  # the sentinel's cast: when autocast lets go of it, it has emptied its cache
        self.casts: list[Tensor] | None = None

    def refresh(self) -> list[Tensor] | None:
        """Autocast's present casts, now in the mirrors too. None if they do not get gradients as they used to."""
        if self._witness is None or self._witness._use_count() == 1:
            self.casts = self._witness = None
            if (versions := sum(map(_version, self.weights))) != self._versions:
                hidden_writes.announce_to(self.weights)  # a call that awaits its backward pass may need the old casts
                self._versions = versions
            casts = list(map(self._card.cached_cast, self.weights))
            with torch._C._AutoDispatchBelowADInplaceOrView():
                self._mover.copy(self.tensors, casts)
            self.casts = casts if [each.requires_grad for each in casts] == self._tracked else None
            with torch.no_grad():
                self._witness = self._card.cached_cast(self._sentinel)
        return self.casts
