"""Review answers for terminals and spreadsheets. Users' words stay text in both."""

import csv
import io
import json
import pwd
import time
from collections.abc import Mapping, Sequence
from typing import Any

from gitmd.report import words

Row = Mapping[str, Any]
METHOD = (
    "Gains count only the time in which a setting is known to have acted, at no more than its verified rate, "
    "less what trying cost. They rest on samples that the jobs report themselves."
)


def user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def amount(value: float | None) -> str:
    return "unknown" if value is None else f"{value:z,.{0 if abs(value) >= 1000 else 2}f}"


def money(value: float) -> str:
    return f"{value:,.2f}"


def times(speedup: float | None) -> str:
    return words.gain(speedup, None)


def run_time(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:,.{0 if seconds >= 100 else 1}f} s"


def floor(row: Row) -> str:
    if row["headroom"]:
        return "cleared" if row["cleared_floor"] else "missed"
    return "headroom unknown" if row["headroom"] is None else "no headroom"


def _cell(value: object) -> object:
    if isinstance(value, dict | list | bool):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    shown = words.plain(value)
    return f"'{shown}" if shown.lstrip().startswith(("=", "+", "-", "@")) else shown  # or it would be a formula


def as_csv(rows: Sequence[Row]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([list(row) for row in rows[:1]] + [list(map(_cell, row.values())) for row in rows])
    return out.getvalue()


def savings(answer: Row) -> list[str]:
    by, total = answer["by"], answer["total"]
    amounts = ("gpu_hours", "saved_gpu_hours", "tuning_gpu_hours", "net_gpu_hours", "net_kwh", "confirmed_gpu_hours")

    def figures(row: Row) -> list[object]:
        charge = [] if row["charge"] is None else [money(row["charge"])]
        return [row["runs"], *(amount(row[name]) for name in amounts), *charge]

    def names(row: Row) -> list[object]:
        if by == "shape":
            lengths = map(run_time, (row["run_before_s"], row["run_after_s"]))
            return [row["shape"], user(row["uid"]), row["entry"], times(row["speedup"]), floor(row), *lengths]
        return [user(row["uid"]) if by == "user" else row["account"]]

    left = ["SHAPE", "USER", "PROGRAM", "VERIFIED", "15% FLOOR", "BEFORE", "AFTER"] if by == "shape" else [by.upper()]
    right = ["RUNS", "GPU-H", "SAVED", "TUNING", "NET", "NET KWH", "CONFIRMED", "CHARGE"][: len(figures(total))]
    rows = [names(row) + figures(row) for row in answer["rows"]] + [["total", *[""] * len(left[1:]), *figures(total)]]
    gate = f"{total['shapes_cleared_floor']} of {total['shapes_with_headroom']} shapes with headroom"
    return [*words.table(left + right, rows), "", f"{gate} cleared the 15% floor.", METHOD]


def audit(rows: Sequence[Row]) -> list[str]:
    return words.table(
        ("WHEN", "BY", "NODE", "ACTION", "SHAPE", "KEPT", "DETAIL", "REASON"),
        [
            (
                *(when(row["started"]), user(row["uid"]), row["node"], row["action"], row["shape"], row["kept"]),
                " ".join(
                    f"{name}={when(value) if name in ('before', 'since', 'until') else value}"
                    for name, value in row["detail"].items()
                ),
                row["reason"],
            )
            for row in rows
        ],
    )


def _proof(proof: Row) -> list[tuple[str, str]]:
    kept, run, context = proof["kept"], proof["proved_in"], proof["kept"]["context"]
    state = kept["state"] + (f", once {kept['barred']}" if kept["barred"] not in (None, kept["state"]) else "")
    where = f"in job {run['job_id'] or run['id']} on {run['node']}" if run else "in a run that is no longer here"
    gpus = f"{context['gpus']} x {context['gpu_model']}, driver {context['driver']}" if context["gpus"] else "no GPU"
    return [
        ("proof", f"{kept['id']}: {words.label(kept['levers'], kept['settings'])}, {state}"),
        ("", f"{words.gain(kept['speedup'], kept['interval'])} by {proof['reason'] or 'a trial not yet received'}"),
        ("", f"{when(kept['started'])} {where}, as {user(kept['uid'])}; {gpus}; program {context['program']}"),
        ("", "self-reported, and " + ("confirmed" if kept["confirmed"] else "not confirmed") + " by an administrator"),
        *(
            ("", f"{when(each['started'])} {each['action']} by {user(each['uid'])}: {each['reason'] or 'no reason'}")
            for each in proof["audit"]
        ),
    ]


def provenance(found: Row) -> list[str]:
    facts = [fact for proof in found["provenance"] for fact in _proof(proof)]
    for receipt in found["receipts"]:
        facts += [("receipt", f'{receipt["command"]}   # "$@" is the job\'s own command; {receipt["of"]}')]
        facts += [("", f"needs gitm: {', '.join(receipt['needs_gitm'])}")] if receipt["needs_gitm"] else []
    return [""] * bool(facts) + [f"{name:<9}{words.plain(line)}" for name, line in facts]


def metrics(rows: Sequence[Row]) -> str:
    """In Prometheus's text format, from savings by account. Gauges: a revocation or a prune lowers them."""
    import prometheus_client as prometheus

    registry = prometheus.CollectorRegistry()
    for name, key, scale, meaning in (
        ("runs", "runs", 1, "Finished runs on a GPU"),
        ("gpu_seconds", "gpu_hours", 3600, "GPU time used"),
        ("saved_gpu_seconds", "saved_gpu_hours", 3600, "GPU time saved by settings that still stand"),
        ("tuning_gpu_seconds", "tuning_gpu_hours", 3600, "GPU time spent on trials"),
        ("confirmed_gpu_seconds", "confirmed_gpu_hours", 3600, "Net GPU time that an administrator has confirmed"),
        ("net_joules", "net_kwh", 3.6e6, "Energy saved, net of tuning"),
    ):
        gauge = prometheus.Gauge(f"gitm_ledger_{name}", meaning, ["account"], registry=registry)
        for row in rows:
            if row[key] is not None:
                gauge.labels(words.plain(row["account"] or "")).inc(row[key] * scale)  # two may print alike
    return prometheus.generate_latest(registry).decode()
