"""PyTorch beyond its operators, and Pillow's files. `torch.load` reads through a file that Python has opened."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import torch

from ..batch_codec import plain_storage
from .library import Guard, Library, Replacement

# All that a pickle may name, besides what the fetch itself can reach. It calls them from C, where no call is seen.
_REBUILDERS = {
    "builtins": {"set", "frozenset", "complex", "bytearray", "range", "slice", "list", "dict", "tuple", "object"},
    "collections": {"OrderedDict", "defaultdict", "deque"},
    "copyreg": {"_reconstructor"},
    "_codecs": {"encode"},
    "numpy": {"ndarray", "dtype", "_reconstruct", "scalar", "_frombuffer"},
    "torch": {"_rebuild_tensor_v2", "_rebuild_tensor_v3", "_load_from_bytes", "Size", "device"},
}
_SHARING = "_new_using_fd_cpu", "_new_using_filename_cpu"
_LOADING = "has_record", "get_record", "get_storage_from_record", "get_record_offset", "serialization_id"
_LOADING_MODULES = {
    f"torch.{name}" for name in ("_tensor", "serialization", "_utils", "_weights_only_unpickler", "storage")
}
_LOADING_CALLS = {*_SHARING, *_LOADING, "untyped_storage", "data_ptr", "nbytes", "__build_class__"}


def is_loading(module: object, function: Any) -> bool:
    """Collating makes storages too."""
    return module in _LOADING_MODULES and function.__name__ in _LOADING_CALLS


def is_rebuilder(module: str, name: str) -> bool:
    package = module.partition(".")[0]
    return name in _REBUILDERS.get(package, ()) or (module == "torch" and name.endswith("Storage"))


def is_at_rest(local: Any) -> bool:
    """Whether a thread-local object holds what it would in a worker's new thread."""
    if type(local).__module__ in ("torch.serialization", "torch._guards"):  # all their fields begin empty
        return not any(vars(local).values())
    return type(local) is threading.local and not local.__dict__


class PyTorch(Library):
    package = "torch"

    def guards(self, guard: Guard) -> Iterable[Replacement]:
        """Collating takes no room in `/dev/shm`."""
        return [(torch.UntypedStorage, name, staticmethod(plain_storage)) for name in _SHARING]
