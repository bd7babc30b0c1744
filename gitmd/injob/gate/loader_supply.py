"""Tells the live gate how the program's own DataLoader workers feed its loop. It changes nothing."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..torchutil.process_state import PASS
from .patch import Patch
from .scheduler import Supply


class LoaderSupply:
    """Follows the iterator that last asked its workers for a batch, for as long as some lever is being tried."""

    def __init__(self) -> None:
        self._iterator: Callable[[], Any] = lambda: None
        self._patch: Patch | None = None

    def follow(self, is_wanted: bool) -> None:
        if is_wanted and not self._patch:
            owner = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
            self._patch = Patch(owner, "_try_put_index", [], self._note)
            self._patch.apply()
        elif self._patch and not is_wanted:
            self._patch.undo()
            self._patch = None

    def _note(self, _: Any, iterator: Any) -> Any:
        self._iterator = weakref.ref(iterator)
        return PASS

    def __call__(self) -> Supply:
        with contextlib.suppress(AttributeError):  # there is none
            if not (iterator := self._iterator())._shutdown:
                queues = {iterator._worker_result_queue, iterator._data_queue}  # two, if batches are pinned
                early = sum(len(each) > 1 for each in iterator._task_info.values())  # these came out of order
                return Supply(iterator._num_workers, early + sum(each.qsize() for each in queues))
        return Supply()
