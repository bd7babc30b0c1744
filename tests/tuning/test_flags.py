"""Server levers follow the installed server's help, and yield to the user's own flags."""

import argparse
import shlex

import pytest

from gitmd.levers import servers
from gitmd.levers.lever import Server, Situation
from gitmd.policy.model import Policy
from gitmd.tuning import flags
from gitmd.tuning.candidates import choose


def help_of(options):
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    for names, keys in options.items():
        parser.add_argument(*names.split(), **{"help": "Unlike --max-running-requests, " + "long " * 30} | keys)
    return parser.format_help()


ON, EITHER = {"action": "store_true"}, {"action": argparse.BooleanOptionalAction}
OLD_VLLM = {
    "--max-num-seqs": {"default": 256},
    "--num-scheduler-steps": {},
    "--enable-prefix-caching": ON,
    "--kv-cache-dtype": {"choices": ["auto", "fp8", "fp8_e5m2", "fp8_e4m3"]},
    "--quantization -q": {"choices": ["awq", "gptq"]},
}
NEW_VLLM = {
    "--max-num-seqs": {},
    "--max-num-batched-tokens": {"default": 2048},
    "--enable-prefix-caching": EITHER,
    "--async-scheduling": EITHER | {"default": False},
    "--gpu-memory-utilization --device-memory-utilization": {},
    "--max-cudagraph-capture-size": {},
    "--quantization -q": {},
}
SGLANG = {
    "--cuda-graph-max-bs-decode": {},
    "--num-continuous-decode-steps": {"help": "Deprecated. Has no effect."},
    "--kv-cache-dtype": {"choices": ["auto", "fp8_e5m2"]},
    "--enable-mixed-chunk": ON,
}


def offered(options, numerics="tolerant", user_set=(), no_arguments=None, **keys):
    job = Situation("unknown", frozenset({"glibc"}), 8, "/cache", server=Server(flags.in_help(help_of(options)), 32))
    choices = choose(Policy(version=1, numerics=numerics, **keys), job, user_set, no_arguments, job_follows=False)
    return {" ".join(*each.settings.items()).strip(): obstacle for each, obstacle in choices}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (OLD_VLLM, "--max-num-seqs 16,--num-scheduler-steps 8,--enable-prefix-caching,--kv-cache-dtype fp8_e4m3"),
        (
            NEW_VLLM,
            "--max-num-seqs 16,--max-num-batched-tokens 16384,--async-scheduling,--gpu-memory-utilization 0.95,"
            "--max-cudagraph-capture-size 1024,--quantization fp8",
        ),
        (SGLANG, "--enable-mixed-chunk,--cuda-graph-max-bs-decode 512,--kv-cache-dtype fp8_e5m2"),
    ],
)
def test_only_flags_and_values_that_the_server_has_and_does_not_already_use_are_offered(options, expected):
    assert offered(options) == dict.fromkeys(expected.split(","))


def test_every_server_lever_needs_consent_to_change_results():
    assert set(offered(NEW_VLLM, "exact").values()) == {"changes result bits, so it needs 'numerics: tolerant'"}


def test_the_users_word_comes_first():
    knobs = [{"arg": "--max_num_seqs", "values": ["8"]}]
    assert offered(NEW_VLLM, "exact", {"--enforce-eager", "--async-scheduling"}, "no place", knobs=knobs) == {
        "--max-num-seqs 16": "the policy has a knob for --max_num_seqs",
        "--max-num-batched-tokens 16384": "no place",
        "--async-scheduling": "you set --async-scheduling",
        "--gpu-memory-utilization 0.95": "no place",
        "--max-cudagraph-capture-size 1024": "you set --enforce-eager",
        "--quantization fp8": "no place",
        "--max_num_seqs 8": "no place",
    }


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("vllm serve m --max_num_seqs=4", "--max-num-seqs"),
        ("vllm serve m --max-num-se 4", "--max-num-seqs"),
        ("vllm serve m --no-enable-prefix-caching", "--enable-prefix-caching"),
        ("vllm serve m --disable_prefix_caching", "--enable-prefix-caching"),
        ("vllm serve m -q awq", "--quantization"),
        ("vllm serve m -O3", "--optimization-level"),
        ("vllm serve m -cc.mode=0", "--compilation-config"),
        ("vllm serve m --compilation_config.cudagraph_mode NONE", "--compilation-config"),
        ("vllm serve m --config own.yaml", "--async-scheduling"),
        ("bash -c 'cd . && vllm serve org/m $EXTRA'", "--max-num-seqs"),
        ("python -m sglang.launch_server --disable-cuda-graph", "--disable-cuda-graph"),
        ("vllm serve m --api-key a$b --max-model-len 9", None),
    ],
)
def test_the_users_flags_are_seen_in_any_spelling(command, flag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.yaml").write_bytes(b"\xef\xbb\xbfasync_scheduling: false\r\nport: 1\r\n")
    assert flags.decided(shlex.split(command), {"EXTRA": "--max-num-seqs 4"}, servers.FLAGS) == {flag} - {None}


@pytest.mark.parametrize(
    "command",
    ["vllm serve m --config gone.yaml", "sh -c 'vllm serve m $NONE'", "sh -c 'EXTRA=-q; vllm serve m $EXTRA'"],
)
def test_flags_that_cannot_be_seen_rule_out_all_levers(command):
    with pytest.raises(flags.Unknown, match="your own flags cannot be seen"):
        flags.decided(shlex.split(command), {"EXTRA": ""}, servers.FLAGS)


def test_help_is_asked_for_in_full_and_only_of_the_servers_own_command():
    pages = {"--help": "For full list: vllm serve --help=all", "--help=": help_of(NEW_VLLM)}
    for command in ("vllm serve org/m", "python3 /env/bin/vllm serve m", "sh -c 'python -m sglang.launch_server'"):
        assert "--max-num-seqs" in flags.describe(shlex.split(command), 8, lambda asked: pages[min(asked)]).flags
    with pytest.raises(flags.Unknown, match="not vLLM's"):
        flags.describe(["./start.sh", "vllm", "serve"], 8, pytest.fail)
    with pytest.raises(flags.Unknown, match="none of their flags"):
        flags.describe(["vllm", "serve"], 8, lambda asked: "Traceback")
