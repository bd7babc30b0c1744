"""What the collector costs a decode server before, during and after windows, and whether two captures agree.

`python -m benchmarks.serving [--pairs N] [--rounds N] [cost] [captures]`. Each part is saved as it ends, and one
that fails is saved as its error.
"""

import argparse
import contextlib
import functools
import importlib.util
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil

from benchmarks import record
from demo.cluster import BIN
from gitmd.injob.statistics import t_quantile
from gitmd.job import install
from gitmd.load.driver import Dialect, drive
from gitmd.load.endpoint import Endpoint, ServerError
from gitmd.load.mix import Mix
from gitmd.load.processes import environment_of
from gitmd.load.server import Server
from gitmd.serving.target import Target
from gitmd.serving.tracing import Tracing
from gitmd.trace import spool
from gitmd.trace.events import Kind

PYTHON = sys.executable if importlib.util.find_spec("torch") else "python"
SERVER = [PYTHON, str(Path(__file__).with_name("server.py"))]
PLAIN = {name: value for name, value in os.environ.items() if not name.startswith(("GITM_", "CUDA_INJECTION"))}
SLICES = {"eager": Mix(4, 4, None, 2, 56), "graphs": Mix(4, 4, None, 2, 128)}  # about 0.2 s each
TOUCH = Mix(4, 4, None, 2, 4)
TARGET = 0.01
WINDOWS = 10
START_S = 120


class Subject:
    """One server. Only one is ever driven at a time."""

    def __init__(self, stack, has_collector):
        self.spool = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        collector = {"CUDA_INJECTION64_PATH": install.COLLECTOR, "GITM_SPOOL": str(self.spool)}
        self.server = Server(SERVER, PLAIN | (collector if has_collector else {}))
        self.endpoint, self.digests = None, set()

    def is_up(self, deadline):
        try:
            self.endpoint = self.server.wait_until_healthy(deadline - time.monotonic())
        except ServerError as error:
            print(f"a server is left out: {error}", file=sys.stderr)
        return bool(self.endpoint)

    def rate(self, mode, mix=None):
        result = drive(self.endpoint, Dialect(mode), mix or SLICES[mode], stall_s=15)
        if len(result.finished) != len(result.replies):
            raise RuntimeError(f"requests failed; the server {self.server.ending() or 'still runs'}")
        if not mix:
            self.digests.add((mode, *(reply.digest for reply in result.replies)))
        return result.output_tokens / result.window_s


def attempt(part):
    try:
        return part()
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"}


def dormant_cost(mode, plain, dormant, rounds):
    """Processes differ more than one process's slices do, so each counts once: by its median."""
    rates = {subject: [] for subject in (*plain, *dormant)}
    for subject in rates:
        subject.rate(mode, TOUCH)
    if not all(spool.read_statuses(subject.spool) for subject in dormant):
        raise RuntimeError("the collector was not loaded")
    for number in range(rounds):
        for subject in random.Random(number).sample(list(rates), len(rates)):
            rates[subject].append(round(subject.rate(mode), 1))
    without, under = ([math.log(statistics.median(rates[each])) for each in arm] for arm in (plain, dormant))
    loss = statistics.mean(without) - statistics.mean(under)
    error = math.sqrt((statistics.variance(without) + statistics.variance(under)) / len(plain))
    margin = t_quantile(0.975, 2 * len(plain) - 2) * error
    low, cost, high = (round(1 - math.exp(-each), 4) for each in (loss - margin, loss, loss + margin))
    return {
        "pairs": len(plain),
        "tokens_per_s": round(math.exp(statistics.mean(without))),
        "cost": cost,
        "interval": [low, high],
        "target": "met" if high <= TARGET else "missed" if low > TARGET else "unresolved",
        "samples": {"plain": [rates[each] for each in plain], "dormant": [rates[each] for each in dormant]},
    }


def window_costs(mode, subject, control):
    """Each slice is set against one of a server with no collector, and that ratio against its value beforehand."""
    for each in (subject, control):
        each.rate(mode, TOUCH)
    before = [subject.rate(mode) / control.rate(mode) for _ in range(4)]
    during, after, kernels, states, warnings = [], [], [], [], set()

    def window():
        with Tracing(Target(subject.server.processes()), 60, graphs=True) as tracing:
            subject.rate(mode, TOUCH)
            traced = subject.rate(mode)
            trace, causes = tracing.finish()
        subject.rate(mode, TOUCH)  # the detach happens at the next launch
        reference = control.rate(mode)
        during.append(traced / reference)
        after.append(subject.rate(mode) / reference)
        kernels.append(int((trace.activities.kind == Kind.KERNEL).sum()) if trace else 0)
        states.extend(status.state for status in spool.read_statuses(subject.spool))
        warnings.update(trace.warnings if trace else causes)

    failure = next(filter(None, (attempt(window) for _ in range(WINDOWS))), {})

    def cost(ratios):
        costs = [round(1 - ratio / statistics.median(before), 4) for ratio in ratios]
        return {"cost": round(statistics.median(costs), 4) if costs else None, "samples": costs}

    return {
        "scatter_before": cost(before)["samples"],
        "during": cost(during),
        "after": cost(after),
        "windows_survived": len(kernels),
        "kernels": kernels,
        "states": states,
        "warnings": sorted(warnings),
        "outputs_unchanged": len({each for each in subject.digests if each[0] == mode}) == 1,
        **failure,
    }


def costs(pairs, rounds):
    with contextlib.ExitStack() as stack:
        started, deadline = [], time.monotonic() + START_S
        try:
            started.extend(Subject(stack, number % 2 == 0) for number in range(2 * pairs + 1))
            dormant, plain = ([each for each in started[first::2] if each.is_up(deadline)] for first in (0, 1))
            pairs = min(len(plain), len(dormant) - 1)  # the last one never touches a graph
            arms = plain[:pairs], dormant[:pairs]
            yield "dormant eager", attempt(lambda: dormant_cost("eager", *arms, rounds))
            yield "windows eager", attempt(lambda: window_costs("eager", dormant[-1], plain[0]))
            yield "dormant graphs", attempt(lambda: dormant_cost("graphs", *arms, rounds))
            yield "windows graphs", attempt(lambda: window_costs("graphs", dormant[0], plain[0]))
        finally:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda subject: subject.server.stop(0), started))


def gitm(*arguments):
    done = subprocess.run([BIN / "gitm", *arguments], env=PLAIN, stdout=subprocess.PIPE, timeout=START_S)
    if done.returncode:
        raise RuntimeError(f"gitm {arguments[0]} exited with status {done.returncode}")
    return json.loads(done.stdout)


def stop_kept(folder):
    """Known by its TMPDIR, since a capture that failed may have said nothing of it."""
    for process in psutil.process_iter():
        if environment_of(process).get("TMPDIR") == folder:
            with contextlib.suppress(psutil.Error):
                process.kill()


def kernel_shares(folder):
    spent = Counter()
    with (folder / "trace.jsonl").open("rb") as file:
        for event in map(msgspec.json.decode, file):
            if event.get("kind") == "kernel":
                spent[event["name"]] += event["end_ns"] - event["start_ns"]
    return {name: time_ns / spent.total() for name, time_ns in spent.items()}


def captures(mode, folder):
    mix, paths, done = SLICES[mode], (folder / f"{mode}-driven", folder / f"{mode}-attached"), threading.Event()
    load = ("--requests=16", "--concurrency=4", "--input-tokens=2", f"--output-tokens={mix.output_tokens}")
    driven = gitm("capture", "serve", "--json", "--keep-server", f"--model={mode}", f"--out={paths[0]}", *load, *SERVER)
    pid, url = driven["capture"]["manifest"]["target"]["pid"], driven["capture"]["manifest"]["base_url"]
    with ThreadPoolExecutor(1) as pool:
        try:
            traffic = pool.submit(drive, Endpoint(url), Dialect(mode), replace(mix, requests=2000), 15, done.is_set)
            attached = gitm("capture", "attach", "--json", f"--pid={pid}", "--duration=0.8", f"--out={paths[1]}")
            done.set()
            outcomes = [reply.outcome for reply in traffic.result().replies if reply.outcome != "unsent"]
        finally:
            done.set()
    compared, both = attempt(lambda: gitm("diff", "--json", *paths)), (driven, attached)
    shares = [kernel_shares(path) for path in paths]
    changes = [abs(shares[0].get(name, 0) - shares[1].get(name, 0)) for name in {*shares[0], *shares[1]}]
    return {
        "kernels": [each["kernels"] for each in both],
        "same_kernel_names": shares[0].keys() == shares[1].keys() if any(shares) else None,
        "largest_change_of_share": round(max(changes), 4) if changes else None,
        "iteration_ns": [each["iteration_ns"] for each in both],
        "bottleneck": [each["bottleneck"] for each in both],
        "bandwidth_utilization": [each["roofline"]["bandwidth_utilization"]["value"] for each in both],
        "warnings": [each["warnings"] or each["capture"]["manifest"]["trace"]["absence"] for each in both],
        "diff": {name: compared.get(name) for name in ("verdict", "equal_work", "reason", "error")},
        "requests_while_attached": Counter(outcomes),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["cost", "captures"])
    parser.add_argument("--pairs", type=int, default=12, help="servers with a dormant collector, and as many without")
    parser.add_argument("--rounds", type=int, default=3)
    options, results, began = parser.parse_args(), record.load("serving"), time.monotonic()
    if set(options.parts) - {"cost", "captures"} or options.pairs < 2 or options.rounds < 1:
        parser.error("the parts are cost and captures; it takes at least 2 pairs and 1 round")

    def keep(name, found):
        results.update({"machine": record.machine(), name: found})
        record.save("serving", results)
        brief = {key: value for key, value in found.items() if key != "samples"}
        print(f"{time.monotonic() - began:.0f} s, {name}: {json.dumps(brief)}", flush=True)

    for mode in SLICES if "captures" in options.parts else ():
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            PLAIN["TMPDIR"] = folder  # a kept server leaves its spool there
            try:
                keep(f"captures {mode}", attempt(functools.partial(captures, mode, Path(folder))))
            finally:
                stop_kept(PLAIN.pop("TMPDIR"))
    if "cost" in options.parts:
        for name, found in costs(options.pairs, options.rounds):
            keep(name, found)
    sys.exit(any("error" in found for found in results.values()))


main()
