"""Notes each use of `Tensor.data`, through which a program writes to a tensor without moving its version."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ...torchutil.value_kinds import MISSING, STAND_INS

MAX_STORAGES = 1 << 16
_SOLE_USE = 2  # a tensor, and its storage's Python object
_STOCK = torch._C.TensorBase.data
key = torch._C._storage_address


class Aliases:
    def __init__(self) -> None:
        self.clock = self._forgotten_at = 0
        self._taken_at: dict[int, int] = {}  # by storage
        self._property = property(self._get, _STOCK.__set__, _STOCK.__delete__, _STOCK.__doc__)

    def start(self) -> bool:
        """Returns whether uses are being noted. They are not if the program has a property of its own there."""
        if "data" not in vars(torch.Tensor):
            STAND_INS[id(self._property)] = self._property, MISSING
            torch.Tensor.data = self._property
            self._forget()
        return vars(torch.Tensor)["data"] is self._property

    def stop(self) -> None:
        if vars(torch.Tensor).get("data") is self._property:
            del torch.Tensor.data
        self._forget()

    def _forget(self) -> None:
        self._taken_at = {}
        self._forgotten_at = self.clock = self.clock + 1

    def _get(self, tensor: Any) -> Any:
        alias = _STOCK.__get__(tensor)
        if not torch.compiler.is_dynamo_compiling() and type(alias) is torch.Tensor:
            if len(self._taken_at) > MAX_STORAGES:
                self._forget()
            self.clock += 1
            try:  # noqa: SIM105  (a context manager would double the cost)
                self._taken_at[key(alias)] = self.clock
            except RuntimeError:  # it has no storage
                pass
        return alias

    def were_taken(self, keys: Iterable[int], since: int) -> bool:
        return self.clock != since and (
            self._forgotten_at > since or any(self._taken_at.get(each, 0) > since for each in keys)
        )

    def may_be_held(self, tensors: dict[int, Any]) -> bool:
        """Whether the program may still have an alias, taken earlier, of one of these tensors by storage."""
        storages = (tensors[each].untyped_storage() for each in tensors.keys() & self._taken_at.keys())
        return any(torch._C._storage_Use_Count(each._cdata) > _SOLE_USE for each in storages)
