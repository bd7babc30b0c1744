"""The known server behind some of vLLM's flags, each with a planted effect. Tests install it under the name `vllm`."""

import itertools
import os
import signal
import sys
import time

from known_server import Handler, KnownServer, parser

parser.add_argument("words", nargs=2)
parser.add_argument("--async-scheduling", action="store_true", help="serves all requests at once")
parser.add_argument("--max-num-batched-tokens", default=2048, help="does too, but delays some (default: 2048)")
parser.add_argument("--enable-prefix-caching", action="store_true", help="changes the text")
parser.add_argument("--num-scheduler-steps", help="drops a token")
parser.add_argument("--enable-chunked-prefill", action="store_true", help="cuts some streams")
parser.add_argument("--gpu-memory-utilization", help="finds no room")
parser.add_argument("--max-num-seqs", "--max_num_seqs")
parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8_e5m2"])
parser.set_defaults(port=8000 if "GITM_SERVER" in os.environ else 0)  # a trial has a network of its own
options, turns, stream = parser.parse_args(), itertools.count(), Handler.stream
delays = options.max_num_batched_tokens != 2048


def breaks(self, fault):
    is_chosen = next(turns) % 5 == 4
    time.sleep(0.3 * (delays and is_chosen))
    return options.enable_chunked_prefill and is_chosen


def shortened(self, body, prompt, arrived):
    stream(self, body | {"max_tokens": body["max_tokens"] - bool(options.num_scheduler_steps)}, prompt, arrived)


if options.gpu_memory_utilization:
    sys.exit(f"ValueError: No available memory for the cache blocks. {sys.argv}\n" + "Stopping.\n" * 1000)
if options.async_scheduling or delays:
    options.slots = 1000
if options.enable_prefix_caching:
    options.salt = "other"
Handler.breaks, Handler.stream = breaks, shortened
signal.signal(signal.SIGTERM, lambda *_: os._exit(int(os.path.exists("exit-1"))))
print("INFO 12-25: If you are running out of memory, consider less", file=sys.stderr)
print(*sys.argv[1:], flush=True)
KnownServer(options).run()
