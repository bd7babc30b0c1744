"""job.py SECONDS NAME...: loops over each pipeline, with a short step on any GPU. Prints a row for each."""

import contextlib
import hashlib
import json
import os
import random
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import torch
from pipelines import PIPELINES

WARMING, COMPARED = 20, 30  # batches


def tensors(batch: Any) -> Iterator[Any]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif not isinstance(batch, str):
        for each in batch.values() if isinstance(batch, dict) else batch:
            yield from tensors(each)


def workers_cpu_s() -> dict[int, float]:
    found = {}
    for each in psutil.process_iter(["name", "cpu_times"]):
        with contextlib.suppress(OSError):
            if each.info["name"] == "gitm-loader" and os.getsid(each.pid) == os.getsid(0):
                found[each.pid] = sum(each.info["cpu_times"][:2])
    return found


def measure(loader: Any, seconds: float, device: str) -> dict[str, Any]:
    digest, waited_s, started, own_s, workers_s = hashlib.sha256(), 0.0, 0.0, 0.0, {}
    ended = time.perf_counter()
    for step, batch in enumerate(each for _ in range(1000) for each in loader):
        waited_s += time.perf_counter() - ended
        sum(each.to(device).sum() for each in tensors(batch)).item()
        if step < WARMING + COMPARED:
            digest.update(b"".join(each.numpy().tobytes() for each in tensors(batch)))
            workers_s = workers_cpu_s() if step == WARMING + COMPARED - 1 else {}
            waited_s, own_s, started = 0.0, time.process_time(), time.perf_counter()
        elif time.perf_counter() - started > seconds:
            break
        ended = time.perf_counter()
    count, elapsed_s = step + 1 - WARMING - COMPARED, time.perf_counter() - started
    own_s, now_s = time.process_time() - own_s, workers_cpu_s()
    have_lasted = now_s and now_s.keys() <= workers_s.keys()  # an earlier pipeline's may have been there too
    return {
        "ms": 1000 * elapsed_s / count,
        "waiting": waited_s / elapsed_s,
        "own_cpu_ms": 1000 * own_s / count,
        "workers_cpu_ms": 1000 * sum(now_s[pid] - workers_s[pid] for pid in now_s) / count if have_lasted else None,
        "digest": digest.hexdigest()[:16],
    }


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.zeros(1, device=device)
    for name in sys.argv[2:] or PIPELINES:
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        print(json.dumps({"name": name} | measure(PIPELINES[name](), float(sys.argv[1]), device)), flush=True)
