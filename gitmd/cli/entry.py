"""Where `gitm` starts. PYTHONPATH is meant for the user's program, and must not shadow what gitm imports."""

import atexit
import gc
import os
import sys


def main() -> None:
    gc.set_threshold(200_000)  # collecting while importing, and at the exit, took a quarter of a short command
    atexit.register(gc.freeze)
    theirs = {os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "/dev/null").split(":")}
    sys.path.sort(key=lambda entry: entry in theirs)
    from gitmd.cli.main import main as command

    command(prog_name="gitm")
