"""Stands in for the tensors that a recorded call's nodes save, and raises PyTorch's own errors about them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from ...torchutil import process_state
from ...torchutil.process_state import Unfit
from ...torchutil.tensor_compare import Tensor
from .recomputation import CheckpointFacts

_C = torch._C


class Saved:
    """Stands for one tensor that a recorded node has saved, and says where a replay has that tensor."""

    kind: int
    place: int  # among those of its kind
    bit: int  # its own, in the sets of saved values that are kept as integers
    geometry: tuple[Any, ...] | None = None  # None: it is that tensor itself, even if its `.data` has been swapped
    is_versioned = was_on_host = False
    dropped: tuple[int, int] | None = None  # the checkpoint that would not keep it, and its number there
    reseeds = False  # that checkpoint's recomputation would set the card's generator
    recompute: Callable[[], Tensor] | None = None  # by that checkpoint, in the recorded call itself
    checked_by: list[int] | None = None  # for a checkpoint's input: the checkpoints that test its version
    origin = ""  # as PyTorch's errors name it

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype = tensor, tensor.dtype
        self.is_conj, self.is_neg = tensor.is_conj(), tensor.is_neg()
        self.version = 0 if tensor.is_inference() else tensor._version
        # A node keeps a copy of its own result, and any other tensor itself. It is the newest node as it does so.
        is_own_result = tensor.grad_fn and tensor.grad_fn._sequence_nr() + 1 == _C._autograd._get_sequence_nr()
        self.itself = None if is_own_result else tensor._cdata

    def detached(self) -> Tensor:
        self.origin = self.origin or _origin(self.tensor)
        return self.tensor.detach()


def _origin(tensor: Tensor) -> str:
    return "" if tensor.grad_fn is None else f", which is output {tensor.output_nr} of {tensor.grad_fn.name()},"


def _hint() -> str:
    """From an error of PyTorch's own, since releases word it differently."""
    try:
        with torch.enable_grad():
            (result := torch.ones((), device="cpu", requires_grad=True).exp()).detach().add_(1)
        result.grad_fn._saved_result  # noqa: B018
    except RuntimeError as error:
        return str(error).partition("Hint:")[2]
    return ""


def raise_changed(saved: Saved, tensor: Tensor, now: int, expected: int) -> NoReturn:
    """As PyTorch words it."""
    origin = _origin(tensor) or saved.origin
    kind = f"{tensor.device.type.upper()}BFloat16Type" if tensor.dtype is torch.bfloat16 else tensor.type()
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"[{kind} {list(tensor.shape)}]{origin} is at version {now}; expected version {expected} instead. "
        f"Hint:{_hint()}"
    )


def raise_freed() -> NoReturn:
    """PyTorch's own error, from a graph that has been freed."""
    with torch.enable_grad(), process_state.more_batching(-process_state.batching_levels()):
        square = (leaf := torch.ones((), device="cpu", requires_grad=True)).square()
        torch.autograd.grad(square, leaf)
    square.grad_fn(square)
    raise AssertionError


class Saver:
    """The saved-tensor hooks of a recorded call. Its nodes get the tensors that they saved, or, while `source` is
    set, those of a replay."""

    def __init__(self, reachable: Sequence[Tensor]) -> None:
        self.reachable = reachable
        self.source: Callable[[Saved], Tensor] | None = None
        self._saved: list[weakref.ref[Saved]] = []
        self.first_node = torch._C._autograd._get_sequence_nr()
        self.checkpoints: CheckpointFacts | None = None
        self.checkpoint_inputs: list[Saved | None] = []

    def pack(self, tensor: Tensor) -> Saved:
        self._saved.append(weakref.ref(saved := Saved(tensor)))
        return saved

    def unpack(self, saved: Saved) -> Tensor:
        if self.source:
            return self.source(saved)
        if saved.recompute:
            return saved.recompute()
        if not saved.tensor.is_inference() and saved.tensor._version != saved.version:
            raise_changed(saved, saved.tensor, saved.tensor._version, saved.version)
        return saved.tensor

    def alive(self) -> list[Saved]:
        return [saved for each in self._saved if (saved := each()) is not None]

    def check_versions(self) -> None:
        if any(saved.tensor._version != saved.version for saved in self.alive()):
            raise Unfit("changes a tensor that its backward pass needs")

    def let_stand(self) -> None:
        """The recorded call counts as the program's own after all, so its checkpoints drop their values as usual."""
        self.checkpoint_inputs = []
        for saved in self.alive():
            saved.tensor = None if saved.recompute else saved.tensor
        self.break_cycles()

    def break_cycles(self) -> None:
        """A node that saves its own result would otherwise never be freed. An older tensor stays itself."""
        for saved in self.alive():
            node = None if saved.tensor is None else saved.tensor.grad_fn
            if node is not None and node._sequence_nr() >= self.first_node:
                saved.tensor = saved.detached()
