"""The loader lever on loaders that have workers of their own, and on draws whose amount varies."""

import json

import pytest

from gitmd.injob.loader.own_workers import idle_pools, program_side
from gitmd.injob.loader.own_workers.board import Report
from gitmd.injob.shared import resource_limits, spool_names
from tests.injob.loading import check_served, compare, side_by_side
from tests.injob.runtime import DEVICES, on_the_cpu
from tests.injob.simulated import Job

GATED = """
import os, sys, torch
sys.modules["_gitm.shared.resource_limits"]._cpus = lambda: 3
sys.modules["_gitm.gate.scheduler"].Turns.can_afford = lambda *_: True
sys.modules["_gitm.gate.live_gate"].WARMING_S = 60  # workers run at a low priority, and other tests beside them
collate = lambda rows: torch.tensor(rows) + sum(range(200_000)) * 0
loader = torch.utils.data.DataLoader(range(400_000), batch_size=8, num_workers=1, collate_fn=collate)
for step, batch in enumerate(loader):
    if step == 20:
        open(os.environ["GITM_SPOOL"] + "/try.loader", "w").close()
    assert batch.tolist() == list(range(8 * step, 8 * step + 8))
    if any(name.startswith("verdict.") for name in os.listdir(os.environ["GITM_SPOOL"])):
        break
"""


@pytest.mark.parametrize("device", DEVICES)
def test_each_worker_keeps_its_stream_and_its_copy_of_the_dataset(user, spool, ordered, device):
    compare(user, spool, ordered("use.loader"), "loader_own_workers.py", device)
    stands_back = {
        "draws_that_depend_on_pixels": "a scout cannot foresee",
        "draws_that_depend_on_pixels_in_workers": "a scout cannot foresee",
        "state_in_each_worker": "changes state",
        "hurried_with_state": "changes state",
        "loader_inside_the_dataset": "calls",
        "endless_sampler": "cannot be foreseen",
        "huge_indices": "cannot be foreseen",
        "out_of_order": "",
    }
    served = check_served(user, stands_back, 15)
    assert served["pinned"][0] - 15 > served["pinned"][3] > 15  # through slots, for the first loader only
    assert served["hurried_plain_rows_in_the_program"][0] > served["plain_rows_in_the_program"][0]
    assert served["out_of_order"][0] == 0
    assert served["uneven_draws_in_the_program"][2] == [4]  # side by side, behind a scout


@pytest.mark.parametrize("device", DEVICES)
def test_helpers_last_across_epochs_only_where_fresh_ones_would_hold_the_same(user, spool, ordered, device):
    compare(user, spool, ordered("use.loader"), "loader_epochs.py", device)
    served = check_served(user, {}, 4)  # of 12 in an epoch
    most = {  # for each epoch, the workers that may have old helpers
        "training_and_validation": [0, 0, 2, 1, 2, 1],
        "images_behind_a_scout": [0, 1],
        "start_up_with_the_same_effects": [0, 1],
        "start_up_that_copies_the_seed": [0, 0],
        "worker_that_sets_itself_up": [0, 0],
        "worker_that_changes_itself_late": [0, 0],
        "set_epoch": [0, 1, 0],
        "new_transform": [0, 1, 0],
        "changed_global": [0, 1, 0],
        "changed_row": [0, 1, 1],
        "changed_in_the_middle_of_an_epoch": [0, 1, 0],
        "error_in_a_later_epoch": [0, 1],
        "left_early_and_side_by_side": [0, 1, 0],
        "helpers_die_between_epochs_and_with_their_loader": [0, 0],
    }
    resumed = {name: report[4] for name, report in served.items()}
    assert resumed.keys() == most.keys()
    counts = [pair for name in most for pair in zip(resumed[name], most[name], strict=True)]
    assert all(count <= limit for count, limit in counts), resumed
    assert sum(limit - count for count, limit in counts) <= 4, resumed  # on a busy machine, a few start afresh
    assert "rows that the program keeps changing" in served["changed_row"][1] or not resumed["changed_row"][2]


@on_the_cpu
def test_any_random_draws_anew_only_where_the_same_stream_cannot_be_foreseen(user, spool, ordered):
    cases = "even_draws", "uneven_draws"
    outputs = side_by_side(user, spool, ordered("use.loader", any_random=True), "loader_own_workers.py", "cpu", *cases)
    plain, under = (stdout.splitlines() for stdout, _ in outputs)
    assert [a == b for a, b in zip(plain, under, strict=True)] == [True, False]
    check_served(user, {}, 100)  # of 160


@on_the_cpu
def test_the_gate_times_it_through_workers_that_are_older_than_the_order(user, spool, ordered):
    assert user.run("python", "-c", GATED, env=ordered("stand-by.loader")).stderr == ""
    evidence = json.loads(min(spool.glob(f"{spool_names.VERDICT}*")).read_text())
    assert evidence["identical"] and evidence["pairs"]


def link_to(gate, workers=1, history=None):
    return program_side.Link(gate, history or program_side.History(idle_pools.LoaderPools(0)), workers, 2, False)


@pytest.mark.parametrize(("is_on", "promises_most"), [(False, True), (True, True), (True, False)])
def test_workers_that_lag_only_behind_graphs_on_trial_do_not_take_its_turn(tmp_path, is_on, promises_most):
    job = Job(tmp_path, 1, 2)
    loader, other = job.gates
    job.turns.holder, other.was_on = other, is_on
    if promises_most:
        other.promises_most()
    link = link_to(loader)
    for received in range(2 * program_side.TIMED_ROUNDS):
        link.board.reports[0].busy_s += 1000
        link.ask(received)
    assert loader.was_asked != (is_on and promises_most)


@pytest.mark.parametrize(("saved_s", "served", "has_acted"), [(-1, 2, False), (1, 2, True), (-1, 9, True)])
def test_timing_waits_a_few_batches_for_the_helpers_to_repay_their_start(tmp_path, saved_s, served, has_acted):
    [gate], acted = Job(tmp_path, 1).gates, []
    gate.was_asked, gate.applied = True, lambda: acted.append(1)
    link = link_to(gate)
    link.history.batches = 1000
    link.board.reports[0].saved_s, link.board.reports[0].served = saved_s, served
    link.ask(0)
    assert bool(acted) == has_acted


def simulate(folder, epochs, batches):
    """Four workers on 12 CPUs give a batch every 0.16 s, or twice as often with helpers. Returns the job, and the
    number of batches that had come when the lever was first on."""
    job, history, first_on = Job(folder, 1), program_side.History(idle_pools.LoaderPools(0)), None
    [gate] = job.gates
    gate.order, gate.washes_out, gate.is_the_loader = job.link.order(gate.lever), True, True
    for epoch in range(epochs):
        board = (link := link_to(gate, 4, history)).board
        board.header.last = batches
        for received in range(batches):
            link.ask(received)
            report, is_on = board.reports[received % 4], board.header.is_on
            report.busy_s, report.least_work = report.busy_s + 1000, 3
            report.served, report.saved_s = report.served + is_on, report.saved_s + is_on
            job.now += 0.16 / (1 + is_on) * job.noise.gauss(1, 0.02)
            first_on = epoch * batches + received if is_on and first_on is None else first_on
    return job, first_on


@pytest.mark.parametrize(
    ("epochs", "batches", "begins", "stages"),
    [
        (2, 60, None, []),
        (1, 280, None, []),
        (1, 340, range(40), ["screen"]),
        (20, 60, range(240, 340), ["screen", "confirm"]),
    ],
)
def test_an_attempt_begins_only_if_a_result_is_in_reach(tmp_path, monkeypatch, epochs, batches, begins, stages):
    monkeypatch.setattr(resource_limits, "_cpus", lambda: 12)
    job, first_on = simulate(tmp_path, epochs, batches)
    assert first_on in (begins or [None])
    assert [each.stage for each in job.evidence()] == stages


@pytest.mark.parametrize(
    ("saved_s", "pools_last", "tried"), [(1, False, "yyyyyyyy"), (-1, False, "y-y----y"), (-1, True, "yy-yy---")]
)
def test_epochs_that_lose_time_are_tried_ever_more_rarely(saved_s, pools_last, tried):
    history, seen = program_side.History(idle_pools.LoaderPools(0)), ""
    for _ in tried:
        seen += "y" if history.is_worth_trying(pools_last and seen.endswith("y")) else "-"
        if seen.endswith("y"):
            history.follow([Report(saved_s=saved_s)])
    assert seen == tried
