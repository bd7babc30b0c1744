"""Withdraws the savings that applied a speed-up to a whole run, and adds indexes for runs with and without settings.

What those runs really saved was not recorded, so it cannot be worked out again. Each keeps its old figure in a note.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

# The JSON list of notes is extended as text, which both databases can do whatever the notes hold.
NOTES = """
    CASE WHEN CAST(notes AS TEXT) = '[]' THEN '['
    ELSE substr(CAST(notes AS TEXT), 1, length(CAST(notes AS TEXT)) - 1) || ', ' END
    || '"its saving of ' || CAST(round(saved_gpu_s) AS BIGINT)
    || ' GPU-seconds was withdrawn: an earlier gitm applied the speed-up to the whole run"]'
"""


def upgrade() -> None:
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    if not is_sqlite:
        op.execute("SET LOCAL statement_timeout = 0")
    notes = NOTES if is_sqlite else f"CAST({NOTES} AS JSON)"
    op.execute(f"UPDATE runs SET notes = {notes}, saved_gpu_s = 0 WHERE saved_gpu_s <> 0")
    op.execute("UPDATE totals SET saved_gpu_s = 0, saved_j = 0")  # the triggers leave rounding errors
    for name, speedup, columns in (
        ("runs_without_settings", "NULL", ["shape", "context_id", "started"]),
        ("runs_with_settings", "NOT NULL", ["shape", "started"]),
    ):
        where = sa.text(f"exit_status = 0 AND gpu_s > tuning_gpu_s AND speedup IS {speedup}")
        op.create_index(name, "runs", columns, sqlite_where=where, postgresql_where=where)
