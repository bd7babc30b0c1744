import json

import pytest

from benchmarks.gate import listed
from gitmd.diagnosis.result import Diagnosis
from gitmd.gate.evidence import Evidence
from gitmd.policy.agent import Agent
from gitmd.policy.document import DocumentError, parse
from gitmd.policy.model import DEFAULT, Policy
from gitmd.tuning.agent import options, propose
from gitmd.tuning.chat import ChatError
from gitmd.tuning.search import Space
from tests.tuning.endpoint import completion, endpoint
from tests.tuning.test_rounds import product, run, steps

ALLOW = [{"env": "A", "values": ["1", "2"]}, {"env": "B", "range": [1, 3]}]


def ask(url, earlier=(), profile=None, asked=None, **keys):
    agent = Agent(url=url, model="small", allow=ALLOW, **keys)
    changes = propose(agent, options(agent, DEFAULT, ()), asked, "host-bound", profile, earlier, 0.02)
    return [each.settings for each in changes]


def test_only_three_allowed_and_untried_settings_are_taken_from_an_answer():
    tried = Evidence(candidate={"levers": ["A"], "settings": {"A": "1"}}, stage="screen", refusal=("oom", ""))
    settings = ["LD_PRELOAD=x", "A=1", "A=3", "B=2 ", "B=3", "B=3", "A=2", "B=1", "B=2"]
    with endpoint(completion(f"Try these:\n```json\n{json.dumps({'settings': settings})}\n```")) as (url, requests):
        assert ask(url, [tried]) == [{"B": "3"}, {"A": "2"}, {"B": "1"}]
    told = json.loads(json.loads(requests[0]["body"])["messages"][1]["content"])
    assert told["verdicts"] == [{"tried": ["A=1"], "verdict": "oom"}] and "A=1" not in told["may_be_tried"]


def test_the_prompt_the_schema_and_the_picks_hold_only_what_the_trial_asked_for():
    with endpoint(completion('{"settings": ["B=1", "A=2", "HUSH=1"]}')) as (url, requests):
        assert ask(url, asked={"A", "HUSH"}) == [{"A": "2"}]
        assert ask(url, asked={"HUSH"}) == []
    [request] = requests
    settings = json.loads(request["body"])["response_format"]["json_schema"]["schema"]["properties"]["settings"]
    assert (settings["items"]["enum"], settings["minItems"], settings["maxItems"]) == (["A=1", "A=2"], 2, 2)
    assert "B=" not in request["body"] and "HUSH" not in request["body"]


def test_no_proxy_is_used_and_a_closed_port_is_named(monkeypatch):
    with endpoint(completion('{"settings": ["A=1"]}')) as (proxy, requests):
        with endpoint() as (closed, _):
            monkeypatch.setenv("http_proxy", proxy.removesuffix("/v1"))
            monkeypatch.setenv("no_proxy", "")
        with pytest.raises(ChatError, match="cannot be reached"):
            ask(closed)
    assert not requests


def test_the_model_sees_nothing_of_the_users(tmp_path):
    candidate = {"levers": ["--HUSH", "malloc"], "settings": {"--HUSH": "HUSH", "MALLOC_TRIM_THRESHOLD_": "/HUSH"}}
    earlier = [Evidence(candidate=candidate, stage="screen", refusal=("rolled-back", "HUSH.json differs"))]
    profile = Diagnosis("host-bound", "HUSH_kernel waits", causes={"host": 3, "compute": 1})
    (tmp_path / "key").write_text("sesame\n")
    with endpoint(completion('{"settings": ["A=1"]}')) as (url, requests):
        ask(url, earlier, profile, api_key_file=str(tmp_path / "key"))
    [request] = requests
    assert (request["path"], request["key"]) == ("/v1/chat/completions", "Bearer sesame")
    assert "HUSH" not in request["body"]
    assert all(word in request["body"] for word in ("host-bound", "0.75", "malloc", "rolled-back"))


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((500, b""), "status 500"),
        ((307, b""), "status 307"),
        ((200, b"<html>"), "not a chat completion"),
        (completion(None), "not a chat completion"),
        (completion("x" * 70_000), "over 65536 bytes"),
        (completion("Buy a faster GPU."), "proposed nothing"),
        (None, "did not answer in 0.2 s"),
    ],
)
def test_a_bad_answer_is_named_and_gives_nothing(reply, cause):
    with endpoint(reply) as (url, requests), pytest.raises(ChatError, match=cause):
        ask(url, timeout="30s" if reply else "0.2s")
    assert len(requests) <= 1


def test_what_the_user_has_decided_is_not_offered():
    names = ("A", "MALLOC_TRIM_THRESHOLD_", "CUPY_TF32")
    agent = Agent(url="http://model.invalid", model="small", allow=[{"env": name, "values": ["1"]} for name in names])

    def offered(user_set=(), **keys):
        return [each.levers[0] for each in options(agent, Policy(version=1, **keys), user_set).values()]

    assert offered(numerics="tolerant") == list(names)
    assert offered(["A"]) == offered(knobs=[{"env": "A", "values": ["2"]}]) == [names[1]]
    assert offered(["GLIBC_TUNABLES"]) == offered(levers={"deny": ["malloc"]}) == ["A"]
    assert offered(levers={"allow": ["malloc"]}) == offered(levers={"deny": ["agent"]}) == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"url": "file:///model"}, "expected http"),
        ({"url": "https://me:secret@model.invalid"}, "no password"),
        ({"url": "http://model.invalid:99999"}, "expected http"),
        ({"rounds": 9}, "less than or equal to 8"),
        ({"timeout": "1h"}, "less than or equal to 300"),
        ({"allow": [{"arg": "-n", "values": [1]}]}, "not arguments"),
        ({"allow": [{"env": "SLURM_X", "values": [1]}]}, "belongs to Slurm"),
        ({"allow": [{"env": name, "range": [0, 999]} for name in "AB"]}, "258 values in all, and may have 256"),
    ],
)
def test_a_bad_configuration_is_named(change, cause):
    text = json.dumps({"url": "http://model.invalid", "model": "small", "allow": ALLOW} | change)
    with pytest.raises(DocumentError, match=cause) as error:
        parse(text.encode(), "site.yaml", Agent)
    assert "secret" not in str(error.value)


def test_proposals_pass_the_gate_last_and_each_round_builds_on_the_winner():
    asked = []

    def advise(bottleneck, number):
        asked.append(number)
        return [change for change, _ in listed({1: "SB", 2: "C"}.get(number, ""))]

    space, speedup = Space(lambda _: listed("A"), advise=advise), product(A=0.3, S=0.3, B=2, C=2)
    winner, stored = run(space, speedup)
    screened = [step[:2] for step in steps(stored) if step[2] == "screen"]
    assert screened == [("A", ""), ("S", ""), ("B", ""), ("BC", "B")]
    assert (winner.candidate.levers, asked) == (("B", "C"), [1, 2, 3])
    assert run(space, speedup, stored) == (winner, []) and asked[3:] == [3]
