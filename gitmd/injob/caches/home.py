"""Triton, CuPy and the CUDA driver cache in the user's home, so they need gitm only if that does not last."""

import os

from .store import Grant, Store

_DRIVER = "CUDA_CACHE_PATH"


def is_lasting() -> bool:
    home = os.path.expanduser("~")
    temporary = ("/tmp", "/dev/shm", os.environ.get("TMPDIR"), os.environ.get("SLURM_TMPDIR"))
    is_temporary = any(f"{home}/".startswith(f"{folder.rstrip('/')}/") for folder in temporary if folder)
    return not is_temporary and os.access(home, os.W_OK)


def keep_driver_cache(grant: Grant) -> None:
    """The variable is set beneath `os.environ`, where the driver reads it and the program does not see it."""
    if os.environ.get(_DRIVER, "").startswith(f"{grant.folder}/driver-"):  # by a parent process
        del os.environ[_DRIVER]
    if _DRIVER in os.environ or "CUDA_CACHE_DISABLE" in os.environ or os.path.exists(os.path.expanduser("~/.nv")):
        return
    store = Store(grant, "driver", None)
    for name in (_DRIVER, f"GITM_SET_{_DRIVER}"):  # by the latter, a nested step knows that it is not the user's
        os.putenv(name, store.folder)
    if os.path.isdir(store.folder):
        store.log(found=1)
