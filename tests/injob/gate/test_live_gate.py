"""The live gate, on a simulated clock."""

import gc
import itertools
import math
import os
import random

import pytest

from gitmd.gate.verdict import assess
from gitmd.injob.gate import iteration, live_gate
from gitmd.injob.gate.idle_time import IdleTime
from gitmd.injob.gate.live_gate import LiveGate
from gitmd.injob.gate.rank_sync import Ranks
from gitmd.injob.shared import spool_link, spool_names
from tests.injob.simulated import Job


def test_a_gain_is_checked_first_then_timed_then_kept_and_checked_again(tmp_path):
    job = Job(tmp_path, 3).run(200)
    assert job.verdicts() == ["inconclusive", "kept"]
    assert job.states.index("?") < job.states.index("+")
    assert set(job.states[-50:]) == {"+"} and (tmp_path / "on.lever").exists()
    assert [job.call("i64"), job.call("i64")] == ["?", "+"]
    job.now += live_gate.RECHECK_S
    job.deviation = 0.0
    assert [job.call(), job.call()] == ["?", "-"]
    assert job.verdicts()[-1] == "rolled-back"


@pytest.mark.parametrize(
    ("deviation", "tolerance", "last"),
    [(0.0, None, "rolled-back"), (0.02, 0.01, "rolled-back"), (math.nan, 0.01, "rolled-back"), (0.001, 0.01, "kept")],
)
def test_other_bytes_reach_the_program_only_within_a_tolerance(tmp_path, deviation, tolerance, last):
    job = Job(tmp_path, 3, tolerance=tolerance)
    job.deviation = deviation
    assert job.run(200).verdicts()[-1] == last
    assert ("+" in job.states, job.evidence()[-1].identical) == (last == "kept", False)


@pytest.mark.parametrize(("deviation", "words"), [(None, "the same kernels"), (0.001, "equivalent output")])
def test_kernels_that_vary_by_themselves_are_not_called_identical(tmp_path, deviation, words):
    job = Job(tmp_path, 3, tolerance=0.01)
    job.deviation = deviation
    next(iter(job.gates)).kernels_vary()
    assert assess(job.run(200).evidence()[-1], 0.02).reason.startswith(words)


def test_a_slower_lever_is_undone(tmp_path):
    job = Job(tmp_path, 0.5).run(200)
    assert (job.verdicts(), set(job.states[-150:])) == (["not-faster"], {"-"})


def stalling(folder, speedup):
    """Each switch to the lever takes 1.5 s, outside its timed blocks."""
    job = Job(folder, speedup)
    next(iter(job.gates)).washes_out = True

    def run(calls):
        for _ in range(calls):
            if job.call() == "+" and job.states[-2] == "-":
                job.now += 1.5
        return job

    return run


def test_a_slower_lever_that_costs_too_much_to_time_is_stopped(tmp_path):
    job = stalling(tmp_path, 0.1)(600)
    assert job.evidence()[-1].refusal == ("skipped", "slowed the job while it was being timed")
    assert 2 < job.turns.lost_s < 5 and job.states[-1] == "-"


def test_a_faster_lever_that_costs_too_much_to_time_waits_for_the_job_to_grow(tmp_path):
    run = stalling(tmp_path, 3)
    job = run(600)
    assert job.turns.lost_s < 4 and "+" not in job.states[-300:] and "skipped" not in job.verdicts()
    while job.verdicts()[-1:] != ["kept"]:
        assert run(2000).turns.lost_s < 0.01 * job.now + 3 and job.now < 5000


def test_a_block_is_as_large_as_its_lever_asks(tmp_path):
    job = Job(tmp_path, 3)
    next(iter(job.gates)).least_work = 300
    assert {each.work for each in job.run(600).evidence()} == {300}


@pytest.mark.parametrize(("hoped", "given"), [(0, 16), (40, 52), (1000, live_gate.MAX_WARMING)])
def test_a_lever_may_warm_up_for_as_long_as_it_has_hope(tmp_path, hoped, given):
    job = Job(tmp_path, None)
    [gate] = job.gates
    while not gate.has_ended:
        job.call()
        if len(job.states) < hoped:
            gate.keep_warming()
    assert given - 2 <= len(job.states) <= given + 8


def test_a_lever_that_never_applies_is_skipped_and_the_next_has_its_turn(tmp_path):
    assert Job(tmp_path, None, 2).run(300).verdicts() == ["skipped", "inconclusive", "kept"]


def test_levers_are_tried_one_at_a_time_and_stack(tmp_path):
    job = Job(tmp_path, 3, 2).run(600)
    assert job.verdicts() == ["inconclusive", "kept"] * 2
    assert [each.candidate.levers[0] for each in job.evidence()] == ["lever", "lever", "other", "other"]
    assert "-+" not in job.states and job.states[-1] == "++"
    assert assess(job.evidence()[-1], 0.02).speedup == pytest.approx(2, rel=0.15)


def test_a_lever_that_gives_way_has_its_turn_after_the_others(tmp_path):
    job = Job(tmp_path, 3, 2)
    first, _ = job.gates
    while job.turns.holder is not first:
        job.call()
    first.gives_way()
    assert [each.candidate.levers[0] for each in job.run(600).evidence()] == ["other", "other", "lever", "lever"]


def test_a_lever_that_had_a_run_without_a_verdict_goes_after_the_others(tmp_path):
    job = Job(tmp_path, 3, 2)
    (tmp_path / "try.lever").write_text('{"attempts": 1}')
    assert [each.candidate.levers[0] for each in job.run(600).evidence()] == ["other", "other", "lever", "lever"]


@pytest.mark.parametrize(("terms", "waits_s"), [({}, 100), ({"budget_s": 1}, math.inf)])
def test_the_next_lever_waits_until_the_job_can_afford_it(tmp_path, terms, waits_s):
    job = Job(tmp_path, 1, 1, **terms)
    job.set_up_s = 2  # a hundredth of 200 s
    assert not (job.run(500).folder / "began.other").exists()
    job.now += 200
    assert (job.run(5).folder / "began.other").exists() == (waits_s < math.inf)


@pytest.mark.parametrize(("set_up_s", "promises_most"), [(0.4, False), (0.4, True), (4, True)])
def test_the_most_promising_lever_begins_after_a_small_loss_too(tmp_path, set_up_s, promises_most):
    job = Job(tmp_path, 1, 3)
    job.now, job.set_up_s, job.jitter = 5, set_up_s, 0.01
    if promises_most:
        list(job.gates)[1].promises_most()
    assert (job.run(200).folder / "began.other").exists() == (promises_most and set_up_s < 1)


@pytest.mark.parametrize(("order", "verdicts"), [(spool_names.TRY, ["skipped"]), (spool_names.USE, [])])
def test_an_unproved_lever_leaves_a_job_whose_calls_are_all_too_small(tmp_path, order, verdicts):
    job = Job(tmp_path, 3, order=order)
    [gate] = job.gates
    for _ in range(2):
        job.call()
        for _ in range(live_gate.MAX_MISSES - 1):
            gate.missed()
    assert gate.is_wanted
    gate.missed()
    assert (job.verdicts(), gate.is_wanted) == (verdicts, not verdicts)


def test_an_earlier_runs_screen_is_not_repeated(tmp_path):
    assert Job(tmp_path, 3, screened=[[0.3, 0.1], [0.3, 0.11]]).run(200).verdicts() == ["kept"]


def test_work_that_never_settles_is_invalid(tmp_path):
    job = Job(tmp_path, 3)
    job.size = lambda: int(1.2 ** len(job.states))
    assert (job.run(400).verdicts(), job.states[-1]) == (["invalid"], "-")


@pytest.mark.parametrize("call_s", [0.002, 0.0038, 0.0042, 0.02, 0.3])
@pytest.mark.parametrize(("sizes", "iterations"), [("in turn", 900), ("at random", 3000)])
def test_inputs_of_several_sizes_are_timed_in_blocks_of_equal_work(tmp_path, call_s, sizes, iterations):
    job, drawn = Job(tmp_path, 3), random.Random(0)
    job.call_s = call_s
    job.size = lambda: (33, 65, 129)[len(job.states) // 2 % 3] if sizes == "in turn" else drawn.randint(10, 500)
    assert job.run(iterations).verdicts()[-1] == "kept"
    assert assess(job.evidence()[-1], 0.02).speedup == pytest.approx(3, rel=0.15)


def test_the_process_and_gitmd_agree_and_no_ops_are_almost_never_kept(tmp_path):
    kept = {1.0: 0, 1.15: 0}
    for speedup in kept:
        for seed in range(60):
            (folder := tmp_path / f"{speedup}-{seed}").mkdir()
            job = Job(folder, speedup, seed=seed).run(500)
            assert (job.states[-1] == "+" and next(iter(job.gates)).is_kept) == ("kept" in job.verdicts())
            kept[speedup] += "kept" in job.verdicts()
    assert kept[1.0] <= 1 and kept[1.15] >= 54


def test_nothing_is_switched_on_until_the_collector_has_detached(tmp_path):
    status = tmp_path / f"status-{os.getpid()}-{os.stat('/proc/self/ns/pid').st_ino:x}"
    status.write_text("gitm-status 1\nstate=residual\n")
    job = Job(tmp_path, 3).run(100)
    assert (job.verdicts(), set(job.states)) == ([], {"-"})
    status.write_text("gitm-status 1\nstate=clean\n")
    assert job.run(200).verdicts()[-1] == "kept"


def test_a_replay_checks_once_and_ends_when_its_order_is_withdrawn(tmp_path):
    job = Job(tmp_path, 3, order=spool_names.USE).run(2)
    assert job.states == ["?", "+", "+", "+"]
    (tmp_path / "use.lever").unlink()
    assert (job.run(10).states[-1], job.verdicts()) == ("-", [])


def test_a_new_loop_is_found_when_the_first_has_ended(tmp_path):
    job = Job(tmp_path, 3)
    for _ in range(8):
        job.call()
    assert job.run(300).verdicts()[-1] == "kept"


def test_a_loop_that_alternates_with_another_gets_its_verdict(tmp_path):
    job = Job(tmp_path, 1.2)
    for _ in range(30):
        job.run(20)
        for _ in range(150):
            job.call()
    assert job.verdicts()[-1] == "kept"


def test_orders_are_read_again_only_after_a_change(tmp_path):
    line = spool_link.Link(str(tmp_path))
    assert [line.has_news() for _ in range(4)] == [True, True, False, False]
    os.utime(tmp_path, ns=(1, 1))
    assert [line.has_news() for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize("calls", [1, 3])
def test_one_boundary_an_iteration(calls):
    landmark = iteration.Landmark()
    seen = [landmark.is_at(place) for _ in range(10) for place in range(calls)]
    assert seen[-2 * calls :] == [True, *[False] * (calls - 1)] * 2


def test_timing_begins_soon_after_a_set_up_in_which_iterations_were_slow(tmp_path):
    job = Job(tmp_path, 4)
    [gate], job.size, job.call_s = job.gates, lambda: None, 1.1
    job.run(2)
    with gate.one_off():
        job.now += 2
    job.call_s, settled = 0.02, job.now
    while not gate.is_timing:
        job.run(1)
    assert job.now - settled < 2 * live_gate.STEADY_S


def test_another_levers_set_up_is_not_timed(tmp_path):
    job = Job(tmp_path, 1.3)
    job.call_s, job.jitter = 0.1, 0.01  # one iteration fills a block, so no stall can stand out in it
    other = LiveGate("other", job.link, job.turns, Ranks(), lambda: None)
    for step in range(80):
        job.run(1)
        if step % 7 == 0:
            with other.one_off():
                job.now += 0.1
    ratios = [off.seconds / on.seconds for each in job.evidence() for off, on in each.pairs]
    assert ratios == pytest.approx([1.3] * len(ratios), rel=0.05) and job.verdicts()[-1] == "kept"


def test_a_full_garbage_collection_does_not_decide_a_screen(tmp_path):
    job = Job(tmp_path, 1.5)
    [gate], job.size, job.call_s, has_collected = job.gates, lambda: None, 0.2, False
    for _ in range(200):
        if job.call() == "+" and gate.is_timing and not has_collected:
            has_collected, job.now = gc.collect() >= 0, job.now + 1
    assert has_collected and job.verdicts()[-1] == "kept"


def test_a_lever_that_has_lost_its_set_up_prepares_again_before_it_is_judged(tmp_path):
    job = Job(tmp_path, 1.5)
    [gate], job.size, has_lost = job.gates, lambda: None, False
    for _ in range(600):
        job.call()
        if gate.is_timing and not has_lost:
            has_lost, job.gates[gate] = True, None
        elif not gate.is_timing:
            job.gates[gate] = 1.5
    assert has_lost and job.verdicts() == ["inconclusive", "kept"]


@pytest.mark.parametrize(
    ("call_s", "pause_s", "every"), [(0.004, 0.015, 1), (0.004, 0.08, 1), (0.001, 0.013, 32), (0.004, 0.4, 32)]
)
def test_a_burst_is_one_iteration_only_if_it_is_short_or_its_pause_matters(call_s, pause_s, every):
    visits = [(1, index * call_s + index // 32 * pause_s) for index in range(200)]
    landmark = iteration.boundary(visits, must_choose=False)
    assert sum(landmark.is_at(1) for _ in range(65)) == 64 // every


def test_a_screen_that_one_stall_has_spoilt_is_followed_by_a_confirmation(tmp_path):
    job = Job(tmp_path, 1.5)
    [gate], job.call_s, stalled = job.gates, 0.2, set()
    for _ in range(400):
        if (state := job.call()) not in stalled and gate.is_timing:
            job.now += 2
            stalled.add(state)
    assert job.verdicts()[0] == "inconclusive" and job.evidence()[-1].stage == "confirm"


@pytest.mark.parametrize(
    ("between", "passes", "iterations"),
    [([2, 3] * 16, {3}, 4), ([2, 3] * 32, (), 4), ([2, 3], {3}, 4), ([2, 3], (), 4 * 64), ([2, 0], {0}, 4 * 64)],
)
def test_a_long_burst_is_one_iteration_if_many_calls_or_its_backward_pass_follow_it(between, passes, iterations):
    burst, pause = [(0, 0.0013), (1, 0.0013)] * 64, [(place, 0.064 / len(between)) for place in between]
    places, gaps = zip(*(burst + pause) * 4, strict=True)
    landmark = iteration.boundary(list(zip(places, itertools.accumulate(gaps), strict=True)), False, passes)
    assert sum(map(landmark.is_at, places)) == iterations


def test_blocks_of_inputs_that_the_lever_is_not_ready_for_are_timed_again(tmp_path):
    job = Job(tmp_path, 5)
    [gate], job.size, job.jitter = job.gates, lambda: None, 0.01
    for call in range(600):
        if job.call() == "+" and gate.is_timing and call % 16 == 0:
            job.now += 0.016
            gate.unsettled(0.02)
    ratios = [off.seconds / on.seconds for each in job.evidence() for off, on in each.pairs]
    assert ratios == pytest.approx([5] * 6, rel=0.05) and job.verdicts()[-1] == "kept"


def solver_loop(folder, seed, sees_solver, scale):
    """A recurrent cell, a solver whose number of steps varies, and a backward pass, on a host that hiccups."""
    folder.mkdir()
    job = Job(folder, 1.75, seed=seed)
    [gate], job.size, end = job.gates, lambda: None, job.now + 10 * max(1, scale)

    def phase(calls, call_s):
        for _ in range(calls):
            job.call_s = call_s * scale
            job.call()
            job.now += 0.02 * (job.noise.random() < 2 * call_s)

    while job.now < end and not (gate.is_kept or gate.has_ended):
        phase(100, 0.0002)
        steps = job.noise.randrange(28, 33)
        phase(steps, 0.003) if sees_solver else phase(1, 0.003 * steps)
        phase(1, 0.06)
    return job


@pytest.mark.parametrize("sees_solver", [False, True])
def test_a_hiccup_is_not_taken_for_the_end_of_a_burst(tmp_path, sees_solver):
    jobs = [solver_loop(tmp_path / str(seed), seed, sees_solver, 2.5) for seed in range(50)]
    last = [assess(job.evidence()[-1], 0.02) for job in jobs]
    assert all(each.verdict == "kept" and 1.3 < each.speedup < 2.3 for each in last)


@pytest.mark.parametrize(("speedup", "verdict"), [(2, "kept"), (1, "not-faster")])
def test_a_servers_idle_time_is_no_part_of_its_blocks_or_its_savings(tmp_path, speedup, verdict):
    job, arrivals, cpu_s = Job(tmp_path, speedup), random.Random(0), 0.0
    [gate], job.size, job.call_s, job.jitter = job.gates, lambda: None, 0.01, 0.02
    idle_time = IdleTime(lambda: job.now, lambda: cpu_s)
    for _ in range(2000):
        job.now += arrivals.uniform(0.02, 2) * (arrivals.random() < 0.1)
        job.now, cpu_s = job.now + 0.012, cpu_s + 0.012  # the server's own work, which does count
        gate.leave_out(idle_time.idle_s())
        job.call()
        idle_time.call_ended()
    found = assess(job.evidence()[-1], 0.02)
    assert (found.verdict, found.speedup) == (verdict, pytest.approx(0.022 / (0.012 + 0.01 / speedup), rel=0.03))
    assert sum(gate.usage.figures()["gaps_s"].values()) <= 0.018 * gate.usage.applications
