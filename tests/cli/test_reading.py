import json

from tests.support import ROOT


def test_every_listing_shows_the_search_and_leads_to_its_samples(user):
    user.policy('name: "week\\e[31mly"', knob=["crash", "fast"])
    user.run("gitm", "run", "--policy", "policy.yaml", "python", "job.py")
    [run], [shape], trials = (user.json("ledger", name) for name in ("runs", "shapes", "trials"))
    assert (run["job_id"], run["shape"], run["spool"]) == (None, shape["id"], None)
    assert [trial["verdict"] for trial in trials] == ["failed", "inconclusive", "kept"]

    def text(*arguments):
        return user.run("gitm", *arguments).stdout

    assert "HOW=fast" in text("ledger", "runs")
    assert "week?[31mly" in text("ledger", "shapes")
    assert "exited with status 7" in text("ledger", "trials")
    assert text("report") == text("report", run["id"])
    assert text("ledger", "show", run["id"]).startswith(text("report"))
    assert all(word in text("report") for word in ("bottleneck unknown", "applied HOW=fast", "HOW=crash"))
    text("report", "--html", "page.html")
    assert "exited with status 7" in (user.folder / "page.html").read_text()
    assert trials[0]["id"] in text("ledger", "show", shape["id"])
    assert f"{trials[-1]['evidence']['pairs'][3][1]['seconds']:.4f}" in text("ledger", "show", trials[-1]["id"])
    assert set(trials[-1]["timings"]["candidate"]) == {"median_s", "best_s", "spread_s"}
    assert user.json("ledger", "runs", "--shape", "' OR 1=1 --") == []


def test_doctor_passes_here_and_names_a_daemon_that_is_not_there(user):
    statuses = {check["name"]: check["status"] for check in user.json("doctor")}
    assert [statuses[name] for name in ("parts", "ledger", "sandbox")] == ["ok"] * 3
    assert "is gitmd running?" in user.run("gitm", "doctor", env={"GITM_SOCKET": "absent.sock"}, status=1).stdout


def test_the_shipped_schema_is_current(user):
    assert json.loads(user.run("gitm", "policy", "schema").stdout) == json.loads(
        (ROOT / "policies/schema.json").read_text()
    )
