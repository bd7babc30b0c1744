"""python -m benchmarks.ledger [million] [nodes]"""

import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import record
from benchmarks.ledger import million, nodes

PARTS = {"million": million.measure, "nodes": nodes.measure}


def main() -> None:
    if set(sys.argv[1:]) - set(PARTS):
        raise SystemExit(f"usage: {__doc__}")
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            os.chmod(folder, 0o755)
            result = PARTS[name](Path(folder)) | {"machine": record.machine(), "load": round(os.getloadavg()[0], 1)}
        print(json.dumps(result, indent=1))
        record.save("ledger", record.load("ledger") | {name: result})


if __name__ == "__main__":
    main()
