"""Graphs in real PyTorch, with a stand-in for the card here, and on the GPU under `make test-gpu`."""

import contextlib
import inspect
import json
import operator
import warnings
from types import SimpleNamespace

import pytest
import torch

from gitmd.injob.gate import patch
from gitmd.injob.graphs import builder, capture_pool
from tests.injob.runtime import COUNTED, DEVICES, PROGRAMS, on_the_cpu, sees_the_same, shown, verdicts

REASONS = {
    "counts_its_calls": "changes its own state",
    "appends_to_a_list": "changes its own state",
    "draws_on_the_host": "Random.random",
    "holds_a_library_as_a_value": "global random numbers",
    "reads_values_back": "Tensor.item",
    "prints_and_warns": "print",
    "takes_a_cache_or_changes_its_input": "passes a Cache",
    "has_hooks_on_its_weights_and_freezes_some": "has hooks on its weights",
    "has_an_output_that_gets_no_gradient": "get no gradient",
    "is_differentiated_twice": "is differentiated twice",
    "returns_features_and_later_wants_their_gradient": "another of its outputs",
    "gets_a_second_loss_or_a_second_pass_late": "several outputs",
    "writes_behind_autograds_back": "changed before its backward pass",
}
NEVER = {"has_hooks_on_its_weights_and_freezes_some", "is_differentiated_twice"}
WHOLE = (
    *("outputs_kept_across_calls", "three_shapes_and_odd_inputs", "returns_a_cache_object", "empties_the_cache"),
    *("two_forwards_before_one_backward", "shares_weights_and_inputs_with_the_outside"),
    *("returns_a_loss_and_later_gets_other_gradients", "weights_replaced_or_changed_in_place"),
    *("adds_two_weights_and_clips", "uses_an_input_thrice_under_autocast", "gathers_and_is_told_its_sizes"),
)
CONVOLUTIONS = """
import sys, torch
from torch import nn
torch.manual_seed(0)
exec(sys.argv[2])
layers = [each for _ in range(4) for each in (nn.Conv2d(8, 8, 3, padding=1), nn.ReLU())]
model = nn.Sequential(*layers, nn.Flatten(2), nn.Linear(256, 64)).to(sys.argv[1])
x = torch.randn(4, 8, 16, 16, device=sys.argv[1])
with torch.no_grad():
    first, *_, last = [model(x) for _ in range(8)]
assert (first.dtype, first.stride()) == (last.dtype, last.stride()) and not torch.is_autocast_enabled(sys.argv[1])
print(float((first - last).norm() / first.norm()), torch.backends.cuda.matmul.fp32_precision)
"""
ATTENDS = """
import sys, torch
from torch import nn
torch.manual_seed(0)
exec(sys.argv[2])
class Attends(nn.Linear):
    def forward(self, x):
        for _ in range(4):
            x = x + nn.functional.scaled_dot_product_attention(super().forward(x), x.cos(), x)
        return x
model, x = Attends(64, 64).to(sys.argv[1]).bfloat16(), torch.randn(1, 4, 512, 64, device=sys.argv[1]).bfloat16()
with torch.no_grad():
    first, order = model(x).float(), torch._C._get_sdp_priority_order()
    *_, last = [model(x) for _ in range(8)]
assert torch._C._get_sdp_priority_order() == order
print(float((first - last).norm() / first.norm()))
"""


def counted(user):
    return json.loads((user.folder / "counted.json").read_text())


@pytest.mark.parametrize("device", DEVICES)
def test_programs_meant_to_fool_it_see_the_same(user, spool, ordered, device):
    out = sees_the_same(user, ordered("use.graphs"), PROGRAMS / "graphs.py", device, runner=[COUNTED])
    replays, reasons = counted(user).values()
    assert {line.split()[0] for line in out.splitlines()} - replays.keys() == NEVER
    assert [case for case, reason in REASONS.items() if reason not in str(reasons[case])] == [], reasons
    assert replays["empties_the_cache_at_every_step"] < 12  # each is a check of a graph made in vain
    assert not reasons.keys() & set(WHOLE), reasons
    assert (shown(spool), verdicts(spool)) == ({"graphs"}, [])


@on_the_cpu
def test_the_guards_let_a_stock_librarys_models_through(user, ordered):
    sees_the_same(user, ordered("use.graphs"), PROGRAMS / "stock_models.py", runner=[COUNTED])
    replays, reasons = counted(user).values()
    assert replays.keys() == {"embeds", "classifies", "generates"}
    assert "embeds" not in reasons
    assert reasons["generates"][0] == "passes a DynamicCache"


@pytest.mark.gpu
def test_a_job_that_later_fills_the_card_gets_the_graphs_memory_back(user, ordered):
    plain = user.run("python", PROGRAMS / "full_card.py")
    assert user.run("python", COUNTED, PROGRAMS / "full_card.py", env=ordered("use.graphs")).stdout == plain.stdout
    assert counted(user)["replays"]["all"] >= 8


@pytest.mark.gpu
def test_a_failed_capture_leaves_the_job_healthy(user):
    done = user.run("python", PROGRAMS / "failed_capture.py")
    assert done.stdout.splitlines() == ["failed", "failed", "True True", "True True True", "True False"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("tolerance", "setting", "on", "verdict"),
    [
        (0.05, "", {"bf16", "channels-last"}, None),
        (1e-9, "", None, "rolled-back"),
        (0.05, "torch.backends.cuda.matmul.allow_tf32 = False; torch.backends.cudnn.deterministic = True", set(), None),
    ],
)
def test_variants_keep_to_the_tolerance_and_to_the_programs_settings(
    user, spool, ordered, device, tolerance, setting, on, verdict
):
    env = ordered("use.bf16", *["use.channels-last"] * (on is not None), tolerance=tolerance)
    moved, precision = user.run(
        "python", COUNTED, user.write("job.py", CONVOLUTIONS), device, setting, env=env
    ).stdout.split()
    assert shown(spool) == (on or set())
    assert 0 < float(moved) < tolerance if on else float(moved) == 0
    assert precision == ("ieee" if setting else "none")
    assert [each["refusal"][0] for each in verdicts(spool)] == [verdict] * bool(verdict)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("setting", "on"), [("", {"attention"}), ("torch.backends.cudnn.deterministic = True", set())])
def test_another_attention_kernel_is_used_unseen_unless_the_program_forbids(user, spool, ordered, device, setting, on):
    env = ordered("use.attention", tolerance=0.05)
    moved = float(user.run("python", COUNTED, user.write("job.py", ATTENDS), device, setting, env=env).stdout)
    assert (shown(spool), verdicts(spool)) == (on, [])
    assert 0 < moved < 0.05 if on and device == "cuda" else moved == 0  # a CPU has one such kernel


@pytest.mark.parametrize("device", DEVICES)
def test_only_what_is_attention_is_fused(user, spool, ordered, device):
    env = ordered("use.fused-attention", "use.staging", tolerance=1e-4)
    moved = json.loads(user.run("python", COUNTED, PROGRAMS / "attention.py", device, env=env).stdout)
    fused = {"scaled_and_biased", "causal", "with_casts_and_returned_weights", "three_dimensions", "trained"}
    assert counted(user)["replays"].keys() == fused
    assert 0 < moved["scaled_and_biased"] <= max(moved.values()) < 1e-4
    assert (shown(spool), verdicts(spool)) == ({"fused-attention"}, [])


@pytest.mark.parametrize("device", DEVICES)
def test_ranks_train_to_the_same_bytes(user, spool, ordered, device):
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    plain = user.run("python", *torchrun, PROGRAMS / "ranks.py", device)
    under = user.run("python", *torchrun, COUNTED, PROGRAMS / "ranks.py", device, env=ordered("use.graphs"))
    assert sorted(under.stdout.split()) == sorted(plain.stdout.split())
    assert len(set(plain.stdout.split())) == 1
    assert counted(user)["replays"]["all"] > 10
    assert (shown(spool), verdicts(spool)) == ({"graphs"}, [])


def test_a_full_card_is_not_asked_at_every_call(monkeypatch):
    asked, clock = [], SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(builder, "time", clock)
    subject = builder.Planner([SimpleNamespace(lacks_memory=lambda: None)], list)
    subject.card = SimpleNamespace(total_bytes=1 << 30, has_room=lambda: asked.append(1) or len(asked) > 1)
    assert ([subject.has_room() for _ in range(3)], len(asked)) == ([False] * 3, 1)
    clock.monotonic = lambda: builder.FULL_S
    assert subject.has_room()


def test_the_hosts_waits_are_counted_and_not_shown(monkeypatch, recwarn):
    monkeypatch.setattr(capture_pool._C, "_cuda_set_sync_debug_mode", lambda mode: None, raising=False)
    found, filters = [], list(warnings.filters)
    with capture_pool.Card.never_waiting(None, found):
        for text in ("called a synchronizing CUDA operation", "the program's own"):
            warnings.warn(text, stacklevel=1)
    assert (found, [str(each.message) for each in recwarn]) == (["waits for the GPU"], ["the program's own"])
    assert warnings.filters == filters


def test_a_paused_lever_calls_every_hook_and_adds_no_frame():
    class Depth(torch.nn.Module):
        def forward(self, x):
            depths.append(len(inspect.stack(0)))
            return x * 2

    def calls(register=None):
        module, called = Depth(), []
        with register(module)(lambda *_: called.append(1)) if register else contextlib.nullcontext():
            module(torch.ones(1, requires_grad=True)).backward()
        return len(called)

    depths, kinds = [], ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook")
    registers = [operator.attrgetter(f"register_{kind}") for kind in kinds]
    registers += [lambda _, kind=kind: getattr(torch.nn.modules.module, f"register_module_{kind}") for kind in kinds]
    calls()
    (paused := patch.CallPatch(torch.nn.Module, "_call_impl", [], None)).is_paused = True
    paused.apply()
    try:
        calls()
        assert list(map(calls, registers)) == [1] * 8
    finally:
        paused.undo()
    assert depths[0] == depths[1]
