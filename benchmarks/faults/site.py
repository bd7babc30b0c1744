"""A node whose parts can be broken. Each fault lasts for a `with` block."""

import contextlib
import errno
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from demo.cluster import Daemon, wait_for
from tests.faults import troubles
from tests.telemetry.card import Card

DISK_MB = 96


class Record(NamedTuple):
    step: str
    door: str
    is_closed: bool
    status: int | None
    is_replay: bool


class Site:
    def __init__(self, folder: Path, shim: Path, chance: random.Random) -> None:
        """Mounts the state folder, so it needs a mount namespace of its own."""
        self._folder, self._chance, self.build = folder, chance, folder / "build"
        self._card, self._troubles = Card(folder / "card"), troubles.Troubles(folder)
        env = os.environ | self._card.env | self._troubles.env | {"SLURM_CONF": str(folder / "slurm/slurm.conf")}
        self.daemon = Daemon(folder, settings={"measure_peaks": "false"}, env=env)
        self._ledger, self.log = self.daemon.state / "ledger.db", ""
        self.closed_before_damage: dict[str, Record] = {}
        self.daemon.state.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_MB}m,mode=755", "x", self.daemon.state], check=True)
        self.build.mkdir()
        (self.build / "gitm.so").symlink_to(shim / "gitm.so")
        for hook in ("prolog", "epilog"):
            script = f"#!/bin/sh\n[ -e {folder}/skip-{hook} ] || exec {shim}/gitm-{hook}\n"
            (self.build / f"gitm-{hook}").write_text(script)
            (self.build / f"gitm-{hook}").chmod(0o755)
        self._is_meant_to_run, self._removed = False, 0

    def start(self) -> None:
        """As systemd would, except that a death of its own is an error."""
        if not self._is_meant_to_run:
            try:
                self.daemon.start()
            except TimeoutError:  # a crowded machine
                wait_for(lambda: "listening" in self.daemon.log.read_text(), "gitmd", 120)
            self._is_meant_to_run = True
        elif self.daemon.process.poll() is not None:
            raise RuntimeError(f"gitmd died: {self.daemon.log.read_text()}")

    def end(self, how: signal.Signals) -> None:
        self.daemon.process.send_signal(how)
        self.daemon.process.wait(60)
        self.log, self._is_meant_to_run = self.log + self.daemon.log.read_text(), False

    def records(self) -> dict[str, Record]:
        query = "SELECT id, job_id || '.' || step, door, ended IS NOT NULL, exit_status, kept IS NOT NULL FROM runs"
        with contextlib.closing(sqlite3.connect(self._ledger, timeout=60)) as ledger:
            return {row[0]: Record(*row[1:]) for row in ledger.execute(query)}

    def set_aside(self) -> int:
        """Counts the ledgers that gitmd has set aside, and removes them before they fill the disk."""
        for folder in self.daemon.state.glob("ledger.db.damaged-*"):
            shutil.rmtree(folder)
            self._removed += 1
        return self._removed

    @contextlib.contextmanager
    def kill(self) -> Iterator[None]:
        time.sleep(self._chance.uniform(0, 0.3))
        self.end(signal.SIGKILL)
        yield

    @contextlib.contextmanager
    def kill_in_a_request(self) -> Iterator[None]:
        """Within 3 ms of a run's opening or closing."""
        folder, deadline = self.daemon.state / "open", time.monotonic() + 1
        before, delay_s = folder.stat().st_mtime_ns, self._chance.uniform(0, 0.003)
        while folder.stat().st_mtime_ns == before and time.monotonic() < deadline:
            time.sleep(0.0002)
        time.sleep(delay_s)
        self.end(signal.SIGKILL)
        yield

    @contextlib.contextmanager
    def hang(self) -> Iterator[None]:
        self.daemon.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.daemon.process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def restart(self) -> Iterator[None]:
        self.end(signal.SIGTERM)
        yield

    @contextlib.contextmanager
    def corrupt_the_ledger(self) -> Iterator[None]:
        self.end(signal.SIGKILL)
        self.set_aside()
        closed = {name: record for name, record in self.records().items() if record.is_closed}
        self.closed_before_damage = closed | self.closed_before_damage
        pages, chance = self._ledger.stat().st_size // troubles.PAGE, random.Random(self._chance.random())
        how = chance.choice(("noise", "noise", "zeros", "zeros", "cut short"))
        if how == "cut short":
            os.truncate(self._ledger, chance.randrange(pages * 9 // 10, pages) * troubles.PAGE)
        for page in chance.sample(range(pages), 3) if how != "cut short" else ():
            content = chance.randbytes(troubles.PAGE) if how == "noise" else bytes(troubles.PAGE)
            troubles.overwrite(self._ledger, page, content)
        yield

    @contextlib.contextmanager
    def lock_the_ledger(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(sqlite3.DatabaseError):  # a hung gitmd has the lock, or the file is damaged
                stack.enter_context(troubles.locked(self._ledger))
            yield

    @contextlib.contextmanager
    def fill_the_disk(self) -> Iterator[None]:
        path = self.daemon.state / "filler"
        with path.open("wb", buffering=0) as filler:
            try:
                for _ in range(DISK_MB + 2):
                    filler.write(bytes(1 << 20))
                raise RuntimeError("the state folder is not on its own small file system")
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        yield
        path.unlink()

    @contextlib.contextmanager
    def lose_the_gpu(self) -> Iterator[None]:
        self._card.set(how := self._chance.choice(("lost", "stuck")), 1)
        yield
        self._card.set(how, 0)

    @contextlib.contextmanager
    def set_the_clock(self) -> Iterator[None]:
        self._troubles.set_clock(self._chance.choice((-86_400, -60, 60, 86_400)))
        yield
        self._troubles.set_clock(0)

    @contextlib.contextmanager
    def _skip(self, hook: str) -> Iterator[None]:
        (self._folder / f"skip-{hook}").touch()
        yield
        (self._folder / f"skip-{hook}").unlink()

    def skip_the_prolog(self) -> contextlib.AbstractContextManager[None]:
        return self._skip("prolog")

    def skip_the_epilog(self) -> contextlib.AbstractContextManager[None]:
        return self._skip("epilog")
