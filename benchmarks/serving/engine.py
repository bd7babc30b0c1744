"""The decode server's worker: a Llama-shaped model with random weights, batched continuously over fixed slots.

A line in is a request, [slot, prompt's tokens, tokens to make, whether to replay a graph]. A line out is a step's
[slot, token] pairs. A prompt goes through the same step as decoding, a token at a time.
"""

import functools
import json
import os
import select
import sys

import torch
from torch.nn import functional

SLOTS, CONTEXT = map(int, sys.argv[1:3])
ON_GPU = torch.cuda.is_available()
LAYERS, WIDTH, HEADS, HIDDEN, VOCABULARY = (12, 2048, 16, 5632, 32000) if ON_GPU else (1, 64, 2, 128, 512)
HEAD = WIDTH // HEADS
ON = {"device": "cuda" if ON_GPU else "cpu", "dtype": torch.bfloat16 if ON_GPU else torch.float32}


def weight(rows, columns):
    return torch.randn(rows, columns, **ON) * columns**-0.5


class Model:
    def __init__(self):
        torch.manual_seed(0)
        self.words, self.places, self.head = (
            weight(VOCABULARY, WIDTH),
            weight(CONTEXT, WIDTH),
            weight(VOCABULARY, WIDTH),
        )
        shapes = ((3 * WIDTH, WIDTH), (WIDTH, WIDTH), (2 * HIDDEN, WIDTH), (WIDTH, HIDDEN))
        self.layers = [[weight(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.caches = [[torch.zeros(SLOTS, HEADS, CONTEXT, HEAD, **ON) for _ in "kv"] for _ in range(LAYERS)]
        self.inputs = torch.zeros(2, SLOTS, dtype=torch.long, device=ON["device"])  # tokens and positions
        self.span = torch.arange(CONTEXT, device=ON["device"])

    def forward(self):
        tokens, positions = self.inputs
        x = functional.embedding(tokens, self.words) + functional.embedding(positions, self.places)
        ahead = (self.span > positions[:, None])[:, None, None]
        place = positions.view(SLOTS, 1, 1, 1).expand(SLOTS, HEADS, 1, HEAD)
        for (qkv, out, up, down), (keys, values) in zip(self.layers, self.caches, strict=True):
            q, k, v = functional.linear(functional.rms_norm(x, (WIDTH,)), qkv).view(SLOTS, 3, HEADS, 1, HEAD).unbind(1)
            keys.scatter_(2, place, k)
            values.scatter_(2, place, v)
            scores = (q @ keys.transpose(2, 3) * HEAD**-0.5).masked_fill(ahead, float("-inf"))
            x = x + functional.linear((scores.softmax(-1) @ values).reshape(SLOTS, WIDTH), out)
            gate, value = functional.linear(functional.rms_norm(x, (WIDTH,)), up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * value, down)
        return functional.linear(functional.rms_norm(x, (WIDTH,)), self.head).argmax(-1)

    @functools.cached_property
    def captured(self):
        """At the first request for it, so that a server which gets none never touches a graph."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.forward()
            stream.synchronize()
            graph.capture_begin()
            chosen = self.forward()
            graph.capture_end()
        return graph, chosen

    def step(self, tokens, positions, replays):
        self.inputs.copy_(torch.tensor([tokens, positions]))
        if not (replays and ON_GPU):
            return self.forward().tolist()
        graph, chosen = self.captured
        graph.replay()
        return chosen.tolist()


@torch.inference_mode()
def main():
    torch.set_num_threads(1)
    model, running, unread, replays = Model(), {}, b"", False
    model.step([0] * SLOTS, [0] * SLOTS, replays)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # this thread only: servers compare on one core
    print("[]", flush=True)
    while True:
        if select.select([0], [], [], 0 if running else None)[0]:
            if not (data := os.read(0, 1 << 16)):
                return
            *lines, unread = (unread + data).split(b"\n")
            for slot, prompt, wanted, replays in map(json.loads, lines):  # noqa: B007
                running[slot] = {"tokens": [t % VOCABULARY for t in prompt], "at": 0, "left": wanted}
        rows = [running.get(slot, {"tokens": [0], "at": 0}) for slot in range(SLOTS)]
        chosen, made = model.step([r["tokens"][r["at"]] for r in rows], [r["at"] for r in rows], replays), []
        for slot, row in list(running.items()):
            row["at"] += 1
            if row["at"] == len(row["tokens"]):
                row["tokens"].append(chosen[slot])
                row["left"] -= 1
                made.append([slot, chosen[slot]])
                if not row["left"]:
                    del running[slot]
        print(json.dumps(made), flush=True)


main()
