"""What was revoked, quarantined or refuted does not come back by another way."""

import pytest

from benchmarks.year.population import CHANCES
from benchmarks.year.simulate import simulate
from gitmd.gate.evidence import Evidence
from gitmd.job.plan import Ending
from gitmd.job.searches import Searches
from gitmd.job.wire import WireError, run_id
from gitmd.ledger.records import Run, Search, Trial
from gitmd.ledger.store import Ledger
from tests.ledger.nodes import ME, POLICY, TWICE_AS_FAST, Member
from tests.support import policy_text

EDITED = POLICY + "min_gain: 3%\n"
FAST, FASTER = ({"levers": ["HOW"], "settings": {"HOW": how}} for how in ("fast", "faster"))


@pytest.fixture
def member(tmp_path):
    member = Member(tmp_path / "node")
    yield member
    member.node.stop()


def search(member, token, *candidates, **terms):
    """A whole search, in which each of these wins unless `terms` say otherwise."""
    Searches(member.node, ME, token).plan(False)
    for candidate in candidates:
        won = {"candidate": candidate, "stage": "confirm", "pairs": TWICE_AS_FAST, "identical": True}
        Searches(member.node, ME, token).trial(Evidence(**won | terms))
    Searches(member.node, ME, token).end(Ending(how="complete"))
    member.node.closer.close(run_id(token), 0)


def bar(member, kept, state):
    member.ask("revoke", id=kept.id) if state == "revoked" else member.run(status=1)


@pytest.mark.parametrize("state", ["revoked", "quarantined"])
def test_a_bar_outlasts_an_edit_of_the_policy_until_gitm_tune(member, state):
    bar(member, member.tune(), state)
    search(member, member.start(mode="on", policy=EDITED)[0], FAST)
    assert member.run(policy=EDITED).settings == {}
    search(member, member.start("tune", "tune", EDITED)[0], FAST)
    assert member.run(policy=EDITED).settings == {"HOW": "fast"}


def test_a_revocation_falls_on_the_same_settings_under_another_policy(member):
    first = member.tune()
    search(member, member.start(mode="on", policy=EDITED)[0], FAST)
    assert len(member.ask("revoke", id=first.id)) == 2
    assert member.run(policy=EDITED).settings == {}


@pytest.mark.parametrize("state", ["revoked", "quarantined"])
@pytest.mark.parametrize("found", [(), (FASTER,)])
def test_gitm_tune_lifts_a_bar_only_from_what_it_proves(member, state, found):
    bar(member, kept := member.tune(), state)
    search(member, member.start("tune", "tune")[0], *found)
    assert member.run().settings == ({"HOW": "faster"} if found else {})
    member.ledger.add(Search(**member.ledger.latest(Search, id=kept.search).model_dump(exclude={"id", "started"})))
    search(member, member.start(mode="on")[0], FAST)  # as after drift
    assert member.run().settings == {}


def test_a_search_screens_nothing_more_on_a_winner_that_is_barred(member):
    token, run = member.start(mode="on")
    Searches(member.node, ME, token).plan(False)
    Searches(member.node, ME, token).trial(Evidence(candidate=FAST, stage="confirm", pairs=TWICE_AS_FAST))
    member.ask("revoke", id=run.shape)
    with pytest.raises(WireError, match="barred"):
        Searches(member.node, ME, token).trial(Evidence(candidate=FASTER, against=FAST, stage="screen"))


def test_what_holds_at_any_layout_is_not_replayed_at_one_whose_own_search_refused_it(member):
    policy = policy_text(knob=(), levers="[malloc]", trial="trial: {network: true}")
    malloc = {"levers": ["malloc"], "settings": {"MALLOC_TRIM_THRESHOLD_": "1"}}

    def start(token, mode, tasks):
        request = {"token": token * 32, "door": "step", "stage": "launcher", "mode": mode, "ballot": "open"}
        request |= {"policy": policy.encode().hex(), "arg": "./job", "cpus": "1"}
        facts = {"readable": ["1"], "private": ["1"], "env": [f"WORLD_SIZE={tasks}"]}
        member.node.start(ME, {key: [value] for key, value in request.items()}, lambda **_: facts)
        run = member.ledger.latest(Run, id=run_id(token * 32))
        assert run.context.tasks == tasks
        return run

    start("a", "on", 2)
    search(member, "a" * 32, malloc)
    assert start("b", "replay", 4).settings
    start("c", "on", 4)
    search(member, "c" * 32, malloc, refusal=("rolled-back", "differs"))
    assert not start("d", "replay", 4).settings
    assert start("e", "replay", 2).settings


def test_a_search_that_finds_revoked_settings_again_ends_there_and_says_why(tmp_path, monkeypatch):
    for event, chance in {"script": 0.5, "revoke": 0.5}.items():
        monkeypatch.setitem(CHANCES, event, chance)
    assert not simulate(tmp_path, shapes=4, seed=0)["counts"]["replays_of_revoked_settings_proved_anew"]
    ledger = Ledger(f"sqlite:///{tmp_path}/ledger.db")
    ended = [each for each in ledger.find(Search) if "won again, but stays revoked" in (each.note or "")]
    assert ended and all(each.complete for each in ended)
    assert {ledger.latest(Trial, search=each.id).verdict for each in ended} == {"kept"}
