"""Adds an index for finding a user's other shapes of one program."""

from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_index("shapes_by_entry", "shapes", ["uid", "entry", "started"])
