"""Brings either database up to this release's schema."""

import sqlalchemy as sql

from gitmd.ledger import schema


class LedgerError(RuntimeError):
    pass


def migrate(connection: sql.Connection) -> None:
    """The caller keeps other writers out, and commits."""
    found = sql.inspect(connection).has_table("alembic_version")
    revision = connection.scalar(sql.text("SELECT version_num FROM alembic_version")) if found else None
    if revision == schema.REVISION:
        return
    if revision and revision > schema.REVISION:
        raise LedgerError(f"it has schema {revision}, from a newer gitm; this one reads up to {schema.REVISION}")
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "gitmd.ledger:migrations")
    command.upgrade(settings, "head")
