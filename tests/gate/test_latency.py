"""Rule 6: limits, the baseline's own variation in text, and a sweep that stops at its budget."""

import random

import pytest

from gitmd.gate.completions import Completions
from gitmd.gate.evidence import Candidate, Evidence, Refused, Sample, Served
from gitmd.gate.latency import delay
from gitmd.gate.verdict import assess
from gitmd.policy import document
from gitmd.policy.model import Policy
from tests.support import TRIAL, verdicts

BATCHES = """size=${2:-1}; echo same > out.txt
echo items=640 seconds=$((640 / size + 64)); echo took_ms=1; echo took_ms=$((1000 + 100 * size))"""


@pytest.mark.parametrize("source", ["batch: --size", r"pattern: 'took_ms=(\d+)', unit: ms"])
def test_a_batch_sweep_stops_at_its_latency_budget(user, source):
    user.write("job.sh", BATCHES)
    user.policy("knobs: [{arg: --size, values: [4, 16, 64]}]", f"latency: {{max: 2s, {source}}}", knob=())
    result = user.tune("sh", "job.sh")
    assert verdicts(result) == {"4": "kept", "16": "rolled-back", "64": "skipped"}
    reasons = {each["settings"]["--size"]: each["reason"] for each in result["candidates"]}
    assert reasons["16"].startswith("6.77x, but latency 2600 ms, over the limit of 2000 ms")
    assert reasons["64"] == "the sweep stops at --size 16, which broke the latency budget"
    assert result["kept"]["timings"]["candidate"]["latency_s"] == pytest.approx(1.4)
    assert "seconds=224" in user.run("gitm", "run", "--policy", "policy.yaml", "sh", "job.sh").stdout


def test_a_proof_made_with_no_latency_budget_is_not_replayed_under_one(user):
    user.policy(knob=(), levers="[malloc]")
    assert user.tune("python", "job.py", "--likes-malloc")["kept"]
    user.policy("latency: {max: 1s, pattern: 'seconds=(.*) ', unit: s}", knob=(), levers="[malloc]")
    done = user.run("gitm", "run", "--mode=replay", "--policy", "policy.yaml", "python", "job.py", "--likes-malloc")
    assert "malloc not replayed: proved under another policy" in done.stderr


def confirmed(slow_by_run, start_s=1.0):
    def sample(seconds, slow, start_s):
        served = Served(requests=100, met=100 - slow, span_s=seconds, start_s=start_s, tokens_per_s=1)
        limit = delay("time per token", [2] * slow + [0.5] * (100 - slow), 99, 1)
        return Sample(seconds=seconds, wall_s=100, served=served, delays=(limit,))

    pairs = tuple((sample(20, 0, 1), sample(10, slow, start_s)) for slow in slow_by_run)
    return Evidence(candidate=Candidate(), stage="confirm", pairs=pairs)


def test_a_percentile_is_of_all_the_requests_of_a_measurement():
    assert assess(confirmed([4, 0, 0, 0]), 0.02).verdict == "kept"
    assert assess(confirmed([2, 1, 1, 1]), 0.02).verdict == "rolled-back"


def test_a_slower_start_is_set_against_the_servers_life_and_not_the_loads():
    assert assess(confirmed([0] * 4, start_s=90), 0.02).verdict == "kept"
    assert assess(confirmed([0] * 4, start_s=90), 0.02, job_s=120).verdict == "not-faster"


def texts(rng, share):
    return ["a" * (cut := rng.randrange(100) if rng.random() < share else 100) + "b" * (100 - cut) for _ in range(200)]


def test_text_may_differ_as_much_as_the_baselines_own_and_no_more():
    rng = random.Random(0)
    steady, unsteady, consenting = (Completions(texts(rng, 0), consented) for consented in (0, 0, 0.05))
    for _ in range(2):
        assert steady.hold(texts(rng, 0), True) and not unsteady.hold(texts(rng, 0.2), True)
    assert not any(unsteady.hold(texts(rng, 0.2), False) for _ in range(30))
    assert not consenting.hold(texts(rng, 0.03), False)
    for reference, other in ((steady, ["a" * 99 + "b", *texts(rng, 0)[1:]]), (unsteady, texts(rng, 0.5))):
        with pytest.raises(Refused, match="greedy completions differ") as refused:
            reference.hold(other, False)
        assert refused.value.verdict == "rolled-back"
    with pytest.raises(Refused, match="too much to verify"):
        unsteady.hold(["z"] * 200, True)
    with pytest.raises(Refused, match="no text"):
        Completions(["", " "], 0)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("serving: {}", "needs a limit"),
        ("serving: {requests: 99, ttft: {p99: 1s}}", "a p99 needs at least 100 requests, not 99"),
        ("serving: {tpot: {p95: 50}}", "write it like 50ms"),
        ("serving: {tpot: {p95: 2s, p99: 1s}}", "cannot be above"),
        ("serving: {tpot: {p90: 2s}}", "unknown key 'p90'"),
        ("serving: {rate: 5, tpot: {p95: 2s}}", "needs a limit on 'ttft'"),
        ("serving: {output_tokens: 1, tpot: {p95: 2s}}", "at least 2 output_tokens"),
        (f"serving: {{ttft: {{p95: 2s}}}}\n{TRIAL}", "leave out trial.work"),
        ("serving: {ttft: {p95: 2s}}\noutputs: [log.txt]", "completions.jsonl"),
        ("latency: {max: 1s}", "needs a 'pattern'"),
        ("latency: {max: 1s, pattern: '(.*)'}", "go together"),
        ("latency: {max: 1s, pattern: 'a', unit: s}", "exactly one group"),
        ("latency: {max: 1s, batch: -b}", "should be one of the knobs"),
        ("latency: {max: 1s, batch: -b}\nknobs: [{arg: -b, values: [1]}]", "trial.work and trial.seconds"),
    ],
)
def test_limits_that_cannot_be_measured_are_refused(text, cause):
    with pytest.raises(document.DocumentError, match=f"^p.yaml:2: .*{cause}"):
        document.parse(f"version: 1\n{text}".encode(), "p.yaml", Policy)
