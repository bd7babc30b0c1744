import json

import click
from click.testing import CliRunner

from gitmd.cli.main import main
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


def test_no_help_cuts_a_summary_short():
    groups = [[name] for name, command in main.commands.items() if isinstance(command, click.Group)]
    for group in ([], *groups):
        listed = CliRunner().invoke(main, [*group, "--help"], terminal_width=78).stdout.partition("Commands:")[2]
        assert listed and "..." not in listed


def test_an_empty_answer_says_why(user):
    done = user.run("gitm", "run", "true", env={"PYTHONWARNINGS": "error"})
    assert "Warning" not in done.stderr
    assert "--gitm=tune" in user.run("gitm", "report").stdout
    assert "only finished runs on a GPU count" in user.run("gitm", "ledger", "savings").stderr
    assert "no matching runs" in user.run("gitm", "ledger", "runs", "--job=1").stderr
    assert [row["entry"] for row in user.json("ledger", "export") if row["table"] == "runs"] == ["true"]
    assert "is gitmd running?" in user.run("gitm", "report", env={"GITM_SOCKET": "absent.sock"}, status=1).stderr


def test_the_shipped_schema_is_current(user):
    assert json.loads(user.run("gitm", "policy", "schema").stdout) == json.loads(
        (ROOT / "policies/schema.json").read_text()
    )
