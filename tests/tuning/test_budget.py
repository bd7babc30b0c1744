from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gitmd.policy.units import Budget
from gitmd.tuning.budget import Clock, ClockError, budget_s, slurm_clock

seconds = st.floats(1, 1e6)
budgets = st.none() | st.builds(Budget, seconds=seconds) | st.builds(Budget, share=st.floats(0.001, 1))


@given(budgets, seconds, st.floats(0, 1), st.none() | seconds, st.floats(0, 1e4))
def test_no_budget_breaks_either_rule(wanted, limit_s, left, needs_s, spent_s):
    given_s = budget_s(wanted, Clock(limit_s, limit_s * left), needs_s, spent_s)
    allowed_s = 0.05 * limit_s - spent_s if needs_s is None else limit_s * left - 1.2 * needs_s
    assert 0 <= given_s <= max(0, allowed_s)


@pytest.mark.parametrize(
    ("wanted", "clock", "needs_s", "expected"),
    [
        (None, None, None, 600),
        (Budget(seconds=3600), Clock(3600, 3600), None, 180),
        (Budget(seconds=3600), Clock(3600, 3600), 1000, 2385),
        (Budget(share=0.1), Clock(3600, 3600), 1000, 360),
        (Budget(seconds=60), Clock(3600, 3600), 3500, 0),
    ],
)
def test_worked_budgets(wanted, clock, needs_s, expected):
    assert budget_s(wanted, clock, needs_s, 0) == expected


def slurm(tmp_path, *jobs, step=""):
    """Stands in for Slurm's commands. A job is its id, its name, its limit and its time used."""
    rows = "".join("{}|{}|0|RUNNING|N/A|1|{}|{}|main|(null)|(null)|\n".format(*job.split()) for job in jobs)
    for name, says in (("squeue", rows), ("scontrol", step)):
        (tmp_path / name).write_text(f"#!/bin/sh\nprintf '{says}'")
        (tmp_path / name).chmod(0o755)
    return {"PATH": str(tmp_path)}


def test_the_clock_is_this_jobs_or_its_steps_whichever_ends_first(tmp_path, monkeypatch):
    monkeypatch.setattr("gitmd.slurm.client.pyslurm_folder", lambda: None)
    monkeypatch.setattr("gitmd.slurm.commands.time", SimpleNamespace(time=lambda: 1001))
    step = "StepId={} UserId=0 StartTime=1000 TimeLimit={}\n".format
    array = ("8 7_0 5:00 0:01", "7 7_1 1-02:03:04 59:58")
    assert slurm_clock("7", "batch", slurm(tmp_path, *array)) == Clock(93784, 90186)
    steps = step("7_0.2", "00:03:00") + step("7_1.2", "00:02:00")
    assert slurm_clock("7", "2", slurm(tmp_path, *array, step=steps)) == Clock(120, 119)
    assert slurm_clock("7", "2", slurm(tmp_path, "7 7 1:00:00 0:10", step=step("7.2", "00:01:00"))) == Clock(60, 59)
    assert slurm_clock("7", "2", slurm(tmp_path, "7 7 UNLIMITED 0:10", step=step("7.2", "UNLIMITED"))) is None
    for job, number in (("7 7 5:00 INVALID", None), ("8 8 5:00 0:01", None), ("7 7 5:00 0:01", "2")):
        with pytest.raises(ClockError):
            slurm_clock("7", number, slurm(tmp_path, job))
