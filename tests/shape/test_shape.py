import shlex
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gitmd.shape import identity, variables
from gitmd.shape.command import unwrap, with_arguments
from gitmd.shape.masking import Mask

HASHER = identity.Hasher(b"key")


def family(command, job="4711", uid=1000, name=None, **environment):
    mask = Mask({job})
    return HASHER.family(uid, name, variables.expand(unwrap(shlex.split(command)), environment, mask), mask).id


@pytest.mark.parametrize(
    ("this_week", "next_week"),
    [
        ("--seed 1 --out a.json", "--seed 22 --out b/c.json"),
        ("--data_seed=1 -o a.h5 --output_dir x", "--data_seed=2 -o b.h5 --output_dir y"),
        ("--data in/2026-12-25/x.h5", "--data in/2027-01-01/x.h5"),
        ("--tag run_20261225_093000", "--tag run_20270101_101500"),
        ("--date 20261225 --week 2026-W52", "--date 20270101 --week 2026-W53"),
        ("--config cfg_4711.yaml", "--config cfg_4902.yaml"),
        ("--master-addr gpu01 --master_port 29711", "--master-addr gpu17 --master_port 29902"),
        ("--dist-url tcp://gpu01:4711 --db 10.0.0.1", "--dist-url tcp://gpu02:1 --db 10.0.3.7"),
        ("seed=1 hydra.run.dir=a trainer.default_root_dir=x", "seed=2 hydra.run.dir=b trainer.default_root_dir=y"),
        ("--resume ck/100.pt", "--resume ck/200.pt"),
    ],
)
def test_next_weeks_job_matches(this_week, next_week):
    assert family(f"python train.py {this_week}") == family(f"python train.py {next_week}", job="4902")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("--batch-size 4711", "--batch-size 4902"),
        ("--events 20261225", "--events 20270101"),
        ("--num-seeds 1", "--num-seeds 5"),
        ("--output-size 256", "--output-size 512"),
        ("--out 256", "--out 512"),
        ("--dropout 0.1", "--dropout 0.2"),
        ("--transport tcp", "--transport ib"),
        ("--gpus-per-host 4", "--gpus-per-host 8"),
        ("--model net4711", "--model net4902"),
        ("--checkpoint small.pt", "--checkpoint large.pt"),
        ("--resume --fp16", "--resume --bf16"),
        ("--shift -1", "--shift -2"),
        ("a.yaml", "b.yaml"),
    ],
)
def test_another_job_does_not(one, other):
    assert family(f"python train.py {one}") != family(f"python train.py {other}", job="4902")


@pytest.mark.parametrize(
    ("start", "name"),
    [("python -mfit", "fit"), ("python -umvllm", "vllm"), ("python -cpass", "python"), ("bash -s --", "bash")],
)
def test_an_argument_is_not_taken_for_the_entry_point(start, name):
    argv = [*start.split(), "--token", "HUSH"]
    assert unwrap(argv).name == name
    assert with_arguments(argv, {"--size": "2"}) in (None, [*argv, "--size", "2"])


def test_user_policy_name_and_variables_in_a_shell_string_tell_jobs_apart():
    command = "bash -c 'python train.py --model ${MODEL} --id $SLURM_PROCID'"
    same = family(command, MODEL="a", SLURM_PROCID="0")
    assert same == family(command, MODEL="a", SLURM_PROCID="1")
    assert same not in {
        family(command, MODEL="b"),
        family(command, uid=1, MODEL="a"),
        family(command, name="x", MODEL="a"),
    }


@pytest.mark.parametrize(
    "launcher",
    [
        "/opt/venv/bin/python3.12 -u -X dev {}",
        "./{}",
        "/venv/bin/python /venv/bin/torchrun --nproc 2 {}",
        "env A=1 time python {}",
        "torchrun --standalone --nproc_per_node 8 {}",
        "python -m torch.distributed.run --nnodes=1 {}",
        "accelerate launch --multi_gpu --config_file a.yaml {}",
        "mpirun -np 4 --bind-to none -x A python {}",
        "conda run -n env python {}",
        "micromamba run --clean-env -n python3 python {}",
        "uv run --frozen --python python3.12 {}",
        "python -m accelerate.commands.launch --config_file ./a.yaml --same_network {}",
        "deepspeed --num_gpus 8 --no_local_rank {}",
        "mpirun --mca btl tcp -genv A b --oversubscribe {}",
        "taskset -c 0-3 nice -10 stdbuf -oL {}",
        "docker run --rm -it --gpus all python:3.12 python {}",
        "enroot start --rw -m /a:/b name python {}",
        "ch-run -w -b /a image -- python {}",
        "torchrun --a-switch-of-next-year {}",
        "timeout 2h numactl --cpunodebind=0 python {}",
        "apptainer exec --nv -B /data image.sif python {}",
        "bash -lc 'module load cuda && cd $HOME; A=1 python {} > log.$(date +%F) 2>&1; echo done'",
        "apptainer exec image.sif bash -o pipefail -c 'python {} | tee log'",
    ],
)
def test_launchers_are_unwrapped_and_knobs_go_inside(launcher):
    command = launcher.format("train.py --lr 0.1 --size=2")
    assert family(command) == family("python train.py --lr 0.1 --size=2")
    edited = unwrap(with_arguments(shlex.split(command), {"--lr": "a b", "--size": "3", "--new": "4", "k=": "5"}))
    assert edited.args == ("--lr", "a b", "--size=3", "--new", "4", "k=5")


def test_what_a_launcher_is_told_still_counts():
    def context(command):
        return Mask().arguments(unwrap(shlex.split(command)).wrapping)

    assert context("torchrun --nproc 2 --master_port 1 t.py") == context("torchrun --nproc 2 --master_port 2 t.py")
    assert context("torchrun --nproc 2 t.py") != context("torchrun --nproc 8 t.py")
    assert context("apptainer exec v1.sif ./a") != context("apptainer exec v2.sif ./a")
    assert context("sh -c './a < small'") != context("sh -c './a < large'")


@pytest.mark.parametrize(
    "script",
    [
        "for i in 1 2; do python t.py; done",
        "(python t.py)",
        "python t.py -- x",
        "sh -c 'python t.py'",
        "python t.py 'a",
    ],
)
def test_arguments_are_not_guessed_into_an_elaborate_shell_string(script):
    assert with_arguments(["bash", "-c", script], {"--size": "1"}) is None


WORDS = [
    "bash",
    "-c",
    "python",
    "-m",
    "env",
    "mpirun",
    "A=1",
    "t.py",
    "--",
    "",
    "a 'b",
    "x; y | z",
    "$(",
    "-",
    "\\",
    "#",
]


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=8), min_size=1, max_size=7))
def test_any_command_has_a_shape_and_keeps_its_program(argv):
    assert HASHER.family(0, None, unwrap(argv), Mask({"1"})).entry
    edited = with_arguments(argv, {"--size": "1"})
    assert edited is None or edited[0] == argv[0]


@pytest.mark.parametrize("argv", [["bash", "-" + "c" * 30_000 + "1", "x"], ["python", "a.py", *["f.jpg"] * 50_000]])
def test_a_long_command_takes_linear_time(argv):
    began = time.process_time()
    with_arguments(argv, {"--size": "2"})
    assert time.process_time() - began < 1
