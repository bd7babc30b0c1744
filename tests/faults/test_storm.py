import json
import subprocess
import sys

import pytest

from benchmarks.faults.__main__ import AROUND_IT, OF_GITMD, judge
from benchmarks.faults.jobs import STEPS, Job, Outcome, Step
from benchmarks.faults.site import Record
from tests.support import ROOT


@pytest.mark.timeout(400)
def test_steps_through_slurm_under_every_fault():
    done = subprocess.run([sys.executable, "-m", "benchmarks.faults", "80"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert result["faults"].keys() == {*OF_GITMD, *AROUND_IT} and result["kinds"].keys() == STEPS.keys()
    assert result["recorded"] + result["told_only"] == 80 and result["recorded"] and result["told_only"]


CLOSED = Record("1.0", "step", True, 0, False)


@pytest.mark.parametrize(
    ("output", "is_told", "is_acknowledged", "records", "harm"),
    [
        ("same", False, True, [CLOSED], set()),
        ("same", True, False, [], set()),
        ("other", False, True, [CLOSED], {"changed"}),
        ("same", False, False, [], {"unaccounted"}),
        ("same", True, False, [CLOSED, CLOSED], {"unaccounted"}),
        ("same", True, False, [CLOSED._replace(is_closed=False)], {"unaccounted", "left_open"}),
        ("same", False, True, [CLOSED._replace(status=None)], {"lost"}),
        ("same", False, False, [CLOSED._replace(status=1)], {"misrecorded"}),
    ],
)
def test_the_judge_sees_each_kind_of_harm(output, is_told, is_acknowledged, records, harm):
    job = Job("one task")
    outcome = Outcome(job, (output,), [Step("1.0", 0, is_told, is_acknowledged, "")])
    found = judge([outcome], {job: Outcome(job, ("same",), [])}, dict(enumerate(records)))["harm"]
    assert {kind for kind, cases in found.items() if cases} == harm
