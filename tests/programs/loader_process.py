"""A program with no `__main__` guard that looks for a worker's traces, and mistreats the workers if it finds any."""

import contextlib
import multiprocessing
import os
import pathlib
import signal
import sys
import threading
import time
import warnings

import torch
from torch.utils.data import DataLoader

warnings.simplefilter("always")
torch.zeros(1, device=sys.argv[1])
served = []
if live := sys.modules.get("_gitm.gate.live_gate"):
    sys.modules["_gitm.shared.resource_limits"]._cpus = lambda: 3
    sys.modules["_gitm.loader.worker_pool"].PATIENCE_S = 1.0
    live.LiveGate.applied = lambda self: served.append(self)
    live.LiveGate.can_afford = True
    sys.modules["_gitm.loader.feed"].MAX_LOSS_S = 1e9
    sys.modules["_gitm.loader.lever"].REPAYING_S = 0
    sys.modules["_gitm.loader.worker_pool"].STARTING_MS = 10_000


def parents():
    """Of every keeper and worker, oldest first."""
    found = []
    for process in pathlib.Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            rest = (process / "stat").read_text().partition("(gitm-loader)")[2].split()
            if rest and int(rest[2]) == os.getpgrp() and rest[0] != "Z":
                found.append((int(rest[19]), int(process.name), int(rest[1])))
    return {pid: parent for _, pid, parent in sorted(found)}


def workers():
    """The newest keeper's, since an earlier one may still be dying."""
    found = parents()
    keepers = [parent for parent in found.values() if parent in found]
    return [pid for pid, parent in found.items() if parent in keepers[-1:]]


def ticks():
    return [pathlib.Path(f"/proc/{pid}/stat").read_text().split()[13:15] for pid in workers()]


def epoch(name, meanwhile=lambda: None):
    before, total = len(served), 0
    for step, batch in enumerate(DataLoader(range(400), batch_size=8, shuffle=True)):
        total += step * int(batch.sum())
        if step == 10:
            meanwhile()
            before = len(served)
    print(name, total)
    log.write(f"{name} {len(served) - before}\n")


def children():
    with contextlib.suppress(ChildProcessError):
        print(os.waitpid(-1, os.WNOHANG))
    print(multiprocessing.active_children(), threading.active_count())


def pipe_closes():
    os.close(writer)
    print(os.read(reader, 1))


def switch_off():
    if served:
        served[0].is_on = lambda work: False
        next(iter(DataLoader(range(9))))
        time.sleep(0.1)
        idle = ticks()
        time.sleep(0.1)
        assert idle and idle == ticks()
        del served[0].is_on
    else:
        next(iter(DataLoader(range(9))))


def interrupted():
    """The alarm comes while the program waits for a worker that has stopped."""
    batches = iter(DataLoader(range(400), batch_size=8))
    seen = [next(batches) for _ in range(5)]
    for pid in workers():
        os.kill(pid, signal.SIGSTOP)
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        seen += batches
        time.sleep(60)
    except ZeroDivisionError:
        print("interrupted")


torch.manual_seed(0)
reader, writer = os.pipe()
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"signalled\n"))
os.register_at_fork(before=lambda: os.write(1, b"before\n"), after_in_child=lambda: os.mknod("forked"))
with open("served", "w") as log:
    print("unflushed")
    epoch("children", children)
    epoch("pipe", pipe_closes)
    epoch("group", lambda: os.killpg(0, signal.SIGUSR1))
    epoch("off", switch_off)
    epoch("killed", lambda: [os.kill(pid, signal.SIGKILL) for pid in workers()[-1:]])
    epoch("hung", lambda: [os.kill(pid, signal.SIGSTOP) for pid in workers()[-1:]])
    interrupted()
    signal.signal(signal.SIGCHLD, lambda *_: print("a child has ended"))
    epoch("watchful")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    print(os.path.exists("forked"))


def die():
    pathlib.Path("workers").write_text(" ".join(map(str, parents())))
    sys.stdout.flush()
    os.kill(os.getpid(), signal.SIGKILL)


epoch("last", die)
