import sqlite3
from pathlib import Path

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from gitmd.ledger import records, schema
from gitmd.ledger.store import Ledger, LedgerError

KINDS = records.Record.__subclasses__()


def test_the_migrations_give_the_schema(tmp_path):
    Ledger(f"sqlite:///{tmp_path}/l.db").close()
    with sqlalchemy.create_engine(f"sqlite:///{tmp_path}/l.db").connect() as connection:
        context = MigrationContext.configure(connection)
        assert (context.get_current_revision(), compare_metadata(context, schema.metadata)) == (schema.REVISION, [])
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"
    assert (tmp_path / "l.db").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("kind", KINDS)
def test_records_and_tables_have_the_same_fields(kind):
    assert {*kind.model_fields, "unsent", "serial"} == set(schema.metadata.tables[kind.table].columns.keys())


@pytest.mark.parametrize("dump", sorted(Path(__file__).parent.glob("schema-*.sql")), ids=lambda path: path.name)
def test_a_ledger_of_each_schema_opens_whole(dump, tmp_path):
    with sqlite3.connect(tmp_path / "l.db") as old:
        old.executescript(dump.read_text())
        kinds = [kind for kind in KINDS if f"CREATE TABLE {kind.table} " in dump.read_text()]
        counts = [old.execute(f"SELECT count(*) FROM {kind.table}").fetchone()[0] for kind in kinds]
    ledger = Ledger(f"sqlite:///{tmp_path}/l.db")
    assert [len(ledger.find(kind)) for kind in kinds] == counts
    assert len(counts) >= 7 and all(counts)
    assert ledger.latest(records.Kept).settings == {"HOW": "fast"}


def test_a_transaction_that_fails_leaves_nothing(tmp_path):
    ledger = Ledger(f"sqlite:///{tmp_path}/l.db")
    with pytest.raises(KeyError), ledger.transaction():
        ledger.add(records.Allocation(id="1", uid=1))
        raise KeyError
    assert ledger.find(records.Allocation) == []


def test_a_database_password_is_not_repeated():
    with pytest.raises(LedgerError, match="only a SQLite file") as error:
        Ledger("postgresql://gitm:HUSH@localhost/gitm")
    assert "HUSH" not in str(error.value)
