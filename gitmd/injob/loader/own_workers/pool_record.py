"""What a later worker of the same loader needs in order to use a pool. It is kept at the end of the pool's memory."""

from __future__ import annotations

import marshal
import os
import pickle
import socket
import sys
from typing import Any, NamedTuple

from ...torchutil.process_state import Unfit
from .. import libraries, random_streams
from ..fetch_purity import Reads, Snapshot
from ..worker_pool import Layout, Pool
from .fingerprint import fingerprint, module_table
from .idle_pools import IdlePool

_LENGTH_BYTES = 8


class _Record(NamedTuple):
    reads: bytes
    fingerprint: object
    layout: Layout
    generators: list[int]  # their places in `_generators`
    plan: random_streams.Plan


def _saved(seen: Reads) -> bytes:
    modules = {id(module_table(module)): name for name, module in sys.modules.copy().items()}

    def module_name(table: dict[str, Any]) -> str | None:
        """None for the private globals of a named tuple's constructor, which never change."""
        if table and id(table) in modules:
            return modules[id(table)]
        if str(table.get("__name__")).startswith("namedtuple_") and "_tuple_new" in table:
            return None
        raise Unfit("runs code that belongs to no module")

    codes = [(marshal.dumps(code), module_name(table), lines) for code, (table, lines) in seen.codes.items()]
    tables = [(name, sorted(names)) for table, names in seen.globals() if (name := module_name(table))]
    packages = [each.package for each in seen.libraries]
    return pickle.dumps((codes, tables, sorted(seen.names), packages, seen.uses_whole))


class _SavedReads(Reads):
    """Its code objects are copies, which are equal to the originals. Raises KeyError if a module is not loaded."""

    def __init__(self, saved: bytes) -> None:
        super().__init__()
        codes, tables, names, packages, self.uses_whole = pickle.loads(saved)
        self.codes = {
            marshal.loads(code): (module_table(sys.modules[name]) if name else {}, run) for code, name, run in codes
        }
        self._globals = [(module_table(sys.modules[name]), set(spelt)) for name, spelt in tables]
        self.names = set(names)
        self.libraries = {library for each in packages if (library := libraries.of(each))}

    def globals(self) -> list[tuple[dict[str, Any], set[str]]]:
        return self._globals


def _generators(snapshot: Snapshot) -> list[Any]:
    return [*random_streams.shared_generators(), *snapshot.generators]


def write(pool: Pool, fetcher: Any, seen: Reads) -> None:
    """Call it before anything changes after the pool's fork. Raises Unfit if the pool cannot last.

    It takes a new snapshot from the saved lines, as a later worker will, so that both list objects in one order."""
    if not pool.memory_file:
        raise Unfit("has no file for shared memory")
    snapshot = Snapshot(fetcher, _SavedReads(reads := _saved(seen)))
    places = list(map(list(map(id, _generators(snapshot))).index, map(id, pool.draws.generators)))
    record = pickle.dumps(_Record(reads, fingerprint(snapshot), pool.layout, places, pool.draws.chosen_plan))
    data = record + len(record).to_bytes(_LENGTH_BYTES, "little")
    if os.pwrite(pool.memory_file.fileno(), data, pool.layout.memory_bytes) != len(data):
        raise Unfit("has no room in shared memory")


def _read(descriptor: int) -> _Record:
    end = os.fstat(descriptor).st_size - _LENGTH_BYTES
    length = int.from_bytes(os.pread(descriptor, _LENGTH_BYTES, end), "little")
    record: _Record = pickle.loads(os.pread(descriptor, length, end - length))
    return record


def resume(idle: IdlePool, fetcher: Any) -> tuple[Pool, Snapshot]:
    """Raises Unfit unless the helpers are alive and hold the same state as this process."""
    record = _read(idle.descriptors[0])
    snapshot = Snapshot(fetcher, _SavedReads(record.reads))
    if not idle.is_alive() or fingerprint(snapshot) != record.fingerprint:
        raise Unfit("has changed since the last epoch")
    generators = _generators(snapshot)
    draws = random_streams.Draws([generators[each] for each in record.generators])
    draws.follow(record.plan)
    memory, *channels = idle.take()
    memory_file = open(memory, "r+b", buffering=0)  # noqa: SIM115
    return Pool(record.layout, draws, [socket.socket(fileno=each) for each in channels], memory_file), snapshot
