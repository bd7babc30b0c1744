"""The thread that asks Slurm about the jobs of new runs. No launch waits for it."""

import contextlib
import logging
import subprocess
import threading
import time

from gitmd.job import install
from gitmd.job.node import Node
from gitmd.ledger.records import Allocation, Run
from gitmd.review import slurm

FORGOTTEN_EVERY_S = 3600
REMEMBERED_S = 600  # Slurm forgets a finished job after 300 s, by default

log = logging.getLogger("gitmd")


def _fill(node: Node, runs: list[Run], conf: str) -> None:
    helper = install.python_command(slurm.__name__)
    jobs = {(job.job_id, job.uid): job for job in slurm.ask({run.job_id or "" for run in runs}, conf, helper)}
    for run in runs:
        if job := jobs.get((run.job_id or "", run.uid)):  # anyone can put another's job in their environment
            rest = job.model_dump(include={"qos", "nodes", "time_limit_s", "source"})
            node.ledger.update(run, account=job.account, partition=job.partition, slurm=rest)


def _close_forgotten(node: Node, conf: str) -> None:
    """Allocations whose epilog never came. One with an open run is alive, whatever Slurm shows to gitmd's user."""
    idle = [
        each
        for each in node.ledger.find(Allocation, ended=None)[-slurm.MAX_JOBS :]
        if not node.ledger.count(Run, job_id=each.id, ended=None)
    ]
    known = slurm.ask({each.id for each in idle}, conf, install.python_command(slurm.__name__)) if idle else []
    for each in idle:
        if all(job.job_id != each.id for job in known):
            node.closer.close_allocation(each.id, each.uid)


def _loop(node: Node, conf: str, interval_s: float) -> None:
    said, due = None, 0.0
    while True:
        time.sleep(interval_s)
        if time.monotonic() >= due:
            due = time.monotonic() + FORGOTTEN_EVERY_S
            with contextlib.suppress(Exception):  # it is tried again
                _close_forgotten(node, conf)
        taken = [node.arrived.popleft() for _ in range(min(len(node.arrived), slurm.MAX_JOBS))]
        if runs := [run for run in taken if run.job_id]:
            try:
                _fill(node, runs, conf)
                said = None
            except Exception as error:
                node.arrived.extend(run for run in runs if time.time() - run.started < REMEMBERED_S)
                why = "it did not answer" if isinstance(error, subprocess.TimeoutExpired) else str(error)
                if why != said:
                    log.warning("no job facts from Slurm: %s", said := why)


def start(node: Node, conf: str, interval_s: float) -> None:
    threading.Thread(target=_loop, args=(node, conf, interval_s), daemon=True).start()
