import contextlib
import secrets
import signal
import socket
import struct

import pytest

from demo.cluster import Daemon, wait_for
from gitmd.daemon import config
from gitmd.injob.shared import spool_link, spool_names
from gitmd.job.host import hash_key
from gitmd.job.protocol import wire
from tests import forked
from tests.support import policy_text


@pytest.fixture
def daemon(public):
    (folder := public / secrets.token_hex(4)).mkdir()
    daemon = forked.Daemon(folder).start()
    yield daemon
    daemon.stop()


def converse(daemon, op, facts=(), **fields):
    """As the shim would."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(daemon.socket))
        wire.send(connection, op, **{key: [value] for key, value in fields.items()})
        while wire.field(reply := wire.receive(connection, 10), "op") == "question":
            wire.send(connection, "facts", env=facts, private=["1"], readable=["1"])
        return reply


def start(daemon, facts=(), door="step", policy="", mode="on"):
    token = secrets.token_hex(16)
    request = {"token": token, "door": door, "stage": "launcher", "mode": mode, "policy": policy.encode().hex()}
    assert converse(daemon, "start", facts, **request, arg=f"./{door}", cpus="1")["op"] == ["answer"]
    return token


def test_it_tells_systemd_reloads_and_stops_cleanly(public, user):
    (folder := public / "systemd").mkdir()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(folder / "notify"))
        daemon = Daemon(folder, env={"NOTIFY_SOCKET": str(folder / "notify")}).start()
        assert systemd.recv(100) == b"READY=1"
    assert "another gitmd" in user.run("gitmd", "--config", daemon.config, status=1).stderr
    daemon.config.write_text("sockt: x")
    daemon.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "did you mean 'socket'?; keeping" in daemon.log.read_text(), "the reload")
    assert "gitmd.yaml:1: unknown key" in user.run("gitmd", "--check", "--config", daemon.config, status=2).stderr
    assert wire.call(str(daemon.socket), "runs", limit=1) == []
    daemon.stop()
    assert (daemon.process.returncode, daemon.socket.exists()) == (0, False)


def test_bad_and_silent_clients_do_not_stop_it(daemon):
    with contextlib.ExitStack() as stack:
        for data in (
            b"",
            b"GET / HTTP/1.1\r\n",
            b"GITM" + struct.pack("!II", 1, 1 << 31),
            b"GITM" + struct.pack("!II", 9, 0),
        ):
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(str(daemon.socket))
            connection.sendall(data)
        assert "version 9" in wire.receive(connection, 10)["why"][0]
        for op, fields in (
            ("start", {}),
            ("exit", {"token": "x", "wait_status": "0"}),
            ("runs", {"json": "[1]"}),
            ("x", {}),
        ):
            assert converse(daemon, op, **fields)["op"] == ["error"]
        start(daemon)
    assert "failed" not in daemon.log.read_text()


def test_it_judges_the_samples_itself_and_refuses_what_the_policy_does_not_allow(daemon):
    token, path = start(daemon, policy=policy_text()), str(daemon.socket)
    wire.call(path, "plan", token=token)
    same = {"seconds": 1, "wall_s": 1}
    evidence = {
        "candidate": {"levers": ["HOW"], "settings": {"HOW": "fast"}},
        "stage": "confirm",
        "pairs": [[same, same]] * 4,
    }
    wire.call(path, "trial", token=token, evidence=evidence)
    with pytest.raises(wire.WireError, match="malformed"):
        wire.call(path, "trial", token=token, evidence=evidence | {"verdict": "kept"})
    with pytest.raises(wire.WireError, match="no setting of LD_PRELOAD"):
        wire.call(path, "trial", token=token, evidence=evidence | {"candidate": {"settings": {"LD_PRELOAD": "x"}}})
    assert [(each["verdict"], each["self_reported"]) for each in wire.call(path, "trials", limit=9)] == [
        ("not-faster", True)
    ]


def test_an_epilog_without_a_prolog_closes_what_is_open(daemon):
    start(daemon, ["SLURM_JOB_ID=5"])
    [run] = wire.call(str(daemon.socket), "runs", limit=9)
    converse(daemon, "epilog", job_id="5", uid=str(run["uid"]))
    [run] = wire.call(str(daemon.socket), "runs", limit=9)
    assert run["ended"] and run["exit_status"] is None
    wait_for(lambda: not any((daemon.state / "spool").iterdir()), "the spool to go")


def test_a_steps_history_frees_the_budget_only_if_the_rest_of_the_allocation_is_known(daemon):
    def needs_s(job, alone, in_script=False, threads=1):
        facts = [f"OMP_NUM_THREADS={threads}", f"SLURM_JOB_ID={job}", "SLURM_STEP_ID=0", f"SLURM_GITM_ALONE={alone}"]
        tokens = [start(daemon, facts, "batch")] if in_script else []
        tokens.insert(0, start(daemon, facts, policy=policy_text()))
        plan = wire.call(str(daemon.socket), "plan", token=tokens[0])
        for token in tokens:
            converse(daemon, "exit", token=token, wait_status="0")
        return plan["needs_s"]

    assert needs_s(1, alone=1) is None
    assert needs_s(2, alone=1) > 0
    assert needs_s(3, alone=0) is None
    assert needs_s(4, alone=0, in_script=True) is None
    assert needs_s(5, alone=0, in_script=True) > 0
    assert needs_s(6, alone=1, threads=2) is None


def live_run(daemon, policy="levers: {allow: [scans]}"):
    """Its token, and its processes' line to gitmd if it has orders."""
    before = set((daemon.state / "spool").iterdir())
    token = start(daemon, policy=f"version: 1\n{policy}")
    [spool] = set((daemon.state / "spool").iterdir()) - before
    return token, spool_link.Link(str(spool))


def test_a_live_proof_beside_a_neighbour_says_so(daemon, user):
    token, line = live_run(daemon)
    line.mark("neighbour", "")
    line.report("scans", stage="confirm", pairs=pairs(4), identical=True)
    assert "another job used the same GPU" in " ".join(converse(daemon, "exit", token=token, wait_status="0")["say"])
    [trial] = user.json("ledger", "trials", env={"GITM_SOCKET": str(daemon.socket)})
    assert "runs were disturbed (another job was on the GPU)" in trial["reason"]


@pytest.mark.parametrize("stays", ["", "stays=records were lost\n"])
def test_a_job_that_the_tracer_left_slower_is_told(daemon, stays):
    token, _ = live_run(daemon)
    [spool] = (daemon.state / "spool").iterdir()
    status = "gitm-status 1\npid=7\nstate=residual\ngraphs=0\nfinished_window=1\ngpus=\nreason=\n"
    (spool / "status-7").write_text(status + stays)
    said = " ".join(converse(daemon, "exit", token=token, wait_status="0")["say"])
    assert ("launches were slower from then on: records were lost" in said) == ("tracer" in said) == bool(stays)


def test_a_live_proof_is_stored_once_and_falls_to_a_refusal_made_while_gitmd_was_down(daemon):
    token, line = live_run(daemon)
    for _process in range(2):
        line.report("scans", stage="confirm", pairs=pairs(4), identical=True)
    line.mark(spool_names.ON, "scans")
    said = converse(daemon, "exit", token=token, wait_status="0")["say"]
    assert "applied scans (live): verified 2.00x (2.00 to 2.00) with identical bytes during this run" in said[1]

    token, line = live_run(daemon)
    assert line.order("scans") == spool_link.Order(speedup=2)
    daemon.stop()
    line.report("scans", stage="screen", refusal=["rolled-back", "other bytes"])
    converse(daemon.start(), "exit", token=token, wait_status="0")
    assert [kept["state"] for kept in wire.call(str(daemon.socket), "shapes", limit=1)[0]["kept"]] == ["quarantined"]
    assert live_run(daemon)[1].order("scans") is None

    token = secrets.token_hex(16)
    request = {"token": token, "door": "tune", "stage": "launcher", "mode": "tune", "arg": "./step", "cpus": "1"}
    converse(daemon, "start", **request)
    wire.call(str(daemon.socket), "plan", token=token)
    assert live_run(daemon)[1].order("scans") == spool_link.Order(proved=False)


def test_a_job_whose_kernels_vary_is_never_told_of_identical_bytes(daemon, user):
    token, line = live_run(daemon, "levers: {allow: [graphs]}")
    line.report("graphs", stage="confirm", pairs=pairs(4), same_kernels=True)
    line.mark(spool_names.ON, "graphs")
    said = converse(daemon, "exit", token=token, wait_status="0")["say"]
    assert "verified 2.00x (2.00 to 2.00) with the same kernels during this run" in said[1]

    token, line = live_run(daemon, "levers: {allow: [graphs]}")
    assert line.order("graphs") == spool_link.Order(speedup=2)
    line.mark(spool_names.ON, "graphs")
    said = converse(daemon, "exit", token=token, wait_status="0")["say"]
    assert "with the same kernels; replayed from the start" in said[1]

    env = {"GITM_SOCKET": str(daemon.socket)}
    [trial], [shape] = user.json("ledger", "trials", env=env), user.json("ledger", "shapes", env=env)
    assert (trial["reason"], shape["kept"][0]["identical"]) == ("the same kernels in 4 fresh pairs", False)


def test_a_run_that_proves_one_lever_does_not_count_against_the_next(daemon):
    policy = "levers: {allow: [scans, reuse]}"
    token, line = live_run(daemon, policy)
    for mark, lever in ((spool_names.BEGAN, "reuse"), (spool_names.ON, "reuse"), (spool_names.BEGAN, "scans")):
        line.mark(mark, lever)
    converse(daemon, "exit", token=token, wait_status="0")
    assert live_run(daemon, policy)[1].order("scans") == spool_link.Order(proved=False, attempts=0)


def test_a_job_too_short_for_a_live_verdict_is_left_alone_after_three_runs(daemon):
    orders = []
    for _ in range(4):
        token, line = live_run(daemon)
        orders.append(line.order("scans"))
        line.mark(spool_names.BEGAN, "scans")
        converse(daemon, "exit", token=token, wait_status="0")
    assert orders == [*(spool_link.Order(proved=False, attempts=count) for count in range(3)), None]


def pairs(count):
    return [[{"seconds": 2, "wall_s": 2}, {"seconds": 1, "wall_s": 1}]] * count


def test_a_promising_screen_carries_over_to_the_next_run(daemon):
    token, line = live_run(daemon)
    line.report("scans", stage="screen", pairs=pairs(2), baseline_s=[2, 2, 2], identical=True)
    converse(daemon, "exit", token=token, wait_status="0")
    assert live_run(daemon)[1].order("scans").screened == [[2, 1], [2, 1]]


def test_a_tolerant_proof_holds_only_at_its_tolerance(daemon):
    def policy(numerics, tolerance="1%"):
        return f"numerics: {numerics}\nlevers: {{allow: [graphs, bf16], tolerance: {tolerance}}}\n"

    token, line = live_run(daemon, policy("tolerant"))
    for name in ("graphs", "bf16"):
        line.report(name, stage="confirm", pairs=pairs(4))
        line.mark(spool_names.ON, name)
    assert "within the policy's tolerance" in converse(daemon, "exit", token=token, wait_status="0")["say"][1]
    assert live_run(daemon, policy("tolerant"))[1].order("bf16") == spool_link.Order(tolerance=0.01, speedup=2)
    assert live_run(daemon, policy("tolerant", "0.1%"))[1].order("bf16") == spool_link.Order(False, tolerance=0.001)
    for other in (policy("exact"), "numerics: tolerant\nlevers: {allow: [graphs, bf16]}\noutputs: [out.json]"):
        _, line = live_run(daemon, other)
        assert (line.order("bf16"), line.order("graphs")) == (None, spool_link.Order(proved=False))


def test_a_lever_that_was_being_tried_when_the_job_died_twice_is_not_tried_again(daemon):
    for is_second in (False, True):
        token, line = live_run(daemon)
        assert line.order("scans")
        line.mark(spool_names.BEGAN, "scans")
        said = str(converse(daemon, "exit", token=token, wait_status="11")["say"])
        assert ("failed before scans had a verdict" in said) == is_second
    assert live_run(daemon)[1].order("scans") is None


@pytest.mark.parametrize(("verdict", "is_tried_again"), [("oom", True), ("skipped", False)])
def test_a_lack_of_memory_settles_nothing_and_one_process_does_not_speak_for_all(daemon, verdict, is_tried_again):
    token, line = live_run(daemon)
    line.report("scans", stage="screen", refusal=[verdict, "here"])
    wait_for(lambda: wire.call(str(daemon.socket), "trials", limit=1), "the verdict")
    assert (live_run(daemon)[1].order("scans") is not None) == is_tried_again
    line.report("scans", stage="confirm", pairs=pairs(4), identical=True)
    converse(daemon, "exit", token=token, wait_status="0")
    assert live_run(daemon)[1].order("scans").proved


def test_a_rank_that_follows_another_nodes_proof_keeps_its_runtime(daemon):
    for _ in range(5):
        token, line = live_run(daemon)
        assert line.order("scans")
        line.mark(spool_names.ON, "scans")
        converse(daemon, "exit", token=token, wait_status="0")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ledger_url: mysql://gitm:HUSH@db/gitm", "expected sqlite:////PATH or postgresql://"),
        ("ledger_url: postgresql://gitm:HUSH@db/gitm", "needs key_file"),
        ("metrics: 9464", "expected HOST:PORT"),
        ("sync_seconds: 0", "greater than or equal to 0.1"),
    ],
)
def test_a_bad_configuration_is_named_without_its_password(tmp_path, text, cause):
    (tmp_path / "gitmd.yaml").write_text(text)
    with pytest.raises(ValueError, match=cause) as error:
        config.load(str(tmp_path / "gitmd.yaml"))
    assert "HUSH" not in str(error.value)


@pytest.mark.parametrize(("size", "mode", "cause"), [(31, 0o600, "32 to 4096 bytes"), (32, 0o644, "open to all")])
def test_a_weak_key_is_refused(tmp_path, size, mode, cause):
    (tmp_path / "key").write_bytes(bytes(size))
    (tmp_path / "key").chmod(mode)
    with pytest.raises(OSError, match=cause):
        hash_key.given(tmp_path / "key")
