"""Runs a job with the line that a user would add, `model.compile(mode=MODE)`: `by_hand.py MODE JOB ARG...`."""

import re
import sys
from pathlib import Path

if __name__ == "__main__":
    mode, sys.argv = sys.argv[1], sys.argv[2:]
    source = re.sub(r"( +)model = .*\n", rf"\g<0>\1model.compile(mode={mode!r})\n", Path(sys.argv[0]).read_text())
    exec(compile(source, sys.argv[0], "exec"), {"__name__": "__main__"})
    print(f"compile_s={sys.modules['torch._dynamo.utils'].calculate_time_spent()['total_wall_time']:.3f}")
