"""A node's own SQLite file. Opening it brings it up to this release's schema.

Statements are built once and go straight through the driver: a launch waits for a dozen, and SQLAlchemy would
double each.
"""

import collections
import contextlib
import fcntl
import functools
import json
import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import sqlalchemy as sql
from pydantic_core import from_json, to_jsonable_python
from sqlalchemy.dialects import sqlite

from gitmd.ledger import life, schema
from gitmd.ledger.migrate import LedgerError, migrate
from gitmd.ledger.reader import Reader, best_profile, fields
from gitmd.ledger.records import Kept, Record, Run, Search

__all__ = ["Ledger", "LedgerError"]
R = TypeVar("R", bound=Record)
_Query = tuple[str, dict[str, Any]]


def _compiled(statement: sql.ClauseElement) -> _Query:
    compiled = statement.compile(dialect=sqlite.dialect(paramstyle="named"))
    return str(compiled), dict(compiled.params or {})


@functools.lru_cache(maxsize=256)
def _select(table_name: str, names: tuple[tuple[str, bool], ...], limit: int | None) -> _Query:
    table = schema.metadata.tables[table_name]
    terms = (table.c[name].is_(None) if null else table.c[name] == sql.bindparam(name) for name, null in names)
    return _compiled(sql.select(*fields(table)).where(*terms).order_by(table.c.started.desc()).limit(limit))


@functools.cache
def _profiled(any_context: bool) -> _Query:
    return _compiled(best_profile(sql.bindparam("shape"), None if any_context else sql.bindparam("context")))


@functools.cache
def _known(limit: int) -> _Query:
    kept = schema.kept.c
    columns = (sql.null() if column is kept.replays else column for column in fields(schema.kept))
    query = sql.select(*columns).where(kept.shape == sql.bindparam("shape"))
    return _compiled(query.order_by(kept.state != "pinned", kept.started.desc()).limit(limit))


@functools.cache
def _columns(table_name: str) -> dict[str, bool]:
    """Each name, and whether it holds JSON."""
    return {each.name: isinstance(each.type, sql.JSON) for each in fields(schema.metadata.tables[table_name])}


@functools.cache
def _insert(table_name: str) -> str:
    names = (*_columns(table_name), "unsent")
    quoted, marks = ", ".join(f'"{name}"' for name in names), ", ".join("?" * len(names))
    return f"INSERT INTO {table_name} ({quoted}) VALUES ({marks}) ON CONFLICT (id) DO NOTHING"


@functools.lru_cache(maxsize=256)
def _update(table_name: str, names: tuple[str, ...]) -> str:
    assignments = "".join(f'"{name}" = ?, ' for name in names)
    return f"UPDATE {table_name} SET {assignments}unsent = unsent + ? WHERE id = ?"


def _encoded(table_name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    is_json = _columns(table_name)
    return {name: json.dumps(v) if is_json[name] and v is not None else v for name, v in values.items()}


class Ledger:
    """One connection, shared by threads. Calls made inside `transaction` commit together."""

    def __init__(self, url: str) -> None:
        self._lock = threading.RLock()
        self.added = collections.Counter[int]()  # records by user, since this was opened
        try:
            address = sql.make_url(url)
            if address.get_backend_name() != "sqlite" or not address.database:
                raise LedgerError("only a SQLite file is supported, as in sqlite:////var/lib/gitm/ledger.db")
            Path(address.database).touch(0o600)
            options = {"check_same_thread": False, "isolation_level": None, "timeout": 5}
            self._engine = sql.create_engine(address, connect_args=options, poolclass=sql.NullPool)
            self._connection = self._engine.connect()
            self._driver = cast(sqlite3.Connection, self._connection.connection.driver_connection)
            with open(os.open(f"{address.database}.lock", os.O_CREAT | os.O_RDONLY, 0o600)) as guard:
                fcntl.flock(guard, fcntl.LOCK_EX)  # several `gitm run` may meet a new ledger together
                self._driver.execute("PRAGMA journal_mode=WAL")
                self._driver.execute("PRAGMA synchronous=NORMAL")
                with self._connection.begin(), self.transaction():
                    migrate(self._connection)
        except (sql.exc.SQLAlchemyError, sqlite3.Error, OSError, LedgerError) as error:
            shown = url if url.startswith("sqlite") else url.partition(":")[0]
            raise LedgerError(f"cannot open the ledger {shown}: {getattr(error, 'orig', error)}") from None

    def close(self) -> None:
        with self._lock:
            self._connection.close()
            self._engine.dispose()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock:
            if self._driver.in_transaction:
                yield
                return
            self._driver.execute("BEGIN IMMEDIATE")  # a later upgrade to writing could not wait
            with self._driver:
                yield

    @contextlib.contextmanager
    def reader(self) -> Iterator[Reader]:
        """One moment's state, on a connection of its own, so that no launch waits for a long query."""
        with self._engine.connect() as connection:
            connection.exec_driver_sql("BEGIN")
            yield Reader(connection)

    def execute(self, statement: sql.ClauseElement) -> int:
        """For housekeeping, which other nodes need not hear of. Returns the number of rows changed."""
        query = _compiled(statement)
        with self.transaction():
            return int(self._driver.execute(*query).rowcount)

    def add(self, record: Record, unsent: bool = True) -> None:
        row = _encoded(record.table, record.model_dump(mode="json"))
        with self.transaction():
            self._driver.execute(_insert(record.table), (*map(row.get, _columns(record.table)), unsent))
            self.added[record.uid] += unsent

    def _write(self, record: Record, changes: Mapping[str, object], unsent: bool) -> None:
        row = _encoded(record.table, to_jsonable_python(changes))
        self._driver.execute(_update(record.table, tuple(row)), (*row.values(), unsent, record.id))

    def update(self, record: R, **changes: object) -> R:
        """Kept settings and searches change as `life` allows, from what is stored now."""
        with self.transaction():
            if isinstance(record, Kept | Search):
                record = cast(R, self.latest(type(record), id=record.id) or record)
                changes = life.revise(record, changes)
            self._write(record, changes, True)
        return record.model_copy(update=changes)

    def receive(self, record: R) -> R | None:
        """Takes in the shared database's copy. Returns the result if it is news here."""
        with self.transaction():
            if not isinstance(record, Kept | Search) or not (own := self.latest(type(record), id=record.id)):
                self.add(record, unsent=False)
                return record
            joined: Any = life.join(own, record)
            if joined == own:
                return None
            self._write(own, {name: value for name, value in joined if value != getattr(own, name)}, False)
            return joined  # type: ignore[no-any-return]

    def acknowledge(self, table_name: str, sent: Mapping[str, int]) -> None:
        """`sent`: each id's count of changes when it was read. One that has changed since stays unsent."""
        with self.transaction():
            self._driver.executemany(f"UPDATE {table_name} SET unsent = 0 WHERE id = ? AND unsent = ?", sent.items())

    def mark(self, name: str, value: int) -> None:
        with self.transaction():
            self._driver.execute("REPLACE INTO marks VALUES (?, ?)", (name, value))

    def remove(self, record: Record) -> None:
        with self.transaction():
            self._driver.execute(f"DELETE FROM {record.table} WHERE id = ?", (record.id,))

    def _read(self, kind: type[R], query: _Query, values: dict[str, Any]) -> list[R]:
        with self._lock:
            rows = self._driver.execute(query[0], query[1] | values).fetchall()
        columns = _columns(kind.table).items()
        decoded = (
            {
                name: from_json(value) if is_json and value else value
                for (name, is_json), value in zip(columns, row, strict=True)
            }
            for row in rows
        )
        return list(map(kind.model_validate, decoded))

    def find(self, kind: type[R], limit: int | None = None, **equal: object) -> list[R]:
        """Newest first."""
        names = tuple((name, value is None) for name, value in equal.items())
        return self._read(kind, _select(kind.table, names, limit), equal)

    def latest(self, kind: type[R], **equal: object) -> R | None:
        return next(iter(self.find(kind, 1, **equal)), None)

    def known(self, shape: str, limit: int) -> list[Kept]:
        """What a launch chooses from: the pinned first, then the newest. Their `replays` are left out, for speed."""
        return self._read(Kept, _known(limit), {"shape": shape})

    def profiled(self, shape: str, context_id: str | None = None) -> Run | None:
        """The run with the shape's best profile: the latest from a window, else the latest from a trial."""
        return next(iter(self._read(Run, _profiled(context_id is None), {"shape": shape, "context": context_id})), None)

    def places(self, uid: int) -> list[tuple[str | None, str | None]]:
        """The partitions and accounts of the user's open allocations."""
        query = 'SELECT DISTINCT "partition", account FROM allocations WHERE uid = ? AND ended IS NULL'
        with self._lock:
            return self._driver.execute(query, (uid,)).fetchall()

    def count(self, kind: type[R], **equal: object) -> int:
        query = sql.select(sql.func.count()).select_from(schema.metadata.tables[kind.table]).filter_by(**equal)
        with self._lock:
            return int(self._driver.execute(*_compiled(query)).fetchone()[0])
