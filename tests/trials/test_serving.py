"""Servers through `gitm tune`: the known server with planted settings, and one that this project did not write."""

import json
import signal

import pytest

from tests.capture.support import with_workers
from tests.loadgen import real
from tests.native.collector.conftest import include, standin  # noqa: F401
from tests.trials.served import SERVING, VLLM, found, install, tune

pytestmark = pytest.mark.timeout(900)
TOLERANT = "numerics: tolerant\nlevers: {deny: [server-fp8-cache, server-fp8-weights]}"


def test_only_the_setting_that_serves_more_of_the_same_within_the_limits_is_kept_and_replayed(user, card):
    user.env |= card.env
    prompts = "".join(json.dumps({"prompt": f"confidential {number}"}) + "\n" for number in range(20))
    policy = install(
        user, "model: {bytes: 1e6}", TOLERANT, serving=f"{SERVING}, prompts: {user.write('prompts.jsonl', prompts)}"
    )
    command = (*VLLM, "--max_num_seqs=64", "--api-key", "sesame-4711")
    result, said = tune(user, *command)
    expected = {
        "--max-num-seqs": ("skipped", "you set --max-num-seqs"),
        "--max-num-batched-tokens": ("rolled-back", "over the limit of 250 ms"),
        "--enable-chunked-prefill": ("failed", "4 of 20 requests did not finish (4 cut)"),
        "--async-scheduling": ("kept", "identical bytes"),
        "--num-scheduler-steps": ("invalid", "20 output tokens against the baseline's 40"),
        "--gpu-memory-utilization": ("oom", "at its start"),
        "--enable-prefix-caching": ("rolled-back", "20 of 20 greedy completions differ"),
    }
    assert {flag: each["verdict"] for flag, each in found(result).items()} == {f: v for f, (v, _) in expected.items()}
    for flag, (_, cause) in expected.items():
        assert cause in found(result)[flag]["reason"]
    kept, hasty = result["kept"], found(result)["--max-num-batched-tokens"]["timings"]
    baseline, candidate = kept["timings"]["baseline"], kept["timings"]["candidate"]
    assert baseline["goodput_rps"] <= 2 / 0.085 < candidate["goodput_rps"]  # two slots of 85 ms
    assert baseline["ttft_p95_s"] > candidate["ttft_p95_s"] >= 0.08 and "ttft_p99_s" not in candidate
    assert hasty["candidate"]["tpot_p95_s"] > 0.25
    assert baseline["bandwidth_utilization"] == pytest.approx(0.24)
    assert baseline["mbu"] == pytest.approx(1e6 / baseline["tpot_p50_s"] / 3.35e12, rel=0.5)
    shown = user.run("gitm", "ledger", "show", kept["id"]).stdout
    assert "pair 1, candidate: goodput" in shown and "within the limit of 250 ms" in shown
    assert "goodput" in user.run("gitm", "report").stdout
    assert "No available memory" in said and "sesame" not in said

    user.write("exit-1", "")
    for _ in range(2):  # how it ends when it is told to stop must not count against the setting
        server = user.start("gitm", "run", "--policy", policy, "--", *command)
        arguments = server.stdout.readline()
        server.send_signal(signal.SIGTERM)
        assert "(--async-scheduling): verified" in server.communicate()[1]
        assert arguments.endswith("sesame-4711 --async-scheduling\n")
        (user.folder / "exit-1").unlink(missing_ok=True)
    assert [(run["exit_status"], run["saved_gpu_s"]) for run in user.json("ledger", "runs")[1:]] == [(1, 0), (0, 0)]
    stored = b"".join(path.read_bytes() for path in (user.folder.parent / "home").rglob("*") if path.is_file())
    assert b"goodput" in stored
    assert not any(secret in stored for secret in (b"confidential", b"sesame", b" completion1", b"org/model"))


def test_goodput_cannot_rise_at_a_rate_that_the_baseline_keeps_up_with_and_only_the_load_is_traced(user, standin):  # noqa: F811
    knob = "knobs: [{arg: --slots, values: [9]}]"
    install(
        user, knob, "levers: {allow: []}", serving=f"{SERVING}, rate: 200, ttft: {{p95: 20s}}".replace("250ms", "9s")
    )
    result, _ = tune(user, *with_workers(standin), "--ttft=0")
    assert 0 < result["profile"]["kernels"] <= 20 * 2 * 6  # six for each token; the warm-up has as many again
    assert (result["kept"], found(result)["--slots"]["verdict"]) == (None, "skipped")
    assert "keeps up with 200 requests a second" in result["notes"][0]


def test_a_baseline_that_breaks_a_limit_is_named_and_no_excuse_and_the_users_check_sees_the_text(user):
    lines = ["knobs: [{arg: --salt, values: [other]}]", "levers: {allow: []}", "numerics: tolerant"]
    lines += ["outputs: [{path: completions.jsonl, command: grep -q completion.:...completion}]"]
    install(user, *lines, serving=f"{SERVING}, ttft: {{p95: 10ms}}")
    result, said = tune(user, *VLLM)
    [salted] = result["candidates"]
    assert "a setting is kept only if it meets every limit" in said
    assert salted["verdict"] == "rolled-back" and "the baseline has p95 time to first token" in salted["reason"]
    figures = salted["timings"]["candidate"]
    assert figures["goodput_rps"] == 0 and not {"bandwidth_utilization", "mbu"} & figures.keys()


@pytest.mark.parametrize(
    ("flag", "more", "cause"),
    [
        ("--no-such-flag", "", "the baseline: the server exited with status 2 at its start"),
        ("--salt=a", ", prompts: one.jsonl", "1 prompts for 20 requests"),
    ],
)
def test_a_baseline_that_proves_nothing_says_why(user, flag, more, cause):
    user.write("one.jsonl", '{"prompt": "a"}')
    install(user, serving=SERVING + more)
    result = user.tune(*VLLM, flag)
    assert result["kept"] is None and cause in result["notes"][0]


@pytest.mark.heavy
@pytest.mark.timeout(1900)
@pytest.mark.parametrize(
    ("knob", "verdicts"),
    [
        ("{arg: --dtype, values: [no-such-type]}", {"failed"}),
        ("{env: IDLE, values: [1]}", {"not-faster", "inconclusive"}),
    ],
    ids=["refused", "timed"],
)
def test_tuning_a_real_server_ends_in_verdicts(user, knob, verdicts):
    serving = "requests: 20, concurrency: 2, input_tokens: 2, output_tokens: 2, ttft: {p95: 100s}"
    install(
        user, f"knobs: [{knob}]", "budget: 30m", "min_gain: 50%", serving=f"{serving}, model: {real.model_folder()}"
    )
    result, said = tune(user, *real.command(), env=real.ENVIRONMENT)
    [candidate] = result["candidates"]
    assert result["complete"] and candidate["verdict"] in verdicts, said
    assert "(20 of 20 within the limits)" in said and "no server levers" in result["notes"][0]
