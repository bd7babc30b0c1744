"""Trials cost a job nothing but their budget: not its signals, its time limit or its errors."""

import re
import signal
import time

import pytest

from demo.cluster import wait_for
from tests.support import JOB

POLICY = "--gitm-policy=policy.yaml"
HANDLING = """import signal, sys, time
time.sleep(0.3)
signal.signal(getattr(signal, "SIG" + sys.argv[1]), lambda *_: sys.exit(print("saved")))
time.sleep(60)
"""


def job_id(user):
    return user.run("squeue", "--noheader", "--format=%A", "--states=running").stdout.split()[-1]


@pytest.mark.parametrize(("name", "front"), [("TERM", ()), ("HUP", ()), ("USR1", ()), ("TERM", ("bash", "wrapper.sh"))])
def test_a_signal_during_trials_reaches_the_jobs_handler(user, name, front):
    user.write("wrapper.sh", 'trap : TERM; "$@"; exit')
    user.policy(trial="trial: {command: python job.py --how hang}")
    with user.start("srun", POLICY, *front, "python", user.write("handling.py", HANDLING), name) as job:
        wait_for(lambda: user.is_running("sleep", "987"), "the trial")
        user.run("scancel", f"--signal={name}", f"{job_id(user)}.0")
        assert (job.communicate(timeout=40)[0], job.returncode) == ("saved\n", 0)


def test_so_it_does_under_gitm_run_and_one_that_is_not_handled_still_kills(user):
    user.policy(trial="trial: {command: python job.py --how hang}")
    user.write("handling.py", HANDLING)
    for handled, ending in (("TERM", ("saved\n", 0)), ("USR2", ("", -signal.SIGTERM))):
        with user.start("gitm", "run", "--policy", "policy.yaml", "python", "handling.py", handled) as job:
            wait_for(lambda: user.is_running("sleep", "987"), "the trial")
            job.terminate()
            assert (job.communicate(timeout=40)[0], job.returncode) == ending


@pytest.mark.parametrize("name", ["PWR", "RTMIN", "WINCH"])
def test_so_do_rarer_signals(user, name):
    user.policy(trial="trial: {command: python job.py --how hang}")
    command = ("gitm", "run", "--policy", "policy.yaml", "python", user.write("handling.py", HANDLING), name)
    with user.start(*command, start_new_session=True) as job:
        wait_for(lambda: user.is_running("sleep", "987"), "the trial")
        job.send_signal(getattr(signal, f"SIG{name}"))
        assert job.communicate(timeout=40)[0] == "saved\n"


def test_a_handler_that_a_helper_sets_later_than_the_trial_has_come_is_waited_for(user):
    user.policy(trial="trial: {}")
    user.write("helper.py", HANDLING)
    user.write("main.py", "import os\nos.getpid() == 2 and os.system('sleep 987')  # in a trial\nimport helper")
    with user.start("gitm", "run", "--policy", "policy.yaml", "python", "main.py", "TERM") as job:
        wait_for(lambda: user.is_running("sleep", "987"), "the trial")
        time.sleep(0.5)
        job.terminate()
        assert job.communicate(timeout=40)[0] == "saved\n"


@pytest.mark.parametrize("text", ["#!/no/such/python\n", "#!/bin/sh\r\necho ran\r\n", "echo ran\n"])
def test_a_script_that_cannot_be_executed_fails_as_it_would(user, text):
    (user.folder / user.write("script", text)).chmod(0o755)
    plain, tuned = (user.run("srun", f"--gitm={mode}", "./script", status=None) for mode in ("off", "tune"))
    assert (tuned.returncode, tuned.stdout) == (plain.returncode, "") and plain.returncode
    assert "execve()" in tuned.stderr and "trying" not in tuned.stderr


def masks(text):
    """Less signals 32 and 33, which the C library keeps for itself."""
    return [int(mask, 16) & ~(3 << 31) for mask in text.split()[1::2]]


@pytest.mark.parametrize("trap", ["", "trap '' PIPE;", "trap '' XFSZ HUP;"])
@pytest.mark.parametrize("door", ["gitm run", "gitm run --policy policy.yaml", "gitm run --mode off"])
def test_ignored_signals_are_inherited(user, trap, door):
    user.policy(trial="trial: {command: 'false'}")
    show = "awk '/^Sig(Ign|Blk)/' /proc/self/status"
    plain, under = (user.run("bash", "-c", f"{trap} exec {front} {show}").stdout for front in ("", door))
    assert masks(under) == masks(plain)


def budget_s(said):
    return int(re.search(r"(?:for at most|a budget of) (\d+) s", said)[1])


def test_a_short_run_does_not_raise_the_default_budget(user):
    user.run("srun", "-t2", "--gitm=on", "python", "job.py")
    assert budget_s(user.run("srun", "-t2", "--gitm=tune", "python", "job.py").stderr) <= 6


def test_the_lead_of_a_signal_comes_off_the_limit(user):
    user.policy(trial="trial: {command: python job.py --how crash}")
    said = [
        user.run("srun", "-t20", "--signal=USR1@900", POLICY, "python", "job.py", "a").stderr,
        user.sbatch("python job.py b", "-t20", "--signal", "B:USR1@900", POLICY)[1],
        user.sbatch("#SBATCH --signal=TERM@900\nsrun python job.py c", "-t20", POLICY)[1],
        user.sbatch("python job.py d", "-t20", POLICY, env={"SBATCH_SIGNAL": "10@900"})[1],
    ]
    assert all(budget_s(each) in (11, 12) for each in said), said
    assert budget_s(user.sbatch("python job.py e", "-t20", POLICY)[1]) in (59, 60)


def test_a_job_that_saves_and_requeues_itself_keeps_its_settings(user):
    user.write(
        "job.py",
        JOB.read_text()
        + "sys.exit(42 * (os.environ.get('SLURM_RESTART' + '_COUNT', '0') == '0' and os.path.exists('go')))",
    )
    user.policy()
    assert "HOW=fast: kept" in user.run("srun", "-c1", POLICY, "python", "job.py").stderr
    user.write("go", "")
    script = "srun -c1 python job.py >> seen || scontrol requeue $SLURM_JOB_ID"
    job = user.run("sbatch", "--parsable", "--requeue", "-c1", POLICY, "--wrap", script).stdout.strip()
    wait_for(lambda: "PD BeginTime" in user.run("squeue", "--format=%t %r", f"--jobs={job}").stdout, "the requeue")
    time.sleep(2)  # slurmd refuses a start in the second in which it revoked the last one's credential
    user.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    wait_for(lambda: (user.folder / "seen").read_text().count("\n") == 2, "the second start", 90)
    assert (user.folder / "seen").read_text().count("how=fast") == 2


@pytest.mark.heavy
def test_a_setting_under_which_the_job_hangs_is_noticed_at_its_time_limit(user):
    user.write("job.py", JOB.read_text() + "time.sleep(987 * ('fast' in how and os.path.exists('real')))")
    user.policy()
    assert "HOW=fast: kept" in user.run("srun", POLICY, "python", "job.py").stderr
    user.write("real", "")
    assert (
        "ran until its time limit"
        in user.run("srun", "-t1", POLICY, "python", "job.py", status=None, timeout=170).stderr
    )
    assert "fast" not in user.run("srun", "-t1", POLICY, "python", "job.py").stdout
