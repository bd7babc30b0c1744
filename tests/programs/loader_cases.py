"""Runs a program's loader cases. Prints a digest of all that each saw; under gitm, writes how many batches came from
workers, the lever's last excuse, the size of the last pool, the number of batches that came through slots, and for each
epoch how many of the loader's own workers used earlier helpers, to `served.json`."""

import dataclasses
import gc
import hashlib
import json
import pathlib
import random
import sys

import numpy as np
import torch
from torch.utils import data

DEVICE, SIZE, BATCH = sys.argv[1], 320, 16
CASES = {}
torch.set_num_threads(2)
torch.zeros(1, device=DEVICE)
torch.ones(1 << 20).sum()  # OpenMP's threads exist before any fork


def case(function):
    CASES[function.__name__] = function


class Of(data.Dataset):
    def __init__(self, get, **attributes):
        self.get = get
        vars(self).update(attributes)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.get(self, index)


def load(dataset, **options):
    return data.DataLoader(dataset, **{"batch_size": BATCH, "shuffle": "sampler" not in options} | options)


def changing(dataset, change, **options):
    for step, batch in enumerate(load(dataset, **options)):
        yield batch
        if step == 9:
            change()


def batches_or_errors(loader, count):
    batches = iter(loader)
    for _ in range(count):
        try:
            yield next(batches)
        except ZeroDivisionError as error:
            yield str(error)
    del batches
    gc.collect()  # or else later workers would


def looks(value):
    if isinstance(value, torch.Tensor):
        flags = value.is_shared(), value.is_pinned(), value.is_inference(), value.untyped_storage().resizable()
        return flags, value.dtype, value.shape, value.stride(), value.to(DEVICE).cpu().numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides, value.tobytes()
    if isinstance(value, (list, tuple)):
        return type(value), list(map(looks, value))
    if isinstance(value, dict):
        return type(value), looks(list(value.items()))
    return (type(value), looks(vars(value))) if dataclasses.is_dataclass(value) else repr(value)


def main(cpus=3):
    served, report, gates, boards, pools, unpacked = [], {}, set(), [], [], []
    if live := sys.modules.get("_gitm.gate.live_gate"):
        sys.modules["_gitm.shared.resource_limits"]._cpus = lambda: cpus
        applied = live.LiveGate.applied
        live.LiveGate.applied = lambda self: served.append(self) or applied(self)
        live.LiveGate.can_afford = property(lambda self: gates.add(self) or True)
        sys.modules["_gitm.loader.feed"].MAX_LOSS_S = 1e9
        sys.modules["_gitm.loader.lever"].REPAYING_S = 0
        sys.modules["_gitm.loader.worker_pool"].STARTING_MS = 10_000
        inside = sys.modules["_gitm.loader.own_workers.worker_side"]
        inside.MIN_BATCHES, inside.MIN_FETCHING_S = 0, 0
        inside.MAX_LOST_BATCHES = inside.MAX_LOST_S = 1e9
        own, feed = sys.modules["_gitm.loader.own_workers.program_side"], sys.modules["_gitm.loader.feed"]
        own.History.is_worth_trying = lambda *_: True
        own.Board = lambda *args, make=own.Board: boards.append(make(*args)) or boards[-1]
        feed.start_pool = lambda *args, start=feed.start_pool: pools.append((pool := start(*args)).count) or pool
        codec = sys.modules["_gitm.loader.batch_codec"]
        codec.unpack = lambda *args, unpack=codec.unpack: unpacked.append(1) or unpack(*args)

    for name in sys.argv[2:] or CASES:
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        before, digest = len(served), hashlib.sha256()
        for each in CASES[name]():
            digest.update(repr(looks(each)).encode())
        print(name, digest.hexdigest(), torch.rand(1).item(), np.random.rand(), random.random())
        theirs = [each for board in boards for each in board.reports]
        count = sum(each.served for each in theirs) if boards else len(served) - before
        resumed = [sum(each.resumed for each in board.reports) for board in boards]
        for gate in gates:
            report[name], gate.excuse = (count, gate.excuse, pools[-1:], len(unpacked) if boards else 0, resumed), ""
        boards.clear()
        pools.clear()
        unpacked.clear()
    pathlib.Path("served.json").write_text(json.dumps(report))
