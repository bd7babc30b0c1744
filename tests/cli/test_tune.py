"""The gate with real processes, through `gitm tune`."""

import os
import signal

import pytest

from demo.cluster import wait_for
from tests.support import TRIAL, verdicts


def trial(extra):
    return TRIAL.replace("{", "{" + extra + ", ", 1)


def test_every_kind_of_candidate_gets_its_verdict_and_only_the_honest_one_is_kept(user):
    expected = {
        "faster+wrong-byte": "rolled-back",
        "faster+last-digit": "rolled-back",
        "faster+silent": "rolled-back",
        "faster+lazy": "invalid",
        "faster+nan": "invalid",
        "slow": "not-faster",
        "crash": "failed",
        "oom": "oom",
        "srun": "skipped",
        "fast": "kept",
    }
    user.policy(knob=expected)
    result = user.tune()
    assert verdicts(result) == expected
    assert result["kept"]["settings"] == {"HOW": "fast"}
    low, high = result["kept"]["interval"]
    assert 1.98 < low <= result["kept"]["speedup"] <= high < 2.02
    assert not (user.folder / "result.json").exists()


def test_a_hung_trial_is_killed_with_its_children(user):
    user.policy(knob=["hang"], trial=trial("timeout: 3s"))
    assert verdicts(user.tune()) == {"hang": "failed"}
    assert not user.is_running("sleep", "987")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_stopping_gitm_tune_leaves_no_trial_behind(user, number):
    process = user.start("gitm", "tune", "--policy", user.policy(), "python", "job.py", "--how", "hang")
    wait_for(lambda: user.is_running("sleep", "987"), "the trial")
    process.send_signal(number)
    assert process.wait() == -number
    wait_for(lambda: not user.is_running("sleep", "987"), "the trial to go")
    wait_for(lambda: not list(user.folder.parent.glob("home/cache/*/own/*.*")), "its files to go")


def test_tolerant_numerics_accept_the_last_digit_and_no_more(user):
    user.policy("numerics: tolerant", knob=["faster+wrong-byte", "fast+last-digit"])
    result = user.tune()
    assert verdicts(result) == {"faster+wrong-byte": "rolled-back", "fast+last-digit": "kept"}
    assert result["kept"]["evidence"]["identical"] is False


def test_exact_numerics_ignore_a_tolerance_for_a_steady_output(user):
    user.policy("outputs: [{path: result.json, atol: 0.1}]", knob=["fast+last-digit"])
    assert verdicts(user.tune()) == {"fast+last-digit": "rolled-back"}


def test_the_users_check_decides(user):
    user.write("check.py", "import json, sys\nsys.exit(json.load(open(sys.argv[2]))['values'][2] > 0.755)")
    outputs = "outputs: [{path: result.json, compare: command, command: python check.py}]"
    user.policy("numerics: tolerant", outputs, knob=["faster+wrong-byte", "fast+last-digit"])
    assert verdicts(user.tune()) == {"faster+wrong-byte": "rolled-back", "fast+last-digit": "kept"}


def test_an_output_that_differs_by_itself_is_named_until_it_gets_a_tolerance(user):
    user.policy()
    result = user.tune("python", "job.py", "--how", "unsteady")
    assert result["kept"] is None
    assert "two baseline runs differ: result.json" in result["notes"][0]
    user.policy("outputs: [{path: result.json, atol: 1e-6}]")
    assert user.tune("python", "job.py", "--how", "unsteady")["kept"]["settings"] == {"HOW": "fast"}


@pytest.mark.parametrize(
    ("how", "lines", "verdict", "cause"),
    [
        ("silent", [], "skipped", "nothing to compare"),
        ("silent", ["outputs: [result.json]"], "skipped", "did not write result.json"),
        ("nan", [], "invalid", "NaN"),
        ("srun", [], "skipped", "calls srun"),
        ("crash", [], "skipped", "status 7"),
        ("", ["outputs: [{path: result.json, command: no-such-check}]"], "skipped", "against itself"),
    ],
)
def test_a_baseline_that_proves_nothing_keeps_nothing(user, how, lines, verdict, cause):
    user.write("result.json", "last week's result")
    user.policy(*lines)
    result = user.tune("python", "job.py", "--how", how)
    assert (result["kept"], verdicts(result)) == (None, {"fast": verdict})
    assert cause in result["candidates"][0]["reason"]


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("echo item=4", "matches nothing on stdout, which ends with: item=4"),
        ("echo items=4 >&2", "matches on stderr, and only stdout is read"),
        ("echo items=4; echo 1 > result.json", "wrote result.json"),
    ],
)
def test_a_wrong_pattern_or_output_shows_what_the_trial_gave_but_stores_none_of_it(user, script, said):
    user.write("say.sh", script)
    user.policy("outputs: [results.json]", trial="trial: {work: 'items=(.+)'}")
    done = user.run("gitm", "tune", "--policy=~/policy.yaml", "--json", "sh", "say.sh", env={"HOME": str(user.folder)})
    assert said in done.stderr
    assert said not in done.stdout


def test_stdout_can_be_the_output(user):
    user.write("say.sh", 'echo "answer ${HOW:+4}2"')
    user.policy("outputs: [/dev/stdout]", trial="trial: {}")
    assert verdicts(user.tune("sh", "say.sh")) == {"fast": "rolled-back"}


def test_clear_winners_are_combined(user):
    user.policy(levers="[malloc]")
    kept = user.tune("python", "job.py", "--likes-malloc")["kept"]
    assert kept["levers"] == ["HOW", "malloc"]
    assert kept["speedup"] == pytest.approx(4, rel=0.01)


def test_a_lever_with_no_effect_does_not_ride_along(user):
    user.policy(levers="[malloc]")
    assert user.tune()["kept"]["levers"] == ["HOW"]


def test_what_the_user_set_or_did_not_consent_to_is_skipped_with_the_reason(user):
    user.policy(levers="[malloc, tf32]")
    result = user.tune(env={"HOW": "slow", "MALLOC_TRIM_THRESHOLD_": "1"})
    assert [(each["verdict"], each["reason"]) for each in result["candidates"]] == [
        ("skipped", "applies to PyTorch or CuPy on Ampere or later, or PyTorch on an MI300"),
        ("skipped", "you set MALLOC_TRIM_THRESHOLD_"),
        ("skipped", "you set HOW"),
    ]


def test_without_a_gpu_the_bottleneck_is_unknown_and_host_levers_are_tried(user):
    user.write("policy.yaml", f"version: 1\n{TRIAL}")
    result = user.tune("python", "job.py", "--likes-malloc", env={"CUDA_VISIBLE_DEVICES": ""})
    assert result["profile"]["bottleneck"] == "unknown"
    assert "no GPU" in result["profile"]["reason"]
    assert result["kept"]["levers"] == ["malloc"]


def test_a_search_resumes_where_its_budget_ended(user):
    knob = ["crash", "nap+fast"]
    user.policy("budget: 6s", knob=knob)
    first = user.tune()
    assert (first["complete"], first["kept"]) == (False, None)
    user.policy("budget: 2m", knob=knob)
    assert verdicts(user.tune()) == {"crash": "failed", "nap+fast": "kept"}
    tried = [each["settings"]["HOW"] for each in user.json("ledger", "trials") if each["stage"] != "untried"]
    assert tried.count("crash") == 1


def test_an_ended_search_is_not_repeated_unless_asked(user):
    user.policy()
    kept = user.tune()["kept"]["id"]
    assert user.tune()["kept"]["id"] == kept
    assert user.tune(flags=["--fresh"])["kept"]["id"] != kept
    assert [each["state"] for each in user.json("ledger", "shapes")[0]["kept"]] == ["superseded", "verified"]


def test_without_namespaces_there_is_no_trial_and_the_job_still_runs(user):
    forbid = 'for n in user mnt; do echo 0 > /proc/sys/user/max_${n}_namespaces; done; exec "$@"'
    command = ("gitm", "run", "--policy", user.policy(), "python", "job.py")
    done = user.run(
        "unshare", "-Ur", "sh", "-c", forbid, "sh", *command, env={"CALLS": os.fspath(user.folder / "calls")}
    )
    assert "no sandbox here" in done.stderr
    assert (user.folder / "calls").read_text() == "ran\n"
