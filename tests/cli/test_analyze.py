import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from gitmd.cli.main import main
from tests.fixtures.build import copies, every, kernels, recorded, trace_file
from tests.support import ROOT
from tests.trace.samples import pytorch, pytorch_events, saved


@pytest.fixture
def gitm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("embed").write_bytes(recorded("embed"))
    Path("idle").write_bytes(trace_file())
    Path("notes").write_text("not a trace")

    def gitm(arguments, status=0):
        done = CliRunner().invoke(main, arguments.split(), catch_exceptions=False)
        assert done.exit_code == status, done.stderr
        return done

    return gitm


def test_the_screen(gitm):
    lines = gitm("analyze embed").stdout.splitlines()
    assert lines[0].startswith("bottleneck  launch-bound.")
    assert len(lines) <= 32
    assert max(map(len, lines)) <= 100


def test_the_public_figures_cover_the_whole_trace(gitm):
    start_up = copies([(0, 1000)]) + kernels([(500, 1500)], name=1)
    Path("made").write_bytes(trace_file(start_up, kernels(every(1000, 999, first_us=900_000))))
    found = json.loads(gitm("analyze made --json").stdout)
    figures = [found[key] for key in ("kernels", "span_ns", "busy_ns", "kernel_time_ns")]
    assert figures == [101, 999_999_000, 101_400_000, 100_900_000]
    assert found["serialized_concurrency"] == pytest.approx(100_900 / 101_400)
    assert sum(found["causes"].values()) == found["span_ns"]
    assert (found["bottleneck"], found["ceiling_speedup"]) == ("compute-bound", pytest.approx(1, abs=0.01))


def test_files_are_written_and_stdout_stays_json(gitm):
    Path("cut").write_bytes(recorded("embed")[:-1000])
    done = gitm("analyze cut --json --html page.html --perfetto out.json")
    assert "truncated" in json.loads(done.stdout)["warnings"][0]
    assert all(words in done.stderr for words in ("truncated", "wrote page.html", "wrote out.json"))
    assert "Launch-bound" in Path("page.html").read_text()
    assert json.loads(Path("out.json").read_text())["traceEvents"]


def test_no_gpu_work_is_unknown(gitm):
    found = json.loads(gitm("analyze idle --json --html page.html").stdout)
    assert [found[key] for key in ("bottleneck", "kernels", "span_ns", "ceiling_speedup")] == ["unknown", 0, None, None]
    assert "no GPU work" in gitm("analyze idle").stdout


def test_diff(gitm):
    found = json.loads(gitm("diff embed embed --json").stdout)
    assert (found["verdict"], found["speedup"], {row["time"]["change"] for row in found["rows"]}) == ("flat", 1, {0})
    Path("lidar").write_bytes(recorded("lidar"))
    Path("late").write_bytes(recorded("lidar-late"))
    assert gitm("diff lidar late").stdout.startswith("verdict     unequal work.")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("analyze", 2, "TRACE"),
        ("analyze absent", 2, "does not exist"),
        ("analyze notes --json", 1, "notes: not a trace"),
        ("analyze embed --html no/page.html", 2, "no such folder"),
        ("analyze embed --html .", 2, "is a directory"),
        ("analyze embed --perfetto embed", 2, "would be overwritten"),
        ("analyze embed --html /dev/full", 1, "No space left"),
        ("diff embed", 2, "'B'"),
        ("diff embed idle", 1, "idle: it holds no kernels"),
    ],
)
def test_the_cause_is_named(gitm, arguments, status, cause):
    done = gitm(arguments, status)
    assert (cause in done.stderr, done.stdout) == (True, "")


def test_help_imports_nothing_heavy():
    code = "import sys, gitmd.cli.main; print({'numpy', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_a_policys_model_gives_mfu(gitm, monkeypatch):
    monkeypatch.setenv("GITM_HOME", "home")
    card = [{"id": 0, "name": "NVIDIA A100-SXM4-80GB"}]
    saved(Path(), pytorch(list(pytorch_events(20)), deviceProperties=card))
    Path("model.yaml").write_text("version: 1\nmodel: {flops: 7.8e9}")
    found = json.loads(gitm("analyze trace --json --policy model.yaml").stdout)["roofline"]
    assert (found["mfu"]["value"], found["speedup"]["value"]) == pytest.approx((0.25, 4))
    assert "MFU 25.0%" in gitm("analyze trace --policy model.yaml").stdout
    assert "MFU" not in gitm("analyze trace").stdout


@pytest.mark.parametrize("model", ["{}", "{flops: 0}", "{flops: nan}", "{bytes: many}", "{flops: 1, precision: int3}"])
def test_a_model_that_says_nothing_usable_is_refused(gitm, model):
    Path("model.yaml").write_text(f"version: 1\nmodel: {model}")
    assert "model.yaml" in gitm("analyze embed --policy model.yaml", 2).stderr
