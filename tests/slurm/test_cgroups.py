"""Telling jobs apart by their cgroups, which Slurm 26.05 names with opaque ids."""

import os

import pytest

from demo.cluster import asked_features
from gitmd.slurm import cgroups
from gitmd.telemetry import tenants

JOB = "system.slice/slurmstepd.scope/sEKNKTV3WPV500"


@pytest.fixture
def proc(tmp_path, monkeypatch):
    """Process 5 is a task of job 41, and 6 its slurmstepd. Process 7, another task, pretends to be one."""
    files = {
        "proc/self/mounts": f"cgroup2 {tmp_path}/cgroup cgroup2 rw 0 0\n",
        "proc/5/cgroup": f"0::/{JOB}/step_0/user/task_0\n",
        "proc/6/cmdline": "slurmstepd: [41.extern stepmgr]\0",
        "proc/7/cmdline": "slurmstepd: [99.0]\0",
        f"cgroup/{JOB}/step_0/user/cgroup.procs": "7\n",
        f"cgroup/{JOB}/step_extern/slurm/cgroup.procs": "4\n6\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "PROC", str(tmp_path / "proc"))
    monkeypatch.setattr(cgroups, "_known", {})
    monkeypatch.setattr(tenants, "_read", lambda pid, name: files.get(f"proc/{pid}/{name}", ""))
    return tmp_path / "proc"


def test_an_opaque_name_leads_to_the_jobs_id(proc):
    assert cgroups.job_of(5) == "41"
    assert tenants.is_neighbour(5, 0, "42") and not tenants.is_neighbour(5, 0, "41")


def test_only_slurms_own_cgroups_and_processes_count(proc):
    assert cgroups.job_in(f"0::/user.slice/user-7.slice/user@7.service/{JOB}/step_0/user\n") is None
    (proc / "6/cmdline").unlink()
    assert cgroups.job_of(5) is None and not tenants.is_neighbour(5, 0, "42")


@pytest.mark.skipif("cgroups" not in asked_features(), reason="needs DEMO_SLURM=cgroups")
def test_a_real_jobs_cgroup_leads_to_its_id(user):
    task = user.start("srun", "sh", "-c", "echo $$ $SLURM_JOB_ID; cat")
    pid, job = task.stdout.readline().split()
    try:
        assert cgroups.job_of(int(pid)) == job and not tenants.is_neighbour(int(pid), os.getuid(), job)
        assert tenants.is_neighbour(int(pid), os.getuid(), "1") == tenants.can_tell()
    finally:
        task.communicate()
    assert "it shows that this process is in job" in user.run("srun", "gitm", "doctor").stdout
