"""Runs gitm's reading commands in a fork of a process that has imported it, since importing is most of their time."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMANDS = ("ledger", "report", "analyze", "diff", "policy")

_context = multiprocessing.get_context("forkserver")
_MODULES = ("cli.main", "job.server", "report.tables", "report.page", "review.text", "diagnosis.compare", "trace.load")
_context.set_forkserver_preload([f"gitmd.{name}" for name in _MODULES])


def _main(argv, cwd, environment, folder):
    from gitmd.cli import entry

    for number in (1, 2):
        os.dup2(os.open(f"{folder}/{number}", os.O_WRONLY | os.O_CREAT), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv
    entry.main()


def run(command, cwd, environment, timeout):
    with tempfile.TemporaryDirectory() as folder:
        process = _context.Process(target=_main, args=(list(map(str, command)), cwd, environment, folder))
        process.start()
        process.join(timeout)
        process.kill()
        return subprocess.CompletedProcess(command, process.exitcode, *(Path(folder, n).read_text() for n in "12"))
