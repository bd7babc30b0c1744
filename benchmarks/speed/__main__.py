"""`python -m benchmarks.speed [--fresh] [--exact] [CASE[:ROUNDS]...]`: interleaved rounds without and with a change.

Each round is saved as it ends, and only the missing ones are run. `--exact` leaves the tolerant arm as it is.
"""

import re
import sys
import traceback
from collections.abc import Collection
from typing import Any

from benchmarks.speed import rows as record
from benchmarks.speed.cases import ARMS, CASES
from benchmarks.speed.site import fresh_site
from demo.cluster import gpu_files

ROUNDS = 3
MAX_TUNING_RUNS = 6


def note(rows: record.Rows, name: str, arm: str, trials: list[dict[str, Any]]) -> None:
    rows[name, arm]["verdicts"] += map(record.verdict, trials)
    for trial in trials:
        change = trial["settings"].items() - trial["evidence"]["against"]["settings"].items()
        if (size := dict(change).get("--batch-size")) and len(change) == 1:
            record.add_trial(rows[f"sweep-{name}", size], trial)


def measure(rows: record.Rows, name: str, wanted: int, left_out: Collection[str] = ()) -> None:
    kind = CASES[name].kind
    arms = [arm for arm in ARMS[kind] if arm not in left_out]
    every = ["plain", *arms]
    while (done := len(rows[name, arms[0]]["pairs"])) < wanted:
        with fresh_site(name) as site:
            # A resumed "unharmed" case has lost its ledger, and its first run is already counted.
            is_primed = kind in ("replay", "compile") or (kind == "unharmed" and done)
            for arm in arms if is_primed else ():
                for index in range(MAX_TUNING_RUNS if kind == "replay" else 1):
                    rows[name, arm]["tuning"].append(site.run(arm))
                    note(rows, name, arm, news := site.new_trials())
                    if not news and (index or arm != arms[0]):  # the very first run may only have been profiled
                        break
            for index in range(done, done + 1 if kind == "first" else wanted):
                runs = {}
                for arm in every if index % 2 else every[::-1]:
                    runs[arm] = site.run(arm)
                    if arm != "plain":
                        note(rows, name, arm, site.new_trials())
                for arm in arms:
                    record.add_pair(rows[name, arm], runs["plain"], runs[arm] | {"deviation": site.deviation(arm)})
                record.save(rows)


def main() -> None:
    words = [word for word in sys.argv[1:] if word not in ("--fresh", "--exact")]
    left_out = ["tolerant"] * ("--exact" in sys.argv)
    cases = [name for name, case in CASES.items() if case.kind != "sweep"]  # those come of a tolerant arm's trials
    wanted = [re.fullmatch(r"([\w-]+)(?::(\d\d?))?", word) for word in words or cases]
    if not gpu_files() or not all(match and match[1] in cases for match in wanted):
        raise SystemExit(f"this needs a GPU, and its cases are {', '.join(cases)}")
    failed = []
    for name, rounds in (match.groups() for match in wanted if match):
        print(f"== {name}", flush=True)
        rows = record.load()
        if "--fresh" in sys.argv:
            stale = [name] if left_out else [name, f"sweep-{name}"]
            rows |= {key: record.blank(*key) for key in rows if key[0] in stale and key[1] not in left_out}
        try:
            measure(rows, name, int(rounds or ROUNDS), left_out)
        except RuntimeError:
            traceback.print_exc()
            failed.append(name)
        for (case, arm), row in rows.items():
            if case == name and row["pairs"]:
                gains = f"{record.speedup(row):.2f}x, whole process {record.speedup(row, 'wall_s'):.2f}x"
                print(f"{name}, {arm}: {gains}; {row['equivalence']}", flush=True)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
