"""What the collector costs a decode server before, during and after windows, and whether two captures agree.

`python -m benchmarks.serving [--pairs N] [--rounds N] [cost] [captures]`. Each figure is saved as it is found.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks import record
from demo.cluster import BIN
from gitmd.injob.statistics import t_quantile
from gitmd.job import install
from gitmd.load.driver import Dialect, drive
from gitmd.load.endpoint import Endpoint
from gitmd.load.mix import Mix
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


class Subject:
    """One server. Only one is ever driven at a time."""

    def __init__(self, stack, has_collector):
        self.spool = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        collector = {"CUDA_INJECTION64_PATH": install.COLLECTOR, "GITM_SPOOL": str(self.spool)}
        self.server = Server(SERVER, PLAIN | (collector if has_collector else {}))
        stack.callback(self.server.stop, 0)
        self.endpoint, self.digests = None, set()

    def rate(self, mode, mix=None):
        self.endpoint = self.endpoint or self.server.wait_until_healthy(120)
        result = drive(self.endpoint, Dialect(mode), mix or SLICES[mode], stall_s=15)
        if len(result.finished) != len(result.replies):
            raise RuntimeError(f"requests failed; the server {self.server.ending() or 'still runs'}")
        if not mix:
            self.digests.add((mode, *(reply.digest for reply in result.replies)))
        return result.output_tokens / result.window_s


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
        "tokens_per_s": round(math.exp(statistics.mean(without))),
        "cost": cost,
        "interval": [low, high],
        "target": "met" if high <= TARGET else "missed" if low > TARGET else "unresolved",
        "samples": {"plain": [rates[each] for each in plain], "dormant": [rates[each] for each in dormant]},
    }


def window_costs(mode, subject, control):
    """Each slice is set against one of a server with no collector, and that ratio against its value beforehand."""
    before = [subject.rate(mode) / control.rate(mode) for _ in range(4)]
    during, after, kernels, states, warnings = [], [], [], [], set()
    for _ in range(WINDOWS):
        with Tracing(Target(subject.server.processes()), 60, graphs=True) as tracing:
            subject.rate(mode, TOUCH)
            traced = subject.rate(mode)
            trace, causes = tracing.finish()
        subject.rate(mode, TOUCH)  # the detach happens at the next launch
        reference = control.rate(mode)
        during.append(traced / reference)
        after.append(subject.rate(mode) / reference)
        kernels.append(int((trace.activities.kind == Kind.KERNEL).sum()) if trace else 0)
        states += [status.state for status in spool.read_statuses(subject.spool)]
        warnings.update(trace.warnings if trace else causes)

    def cost(ratios):
        costs = [round(1 - ratio / statistics.median(before), 4) for ratio in ratios]
        return {"cost": round(statistics.median(costs), 4), "samples": costs}

    return {
        "scatter_before": cost(before)["samples"],
        "during": cost(during),
        "after": cost(after),
        "windows_survived": len(kernels),
        "kernels": kernels,
        "states": states,
        "warnings": sorted(warnings),
        "outputs_unchanged": len({each for each in subject.digests if each[0] == mode}) == 1,
    }


def costs(pairs, rounds):
    with contextlib.ExitStack() as stack:
        plain, dormant = zip(*[(Subject(stack, False), Subject(stack, True)) for _ in range(pairs)], strict=True)
        untouched = Subject(stack, True)  # by graphs
        for subject in (*plain, *dormant, untouched):
            subject.rate("eager", TOUCH)
        yield "dormant eager", dormant_cost("eager", plain, dormant, rounds)
        yield "windows eager", window_costs("eager", untouched, plain[0])
        yield "dormant graphs", dormant_cost("graphs", plain, dormant, rounds)
        yield "windows graphs", window_costs("graphs", dormant[0], plain[0])
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda subject: subject.server.stop(0), (*plain, *dormant, untouched)))


def gitm(*arguments):
    return json.loads(subprocess.run([BIN / "gitm", *arguments], env=PLAIN, stdout=subprocess.PIPE, check=True).stdout)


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
            os.killpg(pid, signal.SIGTERM)
    compared, both = gitm("diff", "--json", *paths), (driven, attached)
    shares = [{kernel["label"]: kernel["share"] for kernel in each["top_kernels"]} for each in both]
    changes = [abs(shares[0].get(label, 0) - shares[1].get(label, 0)) for label in {*shares[0], *shares[1]}]
    return {
        "kernels": [each["kernels"] for each in both],
        "same_kernel_names": shares[0].keys() == shares[1].keys() if any(shares) else None,
        "largest_change_of_share": round(max(changes), 4) if changes else None,
        "iteration_ns": [each["iteration_ns"] for each in both],
        "bottleneck": [each["bottleneck"] for each in both],
        "bandwidth_utilization": [each["roofline"]["bandwidth_utilization"]["value"] for each in both],
        "warnings": [each["warnings"] or each["capture"]["manifest"]["trace"]["absence"] for each in both],
        "diff": {name: compared.get(name) for name in ("verdict", "equal_work", "reason")},
        "requests_while_attached": {outcome: outcomes.count(outcome) for outcome in set(outcomes)},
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

    if "captures" in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            PLAIN["TMPDIR"] = folder  # a kept server leaves its spool there
            for mode in SLICES:
                keep(f"captures {mode}", captures(mode, Path(folder)))
        del PLAIN["TMPDIR"]
    if "cost" in options.parts:
        for name, found in costs(options.pairs, options.rounds):
            keep(name, found)


main()
