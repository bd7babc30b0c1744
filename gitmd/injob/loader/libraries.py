"""What is known of the libraries in C that datasets use, beyond PyTorch's operators, NumPy and Pillow."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .batch_codec import plain_storage

# They read only their arguments. Left out are windows, video, writing, and whatever uses OpenCV's own random numbers.
_OPENCV = {
    *("imread", "imdecode", "imencode", "cvtColor", "resize", "flip", "rotate", "transpose", "copyMakeBorder"),
    *("warpAffine", "warpPerspective", "getRotationMatrix2D", "getAffineTransform", "getPerspectiveTransform", "remap"),
    *("blur", "boxFilter", "GaussianBlur", "medianBlur", "bilateralFilter", "filter2D", "Sobel", "Laplacian", "Canny"),
    *("erode", "dilate", "morphologyEx", "getStructuringElement", "threshold", "equalizeHist", "normalize", "LUT"),
    *("split", "merge", "add", "subtract", "multiply", "divide", "addWeighted", "absdiff", "inRange", "bitwise_and"),
    *("bitwise_or", "bitwise_not", "line", "circle", "rectangle", "fillPoly", "polylines", "boundingRect"),
}
# All that a pickle may name, besides what the fetch itself can reach. It calls them from C, where no call is seen.
_REBUILDERS = {
    "builtins": {"set", "frozenset", "complex", "bytearray", "range", "slice", "list", "dict", "tuple", "object"},
    "collections": {"OrderedDict", "defaultdict", "deque"},
    "copyreg": {"_reconstructor"},
    "_codecs": {"encode"},
    "numpy": {"ndarray", "dtype", "_reconstruct", "scalar", "_frombuffer"},
    "torch": {"_rebuild_tensor_v2", "_rebuild_tensor_v3", "_load_from_bytes", "Size", "device"},
}
# `torch.load` reads through a file that Python has opened, into storages of its own. Collating makes some too.
_LOADING_MODULES = (
    "torch._tensor",
    "torch.serialization",
    "torch._utils",
    "torch._weights_only_unpickler",
    "torch.storage",
)
_LOADING_CALLS = {"has_record", "get_record", "get_storage_from_record", "untyped_storage", "data_ptr", "nbytes"}
_LOADING_CALLS |= {
    "serialization_id",
    "get_record_offset",
    "__build_class__",
    "_new_using_fd_cpu",
    "_new_using_filename_cpu",
}


def is_loading(frame: Any, function: Any) -> bool:
    module = frame.f_globals.get("__name__")
    if function is os.fstat:  # for the length of the file that it has opened
        return bool(module == "PIL.ImageFile")
    return function.__name__ in _LOADING_CALLS and module in _LOADING_MODULES


def _is_opencvs(function: Any) -> bool:
    return function.__name__ in _OPENCV and vars(sys.modules.get("cv2", sys)).get(function.__name__) is function


def is_harmless(function: Any) -> bool:
    """Of a function written in C. What it unpickles, and the files that it opens, are checked in the worker."""
    is_unpickler = function.__module__ == "_pickle" and function.__name__ in ("load", "loads")
    return is_unpickler or _is_opencvs(function)


def is_rebuilder(module: str, name: str) -> bool:
    package = module.partition(".")[0]
    return name in _REBUILDERS.get(package, ()) or (module == "torch" and name.endswith("Storage"))


@contextlib.contextmanager
def in_a_worker(
    note: Callable[[Any], None], pause: Callable[[], object], resume: Callable[[], object]
) -> Iterator[None]:
    """No audit hook hears of the file that `cv2.imread` opens, so meanwhile it tells its path. Called by another name,
    it is then no longer the module's, and so not harmless. Collating takes no room in `/dev/shm`."""

    def telling(function: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        pause()
        note(filename)
        resume()
        return function(filename, *args, **kwargs)

    table: dict[str, Any] = vars(sys.modules["cv2"]) if "cv2" in sys.modules else {"imread": int}
    original, storage = table["imread"], torch.UntypedStorage
    table["imread"] = functools.partial(telling, original)
    storage._new_using_fd_cpu = storage._new_using_filename_cpu = staticmethod(plain_storage)
    try:
        yield
    finally:
        table["imread"] = original
        del storage._new_using_fd_cpu, storage._new_using_filename_cpu


def is_at_rest(local: Any) -> bool:
    """Whether a thread-local object holds what it would in a worker's new thread."""
    if local is torch.serialization._serialization_tls:
        return not any(vars(local).values())
    return type(local) is threading.local and not local.__dict__


def settings() -> object:
    """Those that can change a result."""
    opencv = sys.modules.get("cv2")
    return opencv and (opencv.useOptimized(), opencv.getNumThreads(), opencv.ipp.useIPP())
