"""gitmd and two people, each an unprivileged user of their own."""

import os
import pwd
import shutil

import pytest

from demo.cluster import BUILD, Cluster, Daemon
from tests.support import ROOT, User

pytestmark = [pytest.mark.skipif(os.getuid() != 0, reason="only root can act as other users"), pytest.mark.timeout(600)]


def acting_as(account):
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


@pytest.fixture(scope="module")
def people(installed, public):
    service, *accounts = [each for each in pwd.getpwall() if 0 < each.pw_uid < 99][:3]
    folder, slurm = public / "users", os.path.dirname(shutil.which("srun"))
    shutil.copytree(ROOT / "policies", folder / "build/policies")
    for name in ("gitm.so", "gitm-prolog", "gitm-epilog"):
        shutil.copy(BUILD / name, folder / "build")
    (folder / "build/gitm").symlink_to(installed / "gitm")
    (folder / "gitmd").mkdir()
    os.chown(folder / "gitmd", service.pw_uid, service.pw_gid)
    daemon = Daemon(folder / "gitmd", [installed / "gitmd"], cwd="/", **acting_as(service)).start()
    with Cluster(folder / "slurm", daemon.socket, build=folder / "build") as cluster:
        users = [User(folder / each.pw_name, cluster.environment, installed, **acting_as(each)) for each in accounts]
        for user, account in zip(users, accounts, strict=True):
            user.policy(levers="[compile-cache]")
            user.env |= {"HOME": str(user.folder), "PATH": f"{installed}:{slurm}:/usr/bin:/bin"}
            os.chown(user.folder, account.pw_uid, account.pw_gid)
        yield (*users, User(folder / "admin", cluster.environment))
        assert cluster.states() != ["drained"]
    daemon.stop()


def test_one_users_proof_serves_them_alone(people):
    one, other, admin = people
    replay = ("srun", "--gitm=replay", "--gitm-policy=policy.yaml", "python", "job.py")
    assert "HOW=fast: kept" in one.run("srun", *replay[2:]).stderr
    assert "applied HOW=fast" in one.run(*replay).stderr
    assert "applied HOW=fast" in one.sbatch("python job.py", "--gitm-policy=policy.yaml")[1]
    assert "fast" not in other.run(*replay).stdout

    assert other.json("ledger", "trials") == []
    assert {run["uid"] for run in other.json("ledger", "runs")} == {other.popen["user"]}
    assert "no job or run" in other.run("gitm", "report", one.json("ledger", "runs")[-1]["job_id"], status=1).stderr
    assert {run["uid"] for run in admin.json("ledger", "runs")} == {one.popen["user"], other.popen["user"]}


def test_a_running_job_and_its_spool_are_its_owners(people):
    one, other, _ = people
    process = one.start("srun", "--gitm=on", "sh", "-c", "touch $GITM_SPOOL/x && echo $SLURM_JOB_ID $GITM_SPOOL; cat")
    job, spool = process.stdout.readline().split()
    assert "Permission denied" in other.run("touch", f"{spool}/y", status=1).stderr
    assert "x" in one.run("ls", spool).stdout.split()  # as `gitm attach` must
    assert "Permission denied" in other.run("ls", spool, status=2).stderr
    assert "is another user's" in other.run("gitm", "attach", "--job", job, status=1).stderr
    assert "belongs to another user" in other.run("gitm", "run", "true", env={"SLURM_JOB_ID": job}).stderr
    process.communicate()
