"""Runs a program under the orders in its spool, and notes how many graphs each of its cases replayed."""

import json
import runpy
import sys
from pathlib import Path

counts = runpy.run_path(str(Path(__file__).with_name("stand_in.py")), run_name="_gitm.stand_in")["install"]()
del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).parent)
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    Path("counted.json").write_text(json.dumps({"replays": counts.replays, "reasons": counts.reasons}))
