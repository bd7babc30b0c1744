from dataclasses import replace

import pytest

from gitmd.telemetry.allocation import allocated, of_step
from gitmd.telemetry.devices import Gpu

CARDS = [Gpu(f"GPU-{digit * 8}", index, "H100", "1") for index, digit in enumerate("abcd")]
SLICES = tuple(Gpu(f"MIG-{digit * 8}", 0, "H100 MIG 1g", "1", share=1 / 7, is_shared=True) for digit in "12")
SPLIT = [replace(CARDS[0], slices=SLICES), CARDS[1]]
MIXED = [replace(CARDS[0], model="T4"), CARDS[1]]
AMD = [Gpu(f"u{index}", hip, "MI300X", "1", vendor="amd", alias=f"GPU-{index}f") for index, hip in enumerate((2, 0, 1))]


@pytest.mark.parametrize(
    ("gpus", "variables", "expected"),
    [
        (CARDS, "SLURM_STEP_GPUS=2,3 CUDA_VISIBLE_DEVICES=0,1", "GPU-cccccccc GPU-dddddddd"),
        (CARDS[3:], "SLURM_STEP_GPUS=3 CUDA_VISIBLE_DEVICES=0", "GPU-dddddddd"),  # seen from inside the cgroup
        (CARDS, "SLURM_JOB_GPUS=", ""),
        (CARDS, "CUDA_VISIBLE_DEVICES=GPU-cc,0", "GPU-cccccccc GPU-aaaaaaaa"),
        (CARDS, "CUDA_VISIBLE_DEVICES=1,-1,2", "GPU-bbbbbbbb"),
        (CARDS, "CUDA_VISIBLE_DEVICES=GPU-", ""),
        (CARDS, "CUDA_VISIBLE_DEVICES=" + "9" * 5000, ""),
        (SPLIT, "SLURM_STEP_GPUS=1 CUDA_VISIBLE_DEVICES=MIG-22222222", "MIG-22222222"),
        (SPLIT, "SLURM_STEP_GPUS=2 CUDA_VISIBLE_DEVICES=0", "GPU-bbbbbbbb"),
        (SPLIT, "CUDA_VISIBLE_DEVICES=MIG-33333333", "?"),
        (MIXED, "CUDA_VISIBLE_DEVICES=0", "?"),
        (MIXED, "CUDA_VISIBLE_DEVICES=0 CUDA_DEVICE_ORDER=PCI_BUS_ID", "GPU-aaaaaaaa"),
        (AMD, "ROCR_VISIBLE_DEVICES=0", "u1"),
        (AMD, "ROCR_VISIBLE_DEVICES=1,2 HIP_VISIBLE_DEVICES=1 CUDA_VISIBLE_DEVICES=0", "u0"),
        (AMD, "ROCR_VISIBLE_DEVICES=GPU-2f", "u2"),
        (AMD, "SLURM_STEP_GPUS=2 ROCR_VISIBLE_DEVICES=0", "u2"),
        (CARDS, "SLURMD_NODENAME=n1", ""),
        (CARDS, "SLURMD_NODENAME=n1 CUDA_VISIBLE_DEVICES=1", "GPU-bbbbbbbb"),  # Slurm does not manage them
        (CARDS[:1], "SLURM_JOB_ID=7", "GPU-aaaaaaaa"),  # salloc's shell, on a login node
        (CARDS, "SLURMD_NODENAME=n1 SLURM_STEP_GPUS=1", ""),  # inherited by a script that has none
        (CARDS, "SLURMD_NODENAME=n1 SLURM_STEP_ID=4294967290 SLURM_JOB_GPUS=1 SLURM_GPUS_ON_NODE=1", "GPU-bbbbbbbb"),
        ([], "CUDA_VISIBLE_DEVICES=MIG-33333333", ""),
    ],
)
def test_a_jobs_gpus(gpus, variables, expected):
    environment = dict(word.split("=") for word in variables.split())
    assert " ".join(gpu.uuid or "?" for gpu in allocated(gpus, environment)) == expected


@pytest.mark.parametrize(
    ("name", "value", "model", "share"),
    [
        ("SLURM_SHARDS_ON_NODE", "2", "H100 (2 shards)", 0),
        ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "25", "H100 (MPS 25%)", 0.25),
        ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "secret", "H100", 1),
    ],
)
def test_a_share_is_named(name, value, model, share):
    [gpu] = allocated(CARDS, {name: value, "SLURM_STEP_GPUS": "1"})
    assert (gpu.model, gpu.share) == (model, share)


@pytest.mark.parametrize(("gpus", "own"), [(CARDS, "0"), (SPLIT, "MIG-11111111")])
def test_a_step_has_the_gpus_of_all_its_bound_tasks(gpus, own):
    task = {"SLURM_STEP_GPUS": "0", "CUDA_VISIBLE_DEVICES": own, "SLURM_GITM_STEP_GPUS": "0,1"}
    assert of_step(gpus, task) == list(gpus[0].slices or gpus[:2]) and allocated(gpus, task) == of_step(gpus, task)[:1]
