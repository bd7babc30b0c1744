"""python -m benchmarks.year"""

import json
import tempfile
from pathlib import Path

from benchmarks import record
from benchmarks.year.simulate import simulate

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        result = simulate(Path(folder), shapes=1000, seed=1) | {"machine": record.machine()}
    print(json.dumps(result, indent=1))
    record.save("year", result)
