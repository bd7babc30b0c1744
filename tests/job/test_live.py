"""A window's diagnosis chooses the live levers of the job that is running."""

import os
import secrets
from pathlib import Path

import pytest

from demo.cluster import wait_for
from gitmd.diagnosis.result import Diagnosis
from gitmd.job import analysis, watch
from gitmd.job.caller import Caller
from gitmd.job.node import Node
from gitmd.job.wire import run_id
from gitmd.ledger.records import Run
from gitmd.ledger.store import Ledger


class NoGpus:
    gpus, absence = (), "none"


@pytest.mark.parametrize(("bottleneck", "ordered"), [("serialized", True), ("collective-bound", False)])
def test_only_a_bottleneck_that_a_lever_treats_orders_it(tmp_path, monkeypatch, bottleneck, ordered):
    monkeypatch.setattr(analysis, "analyse", lambda *_: Diagnosis(bottleneck, "as the test says"))
    monkeypatch.setattr(watch, "SETTLE_S", 0)
    node = Node(tmp_path, Ledger(f"sqlite:///{tmp_path}/ledger.db"), NoGpus(), shared=False)

    def start():
        fields = {"token": secrets.token_hex(16), "door": "step", "stage": "shim", "mode": "on", "arg": "./job"}
        request = {key: [value] for key, value in fields.items()} | {"cpus": ["1"]}
        answer = node.start(Caller(os.getuid(), 0), request, lambda **_: {"readable": ["1"]})
        own = dict(entry.split("=", 1) for entry in answer["own"])
        return run_id(fields["token"]), Path(own["GITM_SPOOL"]), "GITM_RUN_LIVE" in own

    first, spool, has_runtime = start()
    assert has_runtime and not (spool / "try.scans").exists()
    (spool / "status-1").write_text("gitm-status 1\npid=1\nstate=clean\ngraphs=0\nfinished_window=1\ngpus=\nreason=\n")
    wait_for(lambda: node.ledger.latest(Run, id=first).profile, "the window's diagnosis")
    if ordered:
        wait_for((spool / "try.scans").exists, "the order")
    _, spool, has_runtime = start()
    assert has_runtime == (spool / "try.scans").exists() == ordered
    node.stop()
