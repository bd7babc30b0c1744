"""What real models find: `python -m benchmarks.agent URL MODEL [URL MODEL]...`, for OpenAI-compatible servers.

Each model gets a whole search of demo/smooth.py with the `malloc` lever denied, through gitmd and `gitm tune`. One
search may be luck, so each offered setting then goes through the gate alone, and each model's first answers to shuffled
lists are set against chance.
"""

import json
import math
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import click

from benchmarks import record
from demo.cluster import BIN, Daemon
from gitmd.gate.evidence import Candidate
from gitmd.policy.agent import Agent
from gitmd.policy.model import Policy
from gitmd.tuning import agent
from gitmd.tuning.chat import ChatError

JOB = Path(__file__).parents[1] / "demo" / "smooth.py"
TRIAL = {"work": r"items=(\d+)", "seconds": r"seconds=([\d.]+)"}
POLICY = {"version": 1, "budget": "15m", "trial": TRIAL, "levers": {"deny": ["malloc"]}}
ALLOW = {
    "CUBLAS_WORKSPACE_CONFIG": [":4096:8"],
    "CUDA_CACHE_MAXSIZE": ["4294967296"],
    "CUDA_MODULE_LOADING": ["EAGER", "LAZY"],
    "CUDNN_LOGLEVEL_DBG": ["0"],
    "GOMP_SPINCOUNT": ["0", "1000000"],
    "HDF5_USE_FILE_LOCKING": ["FALSE"],
    "KMP_BLOCKTIME": ["0", "200"],
    "MALLOC_ARENA_MAX": ["1", "4"],
    "MALLOC_MMAP_MAX_": ["0"],
    "MALLOC_TOP_PAD_": ["4096", "67108864"],
    "MKL_DYNAMIC": ["FALSE"],
    "NCCL_ALGO": ["Ring", "Tree"],
    "NCCL_BUFFSIZE": ["1048576", "16777216"],
    "NCCL_NSOCKS_PERTHREAD": ["2", "8"],
    "NCCL_PROTO": ["Simple", "LL128"],
    "NCCL_SOCKET_NTHREADS": ["2", "8"],
    "NUMPY_MADVISE_HUGEPAGE": ["0", "1"],
    "OMP_PROC_BIND": ["close", "spread"],
    "OMP_WAIT_POLICY": ["ACTIVE", "PASSIVE"],
    "OPENBLAS_THREAD_TIMEOUT": ["4", "30"],
    "PYTHONDONTWRITEBYTECODE": ["1"],
    "PYTHONHASHSEED": ["0"],
    "PYTHONMALLOC": ["malloc"],
    "PYTHONOPTIMIZE": ["1"],
    "PYTHONUNBUFFERED": ["1"],
    "TF_GPU_THREAD_MODE": ["gpu_private"],
    "TOKENIZERS_PARALLELISM": ["true", "false"],
    "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT": ["0"],
    "TORCH_NCCL_AVOID_RECORD_STREAMS": ["1"],
    "UCX_RNDV_THRESH": ["8192", "65536"],
    "UCX_MEMTYPE_CACHE": ["n"],
    "XLA_PYTHON_CLIENT_PREALLOCATE": ["false"],
}


def tune(policy: Mapping[str, Any], site: Mapping[str, Any] | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        (work := Path(name, "work")).mkdir()
        shutil.copy(JOB, work)
        (work / "policy.yaml").write_text(json.dumps(policy))
        daemon = Daemon(Path(name), settings={"agent": json.dumps(site)} if site else {}).start()
        try:
            command = [BIN / "gitm", "tune", "--policy", "policy.yaml", "--json", "--", sys.executable, JOB.name]
            env = os.environ | {"GITM_SOCKET": str(daemon.socket)}
            done = subprocess.run([*command, "--steps", "150"], cwd=work, env=env, capture_output=True, text=True)
        finally:
            daemon.stop()
    if done.returncode:
        raise click.ClickException(done.stderr)
    result, asked = json.loads(done.stdout), re.search(r"of the site's variables: (.*)", done.stderr)
    return {
        "asked": asked and asked[1].split(", "),
        "rounds": re.findall(r"the site's model, round \d+: (.*)", done.stderr),
        "kept": result["kept"] and {key: result["kept"][key] for key in ("settings", "speedup", "interval")},
        "notes": result["notes"],
    }


def gain_alone(change: Candidate) -> float | None:
    """The speed-up, if the gate keeps it."""
    knobs = [{"env": name, "values": [value]} for name, value in change.settings.items()]
    kept = tune(POLICY | {"levers": {"allow": []}, "knobs": knobs})["kept"]
    return kept and round(kept["speedup"], 2)


def chance(settings: int, good: int, picks: int) -> float:
    """That so many different picks at random hold a good setting."""
    picks = min(picks, settings)
    return round(1 - math.comb(settings - good, picks) / math.comb(settings, picks), 3)


def first_answers(site: Agent, offered: Mapping[str, Candidate], good: Collection[str], orders: int) -> dict[str, Any]:
    """A small model leans to the start of a list, so each request has the settings in another order."""
    answers: list[list[str]] = []
    seconds, failures = [], 0
    for seed in range(orders):
        shuffled, start = dict(random.Random(seed).sample(list(offered.items()), len(offered))), time.monotonic()
        try:
            changes = agent.propose(site, shuffled, None, "unknown", None, (), 0)
        except ChatError:
            changes, failures = [], failures + 1
        seconds.append(time.monotonic() - start)
        answers.append([f"{name}={value}" for change in changes for name, value in change.settings.items()])
    return {
        "orders": orders,
        "failures": failures,
        "hits": sum(any(pick in good for pick in picks) for picks in answers),
        "hits_by_chance": round(orders * chance(len(offered), len(good), agent.PROPOSALS), 1),
        "mean_different_picks": round(statistics.fmean(map(len, answers)), 2),
        "median_answer_s": round(statistics.median(seconds), 1),
    }


@click.command()
@click.argument("servers", nargs=-1, required=True, metavar="URL MODEL [URL MODEL]...")
@click.option("--orders", type=click.IntRange(1), default=30, help="Shuffled lists for each model.")
def main(servers: tuple[str, ...], orders: int) -> None:
    if len(servers) % 2:
        raise click.UsageError("each URL needs a MODEL")
    allow = [{"env": name, "values": values} for name, values in ALLOW.items()]
    pairs = zip(servers[::2], servers[1::2], strict=True)
    sites = {model: {"url": url, "model": model, "timeout": "120s", "allow": allow} for url, model in pairs}
    models = {}
    for model, site in sites.items():
        models[model] = {"search": tune(POLICY, site)}
        click.echo(f"{model}: {models[model]}")
    if not (asked := models[model]["search"]["asked"]):
        raise click.ClickException("the search did not learn which variables the job asks for")
    allowed = agent.options(Agent(**site), Policy(**POLICY), os.environ)
    offered = {setting: change for setting, change in allowed.items() if change.levers[0] in asked}
    alone = {setting: gain_alone(change) for setting, change in offered.items()}
    click.echo(f"kept alone: {alone}")
    good = [setting for setting, speedup in alone.items() if speedup]
    for model, site in sites.items():
        models[model]["first_answers"] = first_answers(Agent(**site), offered, good, orders)
        click.echo(f"{model}: {models[model]['first_answers']}")
    picks = Agent(**site).rounds * agent.PROPOSALS
    lists = {"allowed": len(allowed), "offered": len(offered)}
    by_chance = {name: chance(count, len(good), picks) for name, count in lists.items()}
    result = {"settings": lists, "kept_alone": alone, "search_wins_by_chance": by_chance, "models": models}
    record.save("agent", {"machine": record.machine(), **result})


if __name__ == "__main__":
    main()
