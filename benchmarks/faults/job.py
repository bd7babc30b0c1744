"""Digests its input. It is as slow as NAP says, which gives gitm a setting to find and to replay."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import digest

kind, is_trial, began = os.environ["SLURM_TEST_KIND"], "--timed" in sys.argv, time.monotonic()
print("step", f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}", file=sys.stderr, flush=True)
time.sleep(float(os.environ.get("NAP", "0.2")))
data = b"" if kind == "signalled" or (is_trial and kind != "late input") else sys.stdin.buffer.read()
if kind == "pipe and socket":
    with socket.socket(socket.AF_UNIX) as database:
        database.connect_ex(f"{os.environ['OUTSIDE_SCRATCH']}/socket")
    data += Path(f"{os.environ['OUTSIDE_SCRATCH']}/pipe").read_bytes()
if kind == "large trial" and is_trial:
    with open("checkpoint", "wb") as checkpoint:
        checkpoint.truncate(90 << 20)
if kind == "signalled":
    # About one time in a hundred Slurm sends it twice, with or without gitm.
    signal.signal(signal.SIGTERM, lambda *_: (signal.signal(signal.SIGTERM, signal.SIG_IGN), sys.exit(print("saved"))))
    print("gitm: ready", file=sys.stderr, flush=True)
    time.sleep(40)
if is_trial:
    print(f"seconds={time.monotonic() - began:.6f}")
with open("result", "a") as result:
    print(digest.of(data), file=result)
print(digest.of(data))
