"""Digests its input. It is as slow as NAP says, which gives gitm a setting to find and to replay."""

import hashlib
import os
import sys
import time

began = time.monotonic()
time.sleep(float(os.environ.get("NAP", "0.2")))
if "--timed" in sys.argv:
    print(f"seconds={time.monotonic() - began:.6f}")
digest = hashlib.sha256(sys.stdin.buffer.read()).hexdigest()
with open("result", "a") as result:
    print(digest, file=result)
print(digest)
print("step", f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}", file=sys.stderr)
