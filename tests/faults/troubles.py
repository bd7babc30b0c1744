"""Faults that can be brought about without privilege."""

import contextlib
import sqlite3
import subprocess
from pathlib import Path

PAGE = 4096


class Troubles:
    """For processes that are started with its `env`; see troubles.c."""

    def __init__(self, folder):
        self._clock, library = folder / "clock", folder / "troubles.so"
        subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_suffix(".c"), "-o", library], check=True)
        self.env = {"LD_PRELOAD": str(library), "TROUBLE_CLOCK": str(self._clock)}

    def set_clock(self, ahead_s):
        self._clock.with_suffix(".new").write_text(str(ahead_s))
        self._clock.with_suffix(".new").replace(self._clock)


@contextlib.contextmanager
def locked(ledger):
    """As by an administrator's forgotten `BEGIN`."""
    with contextlib.closing(sqlite3.connect(ledger, isolation_level=None, timeout=5)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def overwrite(path, page, content):
    with path.open("r+b") as file:
        file.seek(page * PAGE)
        file.write(content)
