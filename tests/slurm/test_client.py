"""The client against a real Slurm, through its commands and through pyslurm."""

import os

import pytest

from demo.cluster import wait_for
from gitmd.slurm import client
from gitmd.slurm.client import Client
from gitmd.slurm.records import SlurmError


@pytest.fixture(params=["squeue", "pyslurm"])
def source(request, monkeypatch):
    if request.param == "squeue":
        monkeypatch.setattr(client, "pyslurm_folder", lambda: None)
    elif not client.pyslurm_folder():
        pytest.skip("pyslurm is not installed")
    return request.param


def test_slurm_gives_a_jobs_facts(cluster, source):
    account = "vision|" + "long" * 20
    options = ("--parsable", "--hold", f"--account={account}", "--time=1-02:03:00", "-N2", "--wrap=true")
    job_id = cluster.run("sbatch", *options).stdout.strip()
    slurm = Client(cluster.environment | {"SQUEUE_USERS": "nobody", "SLURM_TIME_FORMAT": "relative"})
    [job] = slurm.jobs([job_id, "999999"])
    assert (job.id, job.uid, job.account, job.partition, job.qos) == (job_id, os.getuid(), account, "main", None)
    assert (job.nodes, job.time_limit_s, job.used_s, job.source) == (2, 93_780, 0, source)
    assert (job.state, job.is_preempted) == ("PENDING", False)
    assert slurm.jobs(["999999"]) == []


def test_each_element_of_an_array_has_its_own_steps_limit(cluster, source, tmp_path):
    script = "srun --time=$((SLURM_ARRAY_TASK_ID + 7)) sh -c 'touch $SLURM_ARRAY_TASK_ID; exec sleep 100'"
    options = ("--parsable", "--array=0-1", "--time=30", f"--wrap={script}")
    array = cluster.run("sbatch", *options, cwd=tmp_path).stdout.strip()
    wait_for(lambda: all((tmp_path / name).exists() for name in "01"), "both steps")
    slurm, limits = Client(cluster.environment), {}
    for part in slurm.parts(array):
        [job] = slurm.jobs([part.id])
        step = slurm.step(job, "0")
        assert (job.time_limit_s, job.source) == (1800, source) and 0 <= step.used_s < step.time_limit_s
        limits[job.name] = step.time_limit_s
    assert limits == {f"{array}_0": 420, f"{array}_1": 480}
    with pytest.raises(SlurmError):
        slurm.step(job, "5")


def test_a_pyslurm_of_another_release_gives_way_to_the_commands(cluster, tmp_path, monkeypatch):
    (tmp_path / "pyslurm.py").write_text("raise ImportError('libslurm.so.1: no such file')")
    monkeypatch.setattr(client, "pyslurm_folder", lambda: str(tmp_path))
    job_id = cluster.run("sbatch", "--parsable", "--hold", "--wrap=true").stdout.strip()
    slurm = Client(cluster.environment)
    assert [job.source for job in slurm.jobs([job_id])] == ["squeue"] and "libslurm.so.1" in slurm.pyslurm_failure()
