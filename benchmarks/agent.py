"""What a real model proposes: `python -m benchmarks.agent URL MODEL`, for an OpenAI-compatible server of your own.

A whole search, through gitmd and `gitm tune`, of a CPU job in which one allowed setting is a true gain.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from benchmarks import record
from demo.cluster import BIN, Daemon

ALLOW = {
    "CUDA_MODULE_LOADING": ["EAGER", "LAZY"],
    "CUDA_DEVICE_MAX_CONNECTIONS": ["1", "16"],
    "CUBLAS_WORKSPACE_CONFIG": [":4096:8"],
    "CUDNN_LOGLEVEL_DBG": ["0"],
    "NCCL_PROTO": ["Simple", "LL128"],
    "NCCL_ALGO": ["Ring", "Tree"],
    "OMP_WAIT_POLICY": ["ACTIVE", "PASSIVE"],
    "PYTHONOPTIMIZE": ["1"],
    "PYTHONMALLOC": ["malloc"],
    "MALLOC_ARENA_MAX": ["1", "4"],
    "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT": ["0"],
    "XLA_PYTHON_CLIENT_PREALLOCATE": ["false"],
}
JOB = """
import time
start, total = time.process_time(), 0
for number in range(300_000):
    assert sum(map(int, str(number))) % 9 == number % 9
    total += number * number
open("total", "w").write(str(total))
print(f"seconds={time.process_time() - start}")
"""
POLICY = "version: 1\ntrial: {seconds: 'seconds=([\\d.]+)'}\n"


def whole_search(site: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        (work := Path(name, "work")).mkdir()
        (work / "job.py").write_text(JOB)
        (work / "policy.yaml").write_text(POLICY)
        daemon = Daemon(Path(name), settings={"agent": json.dumps(site)}).start()
        try:
            command = [BIN / "gitm", "tune", "--policy", "policy.yaml", "--json", "--", sys.executable, "job.py"]
            env = os.environ | {"GITM_SOCKET": str(daemon.socket)}
            result = json.loads(subprocess.run(command, cwd=work, env=env, stdout=subprocess.PIPE, check=True).stdout)
        finally:
            daemon.stop()
    rows = [{key: each[key] for key in ("settings", "verdict", "speedup")} for each in result["candidates"]]
    return {"candidates": rows, "kept": result["kept"] and result["kept"]["settings"], "notes": result["notes"]}


@click.command()
@click.argument("url")
@click.argument("model")
def main(url: str, model: str) -> None:
    allow = [{"env": name, "values": values} for name, values in ALLOW.items()]
    site = {"url": url, "model": model, "timeout": "120s", "allow": allow}
    record.save("agent", {"machine": record.machine(), "model": model, **whole_search(site)})


if __name__ == "__main__":
    main()
