"""A run's place in a job array, and an index for finding a user's other shapes of one program."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    if op.get_bind().dialect.name != "sqlite":
        op.execute("SET LOCAL statement_timeout = 0")
    op.create_index("shapes_by_entry", "shapes", ["uid", "entry", "started"])
    for name in ("array_id", "array_index"):
        op.add_column("runs", sa.Column(name, sa.String))
    where = sa.text("array_id IS NOT NULL")
    op.create_index("runs_by_array", "runs", ["array_id", "array_index"], sqlite_where=where, postgresql_where=where)
