"""Casts that gitm's own runs leave in autocast's cache, where the program's code then finds them.

Autograd runs a cast's node right after that of its first use. One that was made earlier would run later, and a weight
that is also used without its cast would get its gradients summed in another order.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ...torchutil.tensor_compare import Tensor
from ..tape.recorder import Recorder
from . import autocast_casts
from .capture_pool import Card

_AT_ONCE = 1 << 62  # in autograd's order, in which the highest number goes first


def made_in(card: Card, recorder: Recorder) -> list[Tensor]:
    """Those of a recorded call that outlast it."""
    device = card.device.type
    if not (autocast_casts.is_nested() and torch.is_autocast_cache_enabled() and torch.is_autocast_enabled(device)):
        return []
    casts, dtype = autocast_casts.casts_of_weights(recorder), torch.get_autocast_dtype(device)
    found = (autocast_casts.existing_cast(card, weight) for step, weight in casts if step.kwargs.get("dtype") is dtype)
    return [each for each in found if each is not None]


def renumber(casts: Iterable[Tensor], first_node: int) -> None:
    """Those from autograd's number `first_node` on will run as if their first use had made them."""
    for cast in casts:
        if (node := cast.grad_fn) is not None and node._sequence_nr() >= first_node:
            node._set_sequence_nr(_AT_ONCE)
