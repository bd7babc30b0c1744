"""`python -m benchmarks.speed.publish` writes docs/benchmarks.md from the records."""

import re
import statistics
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import jinja2

from benchmarks import markdown
from benchmarks.public import publish as public
from benchmarks.speed import rows as record
from benchmarks.speed.cases import CASES
from benchmarks.speed.rows import Row, speedup

ROOT = Path(__file__).parents[2]


def _of(rows: Iterable[Row], kind: str, arm: str | None = None) -> list[Row]:
    return [row for row in rows if CASES[row["case"]].kind == kind and arm in (None, row["arm"])]


def _gain(row: Row | None) -> str:
    return "" if not row else f"{speedup(row):.2f}x" if row["state"] == "measured" else row["state"]


def _times(row: Row) -> list[str]:
    seconds = (statistics.median(sample["seconds"] for sample in arm) for arm in zip(*row["pairs"], strict=True))
    return [" / ".join(f"{each:.2f}" for each in seconds), f"{speedup(row):.2f}x", f"{speedup(row, 'wall_s'):.2f}x"]


def _memory(row: Row) -> str:
    return " / ".join(f"{each / 2**30:.1f}" if each else "unknown" for each in row["peak_memory_bytes"] or ())


def _name(row: Row) -> str:
    return f"`{re.sub('^(first|compile)-', '', row['case'])}`"


def _levers(row: Row) -> str:
    return ", ".join(f"`{name.removesuffix(' (live)')}`" for name in row["pairs"][-1][1]["applied"]) or "nothing"


def _table(rows: Sequence[Row], kind: str, arm: str | None = None) -> str:
    def line(row: Row) -> list[str]:
        if not row["pairs"]:
            return [_name(row), "not run"]
        equivalence = row["equivalence"] + ": **refuted**" * (row["state"] == "refuted")
        return [_name(row), str(len(row["pairs"])), _levers(row), *_times(row), _memory(row), equivalence]

    head = ("Job", "Rounds", "Kept", "Without / with, s", "Speed-up", "Whole `srun`", "Memory, GiB", "Output")
    return markdown.table(head, map(line, _of(rows, kind, arm)))


def _rounds(rows: Sequence[Row]) -> str:
    def line(row: Row) -> list[str]:
        if not row["pairs"]:
            return [_name(row), "not run"]
        plain = [a["seconds"] for a, _ in row["pairs"]]
        changes = (f"{b['seconds'] / a['seconds'] - 1:+.1%}" for a, b in row["pairs"])
        return [_name(row), ", ".join(changes), f"{max(plain) / min(plain) - 1:.1%}"]

    return markdown.table(("Job", "Change in time, by round", "Plain runs differ by"), map(line, _of(rows, "unharmed")))


def _compiled(rows: Sequence[Row]) -> str:
    def line(row: Row) -> list[str]:
        if not row["pairs"]:
            return [_name(row), row["arm"], "not run"]
        warm_s = statistics.median(sample["compile_s"] for _, sample in row["pairs"])
        steady = statistics.geometric_mean(a["seconds"] / (b["seconds"] - b["compile_s"]) for a, b in row["pairs"])
        compiling = f"{row['tuning'][0]['compile_s']:.1f} / {warm_s:.1f}"
        ours = " / ".join(_gain(each) for each in rows if f"compile-{each['case']}" == row["case"])
        return [_name(row), row["arm"], compiling, *_times(row), f"{steady:.2f}x", row["equivalence"], ours]

    head = ("Job", "Mode", "Compiling, cold / warm, s", "Without / with, s", "Speed-up", "Whole `srun`")
    return markdown.table(
        (*head, "Less compiling", "Output", "gitm, exact / tolerant"), map(line, _of(rows, "compile"))
    )


def _sweep(rows: Sequence[Row], name: str) -> str:
    def line(row: Row) -> list[str]:
        last = row["verdicts"][-1] if row["verdicts"] else {"verdict": "not run", "reason": ""}
        figures = [*_times(row)[:2], _memory(row)] if row["pairs"] else [""] * 3
        return [row["arm"], last["verdict"], str(len(row["pairs"]) or ""), *figures, last["reason"]]

    head = (f"`{name.removeprefix('sweep-')}`", "Verdict", "Pairs", "Without / with, s", "Speed-up", "Memory, GiB")
    return markdown.table((*head, "Reason"), (line(row) for row in rows if row["case"] == name))


def _mean(rows: Sequence[Row], arm: str) -> str:
    replays = _of(rows, "replay", arm)
    if missing := sum(row["state"] != "measured" for row in replays):
        return f"no geometric mean, with {missing} of the {len(replays)} jobs refuted or not run"
    own, whole = (statistics.geometric_mean(speedup(row, clock) for row in replays) for clock in ("seconds", "wall_s"))
    return f"a geometric mean of **{own:.2f}x** ({whole:.2f}x for the whole `srun`)"


def _figures(rows: Sequence[Row]) -> str:
    found = {(row["case"], row["arm"]): row for row in rows}
    lines = [
        [
            _name(row),
            _gain(found.get((f"first-{row['case']}", "exact"))),
            _gain(row),
            _gain(found[row["case"], "tolerant"]),
        ]
        for row in _of(rows, "replay", "exact")
    ]
    return markdown.table(("Job", "First run, same bytes", "Replay, same bytes", "Replay, tolerant"), lines)


def pages() -> dict[Path, str]:
    rows = list(record.load().values())
    cards = {f"{row['device']} (driver {row['driver']}, {row['host']['cores']} cores)" for row in rows if row["host"]}
    page = jinja2.Template(Path(__file__).with_name("page.md").read_text(), keep_trailing_newline=True).render(
        hardware=", ".join(sorted(cards)),
        public=public.details(public.record.load()),
        figures=_figures(rows),
        compiled=_compiled(rows),
        rounds=_rounds(rows),
        mean=partial(_mean, rows),
        table=partial(_table, rows),
        sweep=partial(_sweep, rows),
    )
    return {ROOT / "docs/benchmarks.md": page}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
