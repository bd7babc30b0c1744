"""A thread that reads gitmd's orders, and puts a lever into PyTorch only for as long as it is wanted."""

from __future__ import annotations

import _thread
import atexit
import importlib
import os
import signal
import time
from typing import Any

from . import hooks, patch
from .link import TRIAL, Link, Order
from .live import LiveGate
from .ranks import Ranks
from .turns import Turns

POLL_S = 0.25
UNASKED_S = 120.0  # a lever that the job has not called by then is taken out again
LEVERS = {
    "scans": "scans",
    "loader": "loader",
    "graphs": "modules",
    "staging": "staging",
    "reuse": "reuse",
    "tf32": "modules",
    "fused-attention": "modules",
    "bf16": "modules",
    "channels-last": "modules",
    "attention": "modules",
    "fused-optimizer": "optimizers",
    "autotune": "autotune",
}
"""In the order of trying, each with its file. That file's `Lever(*gates)` has `patches` and `close()`."""


class Driver:
    def __init__(self, spool: str, live: str, started: float) -> None:
        self._link, self._ranks = Link(spool, live == TRIAL), Ranks()
        self._gates: dict[str, list[LiveGate]] = {}
        turns = Turns(time.perf_counter, started)
        for lever, file in LEVERS.items():
            self._gates.setdefault(file, []).append(LiveGate(lever, self._link, turns, self._ranks, hooks.wait))
        self._installed: dict[str, Any] = {}
        self._orders: dict[str, Order | None] = {}
        self._ordered_at: dict[LiveGate, float] = {}
        self._polling = _thread.allocate_lock()

    def start(self) -> None:
        os.register_at_fork(after_in_child=hooks.State.leave)
        atexit.register(self._polling.acquire, timeout=1)  # a thread inside PyTorch would abort the exit
        self._poll()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._loop, ())  # not one of `threading`'s, which programs count and join
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _loop(self) -> None:
        while True:
            time.sleep(POLL_S)
            with self._polling:
                try:
                    self._poll()
                except Exception:
                    hooks.State.leave()
                    return

    def _order(self, gate: LiveGate) -> Order | None:
        order = None if hooks.State.has_left else self._orders[gate.lever]
        is_unasked, now = order and not (order.proved or gate.was_asked), time.monotonic()
        return None if is_unasked and now - self._ordered_at.setdefault(gate, now) > UNASKED_S else order

    def _poll(self) -> None:
        self._ranks.look()
        if self._link.has_news():
            self._orders = {lever: self._link.order(lever) for lever in LEVERS}
        for file, gates in self._gates.items():
            for gate in gates:
                gate.order = self._order(gate)
            try:
                self._fit(file, gates)
            except Exception as error:
                for gate in gates:
                    if gate.is_wanted:
                        gate.refuse("skipped" if isinstance(error, hooks.Unfit) else "failed", hooks.describe(error))
        if self._installed:
            hooks.State.look_around()

    def _fit(self, file: str, gates: list[LiveGate]) -> None:
        is_wanted = any(gate.is_wanted for gate in gates)
        if is_wanted and file not in self._installed:
            if file != "loader" and patch.has_compiled():
                raise hooks.Unfit("the program uses torch.compile")
            lever = self._installed[file] = importlib.import_module(f"{__package__}.{file}").Lever(*gates)
            for each in lever.patches:
                each.apply()
        elif not is_wanted and file in self._installed:
            lever = self._installed.pop(file)
            for each in lever.patches:
                each.undo()
            lever.close()
        elif is_wanted and hasattr(self._installed[file], "watch"):
            self._installed[file].watch()
