"""The whole chain through real srun on a real GPU, with gitmd and the job as two unprivileged users."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from demo.cluster import gpu_files, wait_for
from gitmd.job.protocol import wire
from tests import staged_install

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(os.getuid() != 0, reason="only root can act as other users")]

SRUN = ("srun", "--gres=gpu:1", "-c4")
POLICY = """version: 1
trial: {command: ./launches 300, work: 'items=(\\d+)', seconds: 'seconds=([\\d.]+)'}
knobs: [{env: FUSE, values: [100]}]
levers: {allow: []}
"""


def test_a_job_is_traced_sampled_tuned_and_replayed_and_only_its_user_sees_that(public):
    (folder := public / "gpu-users").mkdir(0o755)
    source, cuda = Path(__file__).with_name("collector_programs") / "fuse.cu", Path(shutil.which("nvcc")).resolve()
    with (
        subprocess.Popen(["nvcc", "-arch=native", source, "-o", folder / "launches"]) as compiler,
        staged_install.site(folder, {"measure_peaks": "false"}, gpus=gpu_files()) as (daemon, user, other, _),
    ):
        assert compiler.wait() == 0
        refusal = other.run("gitm", "ledger", "confirm", "x", status=1).stderr
        assert "only root" in refusal, "this kernel's SO_PEERCRED does not tell gitmd who calls"
        shutil.copyfile(folder / "launches", user.folder / "launches")
        (user.folder / "launches").chmod(0o755)
        user.env.setdefault("CUDA_HOME", str(cuda.parents[1]))

        process = user.start(*SRUN, "--gitm=profile", "./launches")  # until its input ends
        try:
            wait_for(lambda: list((daemon.state / "spool").glob("*/trace-*")) or process.poll() is not None, "a trace")
            [trace] = (daemon.state / "spool").glob("*/trace-*")
            assert trace.stat().st_uid == user.popen["user"] != daemon.state.stat().st_uid != 0
            assert "Permission denied" in other.run("ls", trace.parents[1], status=2).stderr
            if not trace.parent.stat().st_mode & 0o007:  # else the file system has no ACLs, and the name is the guard
                assert "Permission denied" in other.run("cat", trace, status=1).stderr
            wait_for(lambda: wire.call(str(daemon.socket), "runs")[0]["profile_source"], "the diagnosis")
        finally:
            err = process.communicate(timeout=20)[1]
        assert process.returncode == 0, err
        [run] = user.json("report")
        assert (run["uid"], run["profile_source"], run["context"]["gpus"]) == (user.popen["user"], "window", 1), err
        assert run["profile"]["kernels"] > 1000
        [usage] = run["telemetry"].values()
        assert usage["mean_busy_percent"] > 0

        user.write("policy.yaml", POLICY)
        tuned = user.run(*SRUN, "--gitm-policy=policy.yaml", "./launches", "300")
        assert "FUSE=100: kept" in tuned.stderr and "applied FUSE=100" in tuned.stderr, tuned.stderr
        assert other.json("ledger", "runs") == []
