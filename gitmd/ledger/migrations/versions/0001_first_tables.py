"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

VIEWS = {
    "gitm_runs": """
        SELECT id, job_id, step, node, uid, account, "partition", shape, entry, mode, started, ended, exit_status,
            kept, speedup, tuning_s, gpu_s / 3600 AS gpu_hours
        FROM runs""",
    "gitm_settings": """
        SELECT k.id, k.uid, k.shape, s.entry, s.policy, k.levers, k.settings, k.speedup, k."interval", k.state,
            k.barred, k.confirmed, k.started
        FROM kept k LEFT JOIN shapes s ON s.id = k.shape""",
    "gitm_trials": """
        SELECT id, uid, shape, run, levers, settings, stage, verdict, reason, speedup, started FROM trials""",
    "gitm_savings": """
        SELECT shape, uid, nullif(account, '') AS account, sum(runs) AS runs, sum(gpu_s) / 3600 AS gpu_hours,
            sum(saved) / 3600 AS saved_gpu_hours, sum(tuning_gpu_s) / 3600 AS tuning_gpu_hours,
            sum(saved - tuning_gpu_s) / 3600 AS net_gpu_hours
        FROM (
            SELECT shape, uid, account, runs, gpu_s, tuning_gpu_s, CASE WHEN EXISTS (
                SELECT 1 FROM kept k
                WHERE k.shape = t.shape AND k.barred IS NOT NULL AND replace(t.basis, k.id, '') <> t.basis
            ) THEN 0 ELSE saved_gpu_s END AS saved
            FROM totals t
        ) AS standing
        GROUP BY shape, uid, account""",
    "gitm_audit": "SELECT id, started, uid, node, action, shape, kept, owner, reason, detail FROM audit",
}


def _partial(name: str, table: str, where: str, *columns: str) -> None:
    op.create_index(name, table, list(columns), sqlite_where=sa.text(where), postgresql_where=sa.text(where))


def _counting(row: str, sign: int, second: str) -> str:
    """Statements that add the run NEW to the totals, or take the run OLD out."""
    keys = {name: f"{row}.{name}" for name in ("shape", "basis", "uid")}
    keys |= {name: f"coalesce({row}.{name}, '')" for name in ("account", '"partition"')}
    keys["week"] = f"(CAST({second}({row}.started) AS BIGINT) + 259200) / 604800"
    sums = {"runs": "1", "powered": f"CASE WHEN {row}.gpu_power_w IS NULL THEN 0 ELSE 1 END"}
    sums |= {name: f"{row}.{name}" for name in ("gpu_s", "saved_gpu_s", "tuning_gpu_s")}
    sums |= {f"{name}_j": f"coalesce({row}.{name}_gpu_s * {row}.gpu_power_w, 0)" for name in ("saved", "tuning")}
    values = ", ".join((*keys.values(), *(f"{sign} * {value}" for value in sums.values())))
    added = ", ".join(f"{name} = totals.{name} + excluded.{name}" for name in sums)
    same = " AND ".join(f"{name} = {value}" for name, value in keys.items())
    return (
        f"INSERT INTO totals ({', '.join(keys | sums)}) VALUES ({values})"
        f" ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {added};"
    ) + (f" DELETE FROM totals WHERE runs = 0 AND {same};" if sign < 0 else "")


def _keep_totals() -> None:
    update = 'UPDATE OF shape, account, "partition", basis, started, gpu_s, saved_gpu_s, tuning_gpu_s, gpu_power_w'
    for event, row, sign in (("INSERT", "NEW", 1), (update, "OLD", -1), (update, "NEW", 1), ("DELETE", "OLD", -1)):
        name = f"totals_{event[:6]}_{row}".lower()
        head = f"CREATE TRIGGER {name} AFTER {event} ON runs FOR EACH ROW WHEN ({row}.gpu_s > 0)"
        if op.get_bind().dialect.name == "sqlite":
            op.execute(f"{head} BEGIN {_counting(row, sign, '')} END")
        else:
            body = f"BEGIN {_counting(row, sign, 'floor')} RETURN NULL; END"
            op.execute(f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS $$ {body} $$")
            op.execute(f"{head} EXECUTE FUNCTION {name}()")


def upgrade() -> None:
    op.create_table(
        "allocations",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("uid", sa.BigInteger(), nullable=False),
        sa.Column("account", sa.String(), nullable=True),
        sa.Column("partition", sa.String(), nullable=True),
        sa.Column("started", sa.Double(), nullable=False),
        sa.Column("ended", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "kept",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("uid", sa.BigInteger(), nullable=False),
        sa.Column("shape", sa.String(), nullable=False),
        sa.Column("search", sa.String(), nullable=False),
        sa.Column("context", sa.JSON(), nullable=False),
        sa.Column("proof", sa.String(), nullable=False),
        sa.Column("levers", sa.JSON(), nullable=False),
        sa.Column("settings", sa.JSON(), nullable=False),
        sa.Column("speedup", sa.Double(), nullable=False),
        sa.Column("interval", sa.JSON(), nullable=False),
        sa.Column("identical", sa.Boolean(), nullable=False),
        sa.Column("portable", sa.Boolean(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("barred", sa.String(), nullable=True),
        sa.Column("epoch", sa.Integer(), server_default="0", nullable=False),
        sa.Column("confirmed", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("replays", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("started", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("kept_by_shape", "kept", ["shape", "started"], unique=False)
    op.create_table(
        "runs",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("uid", sa.BigInteger(), nullable=False),
        sa.Column("node", sa.String(), nullable=False),
        sa.Column("job_id", sa.String(), nullable=True),
        sa.Column("step", sa.String(), nullable=True),
        sa.Column("account", sa.String(), nullable=True),
        sa.Column("partition", sa.String(), nullable=True),
        sa.Column("slurm", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("parent", sa.String(), nullable=True),
        sa.Column("door", sa.String(), nullable=False),
        sa.Column("mode", sa.String(), nullable=False),
        sa.Column("shape", sa.String(), nullable=False),
        sa.Column("entry", sa.String(), nullable=False),
        sa.Column("context_id", sa.String(), nullable=False),
        sa.Column("context", sa.JSON(), nullable=False),
        sa.Column("proof", sa.String(), nullable=False),
        sa.Column("spool", sa.String(), nullable=True),
        sa.Column("kept", sa.String(), nullable=True),
        sa.Column("settings", sa.JSON(), nullable=False),
        sa.Column("applied", sa.JSON(), nullable=False),
        sa.Column("speedup", sa.Double(), nullable=True),
        sa.Column("live", sa.JSON(), nullable=False),
        sa.Column("tolerance", sa.Double(), nullable=True),
        sa.Column("search", sa.String(), nullable=True),
        sa.Column("trials", sa.Integer(), nullable=False),
        sa.Column("tuning_s", sa.Double(), nullable=False),
        sa.Column("profile_source", sa.String(), nullable=True),
        sa.Column("profile", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("telemetry", sa.JSON(), nullable=False),
        sa.Column("model", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("notes", sa.JSON(), nullable=False),
        sa.Column("started", sa.Double(), nullable=False),
        sa.Column("ended", sa.Double(), nullable=True),
        sa.Column("untuned_s", sa.Double(), nullable=True),
        sa.Column("exit_status", sa.Integer(), nullable=True),
        sa.Column("signal", sa.Integer(), nullable=True),
        sa.Column("basis", sa.String(), nullable=False),
        sa.Column("gpu_s", sa.Double(), nullable=False),
        sa.Column("saved_gpu_s", sa.Double(), nullable=False),
        sa.Column("tuning_gpu_s", sa.Double(), nullable=False),
        sa.Column("gpu_power_w", sa.Double(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("runs_by_job", "runs", ["job_id"], unique=False)
    _partial(
        "runs_by_profile", "runs", "profile_source IS NOT NULL", "shape", "context_id", "profile_source", "started"
    )
    _partial("runs_by_any_profile", "runs", "profile_source IS NOT NULL", "shape", "profile_source", "started")
    _partial("allocations_open", "allocations", "ended IS NULL", "uid", "partition", "account", "ended")
    _partial("runs_open", "runs", "ended IS NULL", "started")
    op.create_index("runs_by_time", "runs", ["started"], unique=False)
    op.create_index("runs_by_shape", "runs", ["shape", "started"], unique=False)
    op.create_table(
        "searches",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("uid", sa.BigInteger(), nullable=False),
        sa.Column("shape", sa.String(), nullable=False),
        sa.Column("context_id", sa.String(), nullable=False),
        sa.Column("proof", sa.String(), nullable=False),
        sa.Column("min_gain", sa.Double(), nullable=False),
        sa.Column("complete", sa.Boolean(), nullable=False),
        sa.Column("blocks", sa.Integer(), nullable=False),
        sa.Column("stalled_budget_s", sa.Double(), nullable=False),
        sa.Column("note", sa.String(), nullable=True),
        sa.Column("epoch", sa.Integer(), server_default="0", nullable=False),
        sa.Column("edited", sa.Double(), server_default="0", nullable=False),
        sa.Column("started", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("searches_by_shape", "searches", ["shape", "context_id", "proof", "started"], unique=False)
    op.create_table(
        "shapes",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("uid", sa.BigInteger(), nullable=False),
        sa.Column("policy", sa.String(), nullable=True),
        sa.Column("entry", sa.String(), nullable=False),
        sa.Column("options", sa.JSON(), nullable=False),
        sa.Column("started", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "trials",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("uid", sa.BigInteger(), nullable=False),
        sa.Column("shape", sa.String(), nullable=False),
        sa.Column("search", sa.String(), nullable=False),
        sa.Column("run", sa.String(), nullable=False),
        sa.Column("levers", sa.JSON(), nullable=False),
        sa.Column("settings", sa.JSON(), nullable=False),
        sa.Column("stage", sa.String(), nullable=False),
        sa.Column("verdict", sa.String(), nullable=False),
        sa.Column("reason", sa.String(), nullable=False),
        sa.Column("speedup", sa.Double(), nullable=True),
        sa.Column("interval", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("timings", sa.JSON(), nullable=False),
        sa.Column("evidence", sa.JSON(), nullable=False),
        sa.Column("self_reported", sa.Boolean(), nullable=False),
        sa.Column("started", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("trials_by_search", "trials", ["search"], unique=False)
    op.create_index("trials_by_shape", "trials", ["shape"], unique=False)
    op.create_table(
        "audit",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("uid", sa.BigInteger(), nullable=False),
        sa.Column("node", sa.String(), nullable=False),
        sa.Column("action", sa.String(), nullable=False),
        sa.Column("shape", sa.String(), nullable=True),
        sa.Column("kept", sa.String(), nullable=True),
        sa.Column("owner", sa.BigInteger(), nullable=True),
        sa.Column("reason", sa.String(), nullable=True),
        sa.Column("detail", sa.JSON(), nullable=False),
        sa.Column("started", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "marks",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("value", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "totals",
        sa.Column("shape", sa.String(), nullable=False),
        sa.Column("account", sa.String(), nullable=False),
        sa.Column("basis", sa.String(), nullable=False),
        sa.Column("uid", sa.BigInteger(), nullable=False),
        sa.Column("partition", sa.String(), nullable=False),
        sa.Column("week", sa.Integer(), nullable=False),
        sa.Column("runs", sa.Integer(), nullable=False),
        sa.Column("gpu_s", sa.Double(), nullable=False),
        sa.Column("saved_gpu_s", sa.Double(), nullable=False),
        sa.Column("tuning_gpu_s", sa.Double(), nullable=False),
        sa.Column("powered", sa.Integer(), nullable=False),
        sa.Column("saved_j", sa.Double(), nullable=False),
        sa.Column("tuning_j", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("shape", "account", "basis", "uid", "partition", "week"),
        sqlite_with_rowid=False,
    )
    _keep_totals()
    for table in ("allocations", "audit", "kept", "runs", "searches", "shapes", "trials"):
        op.add_column(table, sa.Column("unsent", sa.Integer(), server_default="1", nullable=False))
        op.add_column(table, sa.Column("serial", sa.BigInteger(), nullable=True))
        _partial(f"{table}_unsent", table, "unsent > 0", "started")
        _partial(f"{table}_by_serial", table, "serial IS NOT NULL", "serial")
    for name, query in VIEWS.items():
        op.execute(f"CREATE VIEW {name} AS {query}")
