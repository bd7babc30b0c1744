"""A search of several rounds with real processes. The job puts a simulated trace where the collector would."""

from demo.cluster import Daemon
from tests.diagnosis.programs import repeat
from tests.support import policy_text
from tests.tuning.endpoint import completion, endpoint

JOB = """
trace=host seconds=600
[ "$MALLOC_TRIM_THRESHOLD_" ] && trace=gpu seconds=300
[ "$2" = 24 ] && seconds=$((seconds / 3))
if [ -e "$GITM_SPOOL/window" ]; then cp $trace "$GITM_SPOOL/trace-1-7"; fi
echo same > result
echo items=1 seconds=$seconds
"""


def test_a_lever_wins_and_is_diagnosed_and_a_range_is_searched_on_top_of_it(user):
    user.write("job.sh", JOB)
    (user.folder / "host").write_bytes(repeat(lambda p, _: p.launch("gemm", 200).sync().think(5000), 60).data())
    (user.folder / "gpu").write_bytes(repeat(lambda p, _: p.launch("gemm", 2000), 60).data())
    user.policy("knobs: [{arg: -n, range: [16, 24], step: 8}]", knob=(), levers="[malloc]")
    done = user.run("gitm", "run", "--policy", "policy.yaml", "sh", "job.sh")
    assert done.stdout == "items=1 seconds=100\n"
    assert all(line.startswith("gitm: ") for line in done.stderr.splitlines())
    assert "baseline: bottleneck host-bound" in done.stderr and "malloc: bottleneck compute-bound" in done.stderr
    assert "malloc: kept 2.00x" in done.stderr
    assert "applied -n 24 + malloc: verified 6.00x" in done.stderr


def test_the_sites_model_adds_to_a_winner_and_tune_names_the_last(user, public):
    user.write("job.sh", "echo same > result; echo items=1 seconds=$((600 / ${HOW:-1} / ${SITE:-1}))")
    user.write("policy.yaml", policy_text(knob=["2"]).replace("allow: []", "deny: [malloc]"))
    (folder := public / "agent").mkdir()
    with endpoint(completion('{"settings": ["LD_PRELOAD=x", "SITE=3"]}'), (503, b"")) as (url, requests):
        agent = f"{{url: '{url}', model: small, allow: [{{env: SITE, values: [3, 4]}}, {{env: UNREAD, values: [1]}}]}}"
        daemon = Daemon(folder, settings={"agent": agent}).start()
        try:
            result = user.tune("sh", "job.sh", env={"GITM_SOCKET": str(daemon.socket)})
        finally:
            daemon.stop()
    assert (result["kept"]["settings"], round(result["kept"]["speedup"], 2)) == ({"HOW": "2", "SITE": "3"}, 6)
    assert result["complete"] and result["notes"] == ["the site's model gave no proposal: it answered with status 503"]
    assert len(requests) == 2 and not any(word in str(requests) for word in ("HOW", "job.sh", "result", "UNREAD"))
