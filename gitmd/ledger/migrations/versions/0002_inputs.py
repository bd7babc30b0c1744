"""The files that trials read, and whether a run may draw other random numbers."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("runs", sa.Column("any_random", sa.Boolean, nullable=False, server_default=sa.false()))
    op.create_table(
        "inputs",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("uid", sa.BigInteger, nullable=False),
        sa.Column("shape", sa.String, nullable=False),
        sa.Column("basis", sa.String, nullable=False),
        sa.Column("label", sa.String, nullable=False),
        sa.Column("sealed", sa.String, nullable=False),
        sa.Column("started", sa.Double, nullable=False),
        sa.Column("unsent", sa.Integer, nullable=False, server_default="1"),
        sa.Column("serial", sa.BigInteger),
    )
    op.create_index("inputs_by_shape", "inputs", ["shape", "basis", "started"])
    for name, where, column in (("unsent", "unsent > 0", "started"), ("by_serial", "serial IS NOT NULL", "serial")):
        op.create_index(
            f"inputs_{name}", "inputs", [column], sqlite_where=sa.text(where), postgresql_where=sa.text(where)
        )
