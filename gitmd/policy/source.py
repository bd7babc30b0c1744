"""Where a policy comes from: a file, a name, or the hexadecimal text that carries it with the job."""

import functools
import os
from pathlib import Path

from gitmd.policy import document
from gitmd.policy.model import DEFAULT, Policy

_PACKAGE = Path(__file__).parents[1]
NAMED = _PACKAGE / "policies" if (_PACKAGE / "policies").is_dir() else _PACKAGE.parent / "policies"


def read(file_or_name: str) -> bytes:
    if "/" in file_or_name or os.path.isfile(file_or_name):
        return document.read(os.path.expanduser(file_or_name))  # a shell leaves --policy=~/F as it is
    names = sorted(path.stem for path in NAMED.glob("*.yaml"))
    if file_or_name not in names:
        raise document.DocumentError(file_or_name, None, f"no such file, and not a named policy ({', '.join(names)})")
    return document.read(str(NAMED / f"{file_or_name}.yaml"))


@functools.lru_cache(maxsize=64)
def from_hex(text: str) -> Policy:
    return document.parse(bytes.fromhex(text), "the policy", Policy) if text else DEFAULT
