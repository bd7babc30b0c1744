"""`python -m benchmarks.public.publish` writes the record's figures into the README and docs/benchmarks.md."""

import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks import markdown
from benchmarks.public import catalogue
from benchmarks.public import rows as record
from benchmarks.public.rows import Row, gain

ROOT = Path(__file__).parents[2]
CLOCKS = ("steady_per_s", "loop_s", "process_s")
_FIGURES = re.compile(r"(?<=<!-- figures -->\n).*?(?=<!-- end -->)", re.DOTALL)


def _times(value: float | None) -> str:
    return f"{value:.2f}x" if value else "unknown"


def _replay_gain(row: Row, clock: str) -> float | None:
    is_replayed = row.get("state") == "measured" and len(row["runs"]) > 1
    return gain(row["plain"][0], row["runs"][-1], clock) if is_replayed else None


def _compiled(row: Row) -> str:
    if not (arm := row.get("compile")):
        return "not run"
    if arm["run"]["state"] in ("crashed", "timed out"):
        return str(arm["run"]["state"])
    return _times(gain(arm["plain"], arm["run"], "steady_per_s"))


def _output(row: Row) -> str:
    compared = {"values": row["printed_match"], "files": row["files_match"]}
    same, other = (" and ".join(name for name in compared if compared[name] is answer) for answer in (True, False))
    if row["agrees_with_itself"]:
        return f"other {other}"
    parts = [f"same {same}"] * bool(same) + [f"other {other}; plain runs differ too"] * bool(other)
    return "; ".join(parts) or "not compared"


def _line(name: str, row: Row) -> list[str]:
    if (state := row.get("state", "not run")) != "measured":
        output = _output(row) if state == "refuted" else ""
        return [f"`{name}`", state, *[""] * 4, _compiled(row), output]
    replay = [_times(_replay_gain(row, clock)) for clock in CLOCKS] if row["runs"][1:] else ["not run", "", ""]
    first = [_times(gain(row["plain"][0], row["runs"][0], clock)) for clock in CLOCKS[1:]]
    return [f"`{name}`", *replay, *first, _compiled(row), _output(row)]


def _mean(rows: Sequence[Row]) -> str:
    gains = [[_replay_gain(row, clock) or 0 for clock in CLOCKS] for row in rows]
    if missing := sum(not all(each) for each in gains):
        return f"There is no geometric mean, since {missing} of the {len(rows)} programs have no measured replay."
    steady, loop, process = map(statistics.geometric_mean, zip(*gains, strict=True))
    whole = f"{loop:.2f}x for the loop and {process:.2f}x for the process"
    return f"On replay the geometric mean is **{steady:.2f}x** steady, {whole}."


def _table(rows: dict[str, Row], names: Sequence[str]) -> str:
    head = ("Program", "Replay: steady", "loop", "process", "First run: loop", "process", "Compile: steady", "Output")
    return markdown.table(head, (_line(name, rows.get(name, {})) for name in names))


def summary(rows: dict[str, Row], names: Sequence[str]) -> str:
    """The speed-ups of these programs, their geometric mean, and the hardware."""
    chosen = [rows.get(name, {}) for name in names]
    stamps = (each for row in chosen for each in (row, row.get("compile", {})) if each.get("host"))
    cards = {f"{each['device']} (driver {each['driver']})" if each["device"] else "a CPU" for each in stamps}
    hardware = f"Measured on {', '.join(sorted(cards))}.\n" if cards else ""
    return f"{_table(rows, names)}\n\n{_mean(chosen)}\n{hardware}"


def _runs(row: Row) -> list[str]:
    def seconds(clock: str) -> str:
        return " / ".join(
            f"{run[clock]:.1f}" if run[clock] else run["state"] for run in (row["plain"][0], *row["runs"])
        )

    last = {"+".join(each["levers"]): each["verdict"] for run in row["runs"] for each in run["verdicts"]}
    verdicts = ", ".join(f"`{levers}` {verdict}" for levers, verdict in last.items()) or "none"
    verdicts += "; more may follow" * (row["is_settled"] is False)
    return [f"`{row['program']}`", row["revision"], seconds("loop_s"), seconds("process_s"), verdicts]


def _main_names() -> list[str]:
    return [name for name, program in catalogue.load().items() if program.is_main]


def details(rows: dict[str, Row]) -> str:
    """The summary, the programs outside its mean, and each run's times."""
    main = _main_names()
    others = [name for name in catalogue.load() | rows if name not in main]
    text = f"{summary(rows, main)}\nOutside the mean:\n\n{_table(rows, others)}\n"
    if started := [row for row in rows.values() if row["plain"]]:
        table = markdown.table(("Program", "Revision", "Loop, s", "Process, s", "Verdicts"), map(_runs, started))
        text += f"\nThe plain run, and then each run with gitm. The record has the verdicts' reasons.\n\n{table}\n"
    return text


def pages() -> dict[Path, str]:
    """Each page as it should be."""
    rows, found = record.load(), {}
    for name, figures in {"README.md": summary(rows, _main_names()), "docs/benchmarks.md": details(rows)}.items():
        parts = _FIGURES.split((ROOT / name).read_text())
        if len(parts) != 2:
            raise ValueError(f"{name} has lost the marks around its figures")
        found[ROOT / name] = figures.join(parts)
    return found


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
