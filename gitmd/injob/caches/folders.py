"""Mirrors the cache folders of Inductor, Triton and CuPy, unless the user has chosen their own."""

import _thread
import atexit
import contextlib
import os
import sys
import time

from . import keys
from .mirror import Mirror
from .store import Grant, Store

FIRST_SAVE_S = 5.0  # the wait doubles each time. A job that is killed never reaches the save at its exit.
_IN_HOME = {
    "triton": ("~/.triton/cache", ("TRITON_CACHE_DIR", "TRITON_HOME", "TRITON_CACHE_MANAGER")),
    "cupy": ("~/.cupy/kernel_cache", ("CUPY_CACHE_DIR", "CUPY_CACHE_IN_MEMORY")),
}


def _default_folder(kind: str) -> "str | None":
    """None if the library is told to use another, or no cache."""
    if kind in _IN_HOME:
        folder, variables = _IN_HOME[kind]
        return None if any(name in os.environ for name in variables) else os.path.expanduser(folder)
    folder = os.path.abspath(sys.modules["torch._inductor.runtime.runtime_utils"].default_cache_dir())
    is_default = os.environ.get("TORCHINDUCTOR_CACHE_DIR", folder) == folder  # PyTorch sets it to its default
    return folder if is_default and not sys.modules["torch._inductor.config"].force_disable_caches else None


def _inductor_s() -> float:
    """What this process has spent in torch.compile, by PyTorch's own clock."""
    return float(sys.modules["torch._dynamo.utils"].calculate_time_spent()["total_wall_time"])


class _Keeper:
    def __init__(self, grant: Grant, kind: str, root: str, since: float) -> None:
        began = time.perf_counter()
        self._store = Store(grant, kind, (keys.environment(), keys.own_code()))
        self._mirror, self._kind, self._root = Mirror(self._store, root, since), kind, root
        restored, stored = self._mirror.restore()
        self._store.log(found=restored)
        self._pid, self._lock, self._is_saving = os.getpid(), _thread.allocate_lock(), False
        # Compile times are compared only between runs of the same work that found all of the files missing.
        self._cold_name, self._is_cold = f"cold-{grant.work}", not stored
        cold = self._store.get(self._cold_name) if restored == stored > 0 else None
        self._cold_s, self._own_s = cold[0] if cold else 0.0, time.perf_counter() - began

    def begin_saving(self, *_: object) -> None:
        """The thread is not one of `threading`'s, which a program may list and join."""
        if not self._is_saving:
            self._is_saving = True
            with contextlib.suppress(RuntimeError):
                atexit.register(self._save, is_last=True)
                _thread.start_new_thread(self._save_at_times, ())

    def _save_at_times(self) -> None:
        wait_s = FIRST_SAVE_S
        while True:
            time.sleep(wait_s)
            self._save(is_last=False)
            wait_s *= 2

    def _save(self, is_last: bool) -> None:
        if os.getpid() != self._pid:  # a forked child, in which the lock may be held for ever
            return
        with self._lock, contextlib.suppress(Exception):
            began = time.perf_counter()
            if _default_folder(self._kind) == self._root:
                self._store.log(written_bytes=self._mirror.save())
            self._own_s += time.perf_counter() - began
            if is_last and self._kind == "inductor" and (compile_s := _inductor_s()):
                if self._is_cold:
                    self._store.put(self._cold_name, compile_s, b"")
                elif self._cold_s:
                    self._store.log(spent_s=compile_s + self._own_s, before_s=self._cold_s)


def install(grant: Grant, kind: str, since: float) -> None:
    if root := _default_folder(kind):
        keeper = _Keeper(grant, kind, root, since)
        if kind == "inductor":  # its worker processes import it too, but only the program compiles frames
            sys.modules["torch._dynamo.convert_frame"].register_bytecode_hook(keeper.begin_saving)
        else:
            keeper.begin_saving()
