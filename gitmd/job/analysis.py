"""Diagnoses a window in a process of its own, under a memory cap, so that no trace can slow or sink gitmd."""

import dataclasses
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import msgspec

from gitmd.diagnosis.result import Diagnosis
from gitmd.job import install

MEMORY_BYTES = 4 << 30
TIMEOUT_S = 120


def analyse(spool: Path, window_id: int) -> Diagnosis:
    command = [*install.python_command(__name__), str(spool), str(window_id)]
    try:
        done = subprocess.run(
            command, env={"OPENBLAS_NUM_THREADS": "1"}, capture_output=True, timeout=TIMEOUT_S, check=True
        )
        return msgspec.json.decode(done.stdout, type=Diagnosis)
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError):
        return Diagnosis.unknown(f"The trace could not be analysed in {TIMEOUT_S} s and {MEMORY_BYTES >> 30} GiB.")


def main() -> None:
    os.nice(10)
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    cap = MEMORY_BYTES if hard == resource.RLIM_INFINITY else min(hard, MEMORY_BYTES)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    from gitmd.diagnosis.window import diagnose_window

    json.dump(dataclasses.asdict(diagnose_window(Path(sys.argv[1]), int(sys.argv[2]))), sys.stdout)
