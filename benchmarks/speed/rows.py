"""The record, benchmarks/results/speed.json: one row for each arm of each case, whether it has been run or not."""

import statistics
from typing import Any

from benchmarks import record
from benchmarks.speed.cases import ARMS, CACHES, CASES

VERSION = 1
Row = dict[str, Any]
Rows = dict[tuple[str, str], Row]
_REFUSALS = ("rolled-back", "invalid", "oom", "failed")


def blank(name: str, arm: str) -> Row:
    case = CASES[name]
    asked = {"case": name, "arm": arm, "command": case.command, "shapes": case.shapes, "precision": case.precision}
    unknown = dict.fromkeys(("revision", "device", "driver", "host", "equivalence", "peak_memory_bytes"))
    return (
        asked | {"cache": CACHES[case.kind], "state": "not run"} | unknown | {"pairs": [], "tuning": [], "verdicts": []}
    )


def load() -> Rows:
    found = {(row["case"], row["arm"]): row for row in record.load("speed").get("rows", [])}
    return {(name, arm): found.get((name, arm)) or blank(name, arm) for name in CASES for arm in ARMS[CASES[name].kind]}


def save(rows: Rows) -> None:
    record.save("speed", {"version": VERSION, "rows": list(rows.values())})


def speedup(row: Row, clock: str = "seconds") -> float:
    return statistics.geometric_mean(plain[clock] / changed[clock] for plain, changed in row["pairs"])


def _stamp(row: Row) -> None:
    machine, revision = record.machine(), record.revision()
    row["revision"] = " ".join(dict.fromkeys([*(row["revision"] or "").split(), revision]))
    row |= {"device": machine.pop("gpu"), "driver": machine.pop("driver"), "host": machine}
    peaks = [[sample.get("peak_memory_bytes") or 0 for sample in arm] for arm in zip(*row["pairs"], strict=True)]
    row["peak_memory_bytes"] = [max(each) or None for each in peaks] or None


def verdict(trial: dict[str, Any]) -> dict[str, Any]:
    return {name: trial[name] for name in ("levers", "stage", "verdict", "reason", "speedup", "interval")}


def add_pair(row: Row, plain: dict[str, Any], changed: dict[str, Any]) -> None:
    """Under an exact policy, other bytes refute a row, unless the program's own runs differ too."""
    row["pairs"].append([plain, changed])
    _stamp(row)
    same, count = sum(a["digest"] == b["digest"] for a, b in row["pairs"]), len(row["pairs"])
    repeats = len({sample["digest"] for sample, _ in row["pairs"]}) == 1
    row["equivalence"] = (
        "same bytes" if same == count else f"same bytes in {same} of {count}" if same else "other bytes"
    )
    if same < count and None not in (moved := [sample.get("deviation") for _, sample in row["pairs"]]):
        row["equivalence"] += f"; results moved by {max(moved):.1e}"
    if not repeats:
        row["equivalence"] += "; plain runs differ too"
    row["state"] = "refuted" if row["arm"] == "exact" and same < count and repeats else "measured"


def add_trial(row: Row, trial: dict[str, Any]) -> None:
    """A batch size's pairs are the gate's own, from its last trial against the default size."""

    def sample(each: dict[str, Any]) -> dict[str, Any]:
        peak = (each["conditions"] or {}).get("peak_memory_bytes")
        return {"seconds": each["seconds"], "wall_s": each["wall_s"], "peak_memory_bytes": peak}

    if trial["verdict"] != "skipped" and "--batch-size" not in trial["evidence"]["against"]["settings"]:
        row["verdicts"].append(verdict(trial))
        row["pairs"] = [list(map(sample, pair)) for pair in trial["evidence"]["pairs"]]
        _stamp(row)
        is_refused = trial["verdict"] in _REFUSALS
        row["state"] = "refuted" if is_refused else "measured"
        row["equivalence"] = trial["reason"] if is_refused else "every score within 0.001, and as many of them"
