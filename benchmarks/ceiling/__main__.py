"""Checks the diagnosis, the roofline and the gate's instruments on an idle GPU.

`python -m benchmarks.ceiling [CASE...]`. Each case is saved as it ends; with no argument, those not yet met are run.
"""

import json
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks import record
from benchmarks.ceiling import card, traces, trials

CASES = {
    case.__name__: case
    for case in (card.peaks, card.counters, traces.classes, trials.census, trials.load, card.watched, traces.jobs)
}


def main() -> None:
    results, machine, missed = record.load("ceiling"), record.machine(), []
    names = sys.argv[1:] or [name for name in CASES if not results.get(name, {}).get("met")]
    if not machine["gpu"] or not set(names) <= CASES.keys():
        raise SystemExit(f"this needs a GPU, and its cases are {', '.join(CASES)}")
    with tempfile.TemporaryDirectory(dir="/tmp") as work:
        for name in dict.fromkeys(names):
            began = time.monotonic()
            try:
                found = CASES[name](Path(work))
            except Exception:
                traceback.print_exc()
                missed.append(name)
                continue
            results[name] = {"machine": machine, "seconds": round(time.monotonic() - began, 1), **found}
            record.save("ceiling", results)
            missed += [] if found["met"] else [name]
            print(
                name,
                "met" if found["met"] else f"MISSED {json.dumps(found)[:1200]}",
                f"in {results[name]['seconds']} s",
                flush=True,
            )
    sys.exit(f"not met: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
