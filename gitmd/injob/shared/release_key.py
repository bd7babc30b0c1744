"""Names a PyTorch, a Python and a release of gitm together, without importing PyTorch."""

from __future__ import annotations

import os
import sys
import zlib


def of(torch_file: str) -> str:
    """`torch_file` is the package's `__init__.py`."""
    paths = [f"{os.path.dirname(torch_file)}/version.py"]  # which has its commit and its CUDA version too
    for folder, _, names in sorted(os.walk(os.path.dirname(os.path.dirname(__file__)))):
        paths += [f"{folder}/{name}" for name in sorted(names) if name.endswith(".py")]
    digest = 0
    for path in paths:
        with open(path, "rb") as file:
            digest = zlib.crc32(file.read(), digest)
    return f"pytorch-{sys.implementation.cache_tag}-{digest:08x}.json"
