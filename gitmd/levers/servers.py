"""vLLM's and SGLang's own settings. Each is offered only if the installed server's help lists the flag.

All are tolerant: each changes which requests or tokens share a kernel, and a kernel's sums depend on its batch.
Checked against the source of vLLM 0.6.3, 0.10.2 and 0.35.0, and of SGLang 0.4.1, 0.5.2 and 1.0.1.
"""

import re
from collections.abc import Callable, Iterable

from gitmd.levers.lever import SWITCH, Lever, Server, Settings, Situation

Values = Callable[[Server], Iterable[object]]


def _is_off(flag: str, text: str) -> bool:
    """A switch that has an opposite may already be on, unless its help says otherwise."""
    return "default: False" in text or not re.search(rf"--(no-{flag[2:]}|disable-{flag[9:]})\b", text)


def _accepts(server: Server, flag: str, value: str) -> bool:
    text = server.flags.get(flag)
    if text is None or re.search(r"\[deprecated\]|has no effect", text, re.IGNORECASE):
        return False
    if value == SWITCH:
        return _is_off(flag, text)
    choices = re.match(rf"(?:-\S+, )*{flag} \{{([^}}]*)\}}", text)
    return f"(default: {value})" not in text and (not choices or value in choices[1].split(","))


def _lever(name: str, flags: dict[str, Values], vetoes: str = "") -> Lever:
    def propose(job: Situation) -> list[Settings]:
        if not (server := job.server):
            return []
        wanted = ((flag, str(value)) for flag, values in flags.items() for value in values(server))
        return [{flag: value} for flag, value in wanted if _accepts(server, flag, value)]

    applies_to = f"a vLLM or SGLang server, under a 'serving' policy, that has use for {' or '.join(flags)}"
    return Lever(name, frozenset(), tuple(flags), propose, applies_to, "tolerant", tuple(vetoes.split()), several=True)


def _each(*values: object) -> Values:
    return lambda server: values


def _batch(server: Server) -> list[int]:
    """Half of the load trades time to first token for time per token. Most defaults end at 256."""
    return [server.concurrency // 2] * (server.concurrency >= 16) + [server.concurrency] * (server.concurrency > 256)


def _vllm_graphs(server: Server) -> list[int]:
    """By default graphs end at 512 tokens a step, which a step with a prefill soon passes."""
    return [max(1024, -(-server.concurrency // 16) * 16)]


def _sglang_graphs(server: Server) -> list[int]:
    """The default is from 8 to 512, by the card's memory."""
    return [max(512, server.concurrency)] * (server.concurrency > 8)


def _fp8_cache(server: Server) -> list[str]:
    return [value for value in ("fp8_e4m3", "fp8_e5m2") if _accepts(server, "--kv-cache-dtype", value)][:1]


_ON = _each(SWITCH)
LEVERS = (
    _lever(
        "server-batch",
        {"--max-num-seqs": _batch, "--max-running-requests": _batch},
        "--max-running-requests-cap",
    ),
    _lever(
        "server-prefill",
        {"--max-num-batched-tokens": _each(2048, 16384), "--chunked-prefill-size": _each(2048, 16384)},
        "--max-prefill-tokens --max-num-scheduled-tokens",
    ),
    _lever("server-mixed-batches", {"--enable-chunked-prefill": _ON, "--enable-mixed-chunk": _ON}),
    _lever(
        "server-scheduling",
        {
            "--async-scheduling": _ON,
            "--num-scheduler-steps": _each(8),
            "--num-continuous-decode-steps": _each(4),
            "--schedule-conservativeness": _each(0.3),
            "--performance-mode": _each("throughput", "interactivity"),
        },
    ),
    _lever(
        "server-memory",
        {"--gpu-memory-utilization": _each(0.95), "--mem-fraction-static": _each(0.92)},
        "--device-memory-utilization --kv-cache-memory-bytes --num-gpu-blocks-override --max-total-tokens",
    ),
    _lever("server-prefix-cache", {"--enable-prefix-caching": _ON}),
    _lever(
        "server-graphs",
        {
            "--max-cudagraph-capture-size": _vllm_graphs,
            "--cuda-graph-sizes": _vllm_graphs,
            "--cuda-graph-max-bs": _sglang_graphs,
            "--cuda-graph-max-bs-decode": _sglang_graphs,
        },
        "--enforce-eager --compilation-config --optimization-level --cudagraph-capture-sizes --cuda-graph-sizes "
        "--disable-cuda-graph --disable-decode-cuda-graph --cuda-graph-bs --cuda-graph-bs-decode --cuda-graph-max-bs "
        "--cuda-graph-config --cuda-graph-backend-decode",
    ),
    _lever("server-compile", {"--enable-torch-compile": _ON}, "--disable-cuda-graph"),
    _lever("server-fp8-cache", {"--kv-cache-dtype": _fp8_cache}),
    _lever("server-fp8-weights", {"--quantization": _each("fp8")}, "--quantization-config --torchao-config --dtype"),
)
NAMES = frozenset(lever.name for lever in LEVERS)
FLAGS = frozenset(flag for lever in LEVERS for flag in lever.variables + lever.vetoes)
