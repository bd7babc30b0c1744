"""The record, benchmarks/results/public.json: one row for each program that has been started.

A row holds `plain`, one or two runs without gitm; `runs`, those with it, each with its verdicts; and `compile`, which
has a baseline and a machine of its own, since it may be measured at another time.
"""

import threading
from pathlib import Path
from typing import Any

from benchmarks import record

VERSION = 1
Row = dict[str, Any]
FINISHED = ("measured", "refuted")


def load(folder: Path = record.RESULTS) -> dict[str, Row]:
    return {row["program"]: row for row in record.load("public", folder).get("rows", [])}


def blank(name: str, command: str) -> Row:
    """All but `compile`, which outlives a new measurement of gitm."""
    unknown = (
        "revision",
        "device",
        "driver",
        "host",
        "is_settled",
        "printed_match",
        "files_match",
        "agrees_with_itself",
    )
    return {"program": name, "command": command, "state": "not run", **dict.fromkeys(unknown), "plain": [], "runs": []}


def stamp() -> Row:
    """The code and the machine that are being measured."""
    host = record.machine()
    return {"revision": record.revision(), "device": host.pop("gpu"), "driver": host.pop("driver"), "host": host}


class Record:
    """The rows, saved at every change. Several threads may update it."""

    def __init__(self, folder: Path) -> None:
        self.rows, self._folder, self._lock = load(folder), folder, threading.Lock()

    def update(self, name: str, **fields: Any) -> None:
        with self._lock:
            self.rows[name] = self.rows.get(name, {}) | fields
            record.save("public", {"version": VERSION, "rows": list(self.rows.values())}, self._folder)


def matches(plain: Row, runs: list[Row], key: str) -> bool | None:
    """Whether every run has the plain run's `printed` or `files`; None if there were none to compare."""
    return all(run[key] == plain[key] for run in runs) if any(each[key] for each in (plain, *runs)) else None


def gain(plain: Row, changed: Row, key: str) -> float | None:
    """The speed-up by `steady_per_s`, `loop_s` or `process_s`."""
    if not (plain[key] and changed[key]):
        return None
    return float(changed[key] / plain[key] if key == "steady_per_s" else plain[key] / changed[key])
