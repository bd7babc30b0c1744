"""`python -m benchmarks.speed [--fresh] [CASE[:ROUNDS]...]`: interleaved rounds without and with a change.

Each round is saved as it ends, and only the missing ones are run.
"""

import re
import sys
import traceback

from benchmarks.speed import rows as record
from benchmarks.speed.cases import ARMS, CASES
from benchmarks.speed.site import fresh_site
from demo.cluster import gpu_files

ROUNDS = 3
MAX_TUNING_RUNS = 6


def sweep(rows: record.Rows, name: str) -> None:
    if all(rows[name, size]["state"] == "not run" for size in ARMS["sweep"]):
        with fresh_site(name) as site:
            site.sweep()
            trials = site.new_trials()
        for size in ARMS["sweep"]:
            record.add_trials(rows[name, size], [each for each in trials if each["settings"] == {"--batch-size": size}])
        record.save(rows)


def measure(rows: record.Rows, name: str, wanted: int) -> None:
    kind = CASES[name].kind
    arms, every = ARMS[kind], ("plain", *ARMS[kind])
    while (done := len(rows[name, arms[0]]["pairs"])) < wanted:
        with fresh_site(name) as site:
            for arm in arms if kind in ("replay", "compile") else ():
                for index in range(MAX_TUNING_RUNS if kind == "replay" else 1):
                    rows[name, arm]["tuning"].append(site.run(arm))
                    rows[name, arm]["verdicts"] += map(record.verdict, news := site.new_trials())
                    if not news and (index or arm != arms[0]):  # the very first run may only have been profiled
                        break
            for index in range(done, done + 1 if kind == "first" else wanted):
                runs = {}
                for arm in every if index % 2 else every[::-1]:
                    runs[arm] = site.run(arm)
                    if arm != "plain":
                        rows[name, arm]["verdicts"] += map(record.verdict, site.new_trials())
                for arm in arms:
                    record.add_pair(rows[name, arm], runs["plain"], runs[arm] | {"deviation": site.deviation(arm)})
                record.save(rows)


def main() -> None:
    words = [word for word in sys.argv[1:] if word != "--fresh"]
    wanted = [re.fullmatch(r"([\w-]+)(?::(\d\d?))?", word) for word in words or CASES]
    if not gpu_files() or not all(match and match[1] in CASES for match in wanted):
        raise SystemExit(f"this needs a GPU, and its cases are {', '.join(CASES)}")
    failed = []
    for name, rounds in (match.groups() for match in wanted if match):
        print(f"== {name}", flush=True)
        rows = record.load()
        if "--fresh" in sys.argv:
            rows |= {key: record.blank(*key) for key in rows if key[0] == name}
        try:
            sweep(rows, name) if CASES[name].kind == "sweep" else measure(rows, name, int(rounds or ROUNDS))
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
