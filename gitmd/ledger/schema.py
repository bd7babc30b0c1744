"""The tables as they are now. Each change needs a migration; a test compares the two."""

from typing import Any

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Index, Integer, MetaData, String, Table, false, text

REVISION = "0004"
_SUCCEEDED = "exit_status = 0 AND gpu_s > tuning_gpu_s"  # on a GPU, and with more than trials
metadata = MetaData()


def _partial(name: str, where: str, *columns: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


def _records(name: str, *parts: Any) -> Table:
    return Table(
        name,
        metadata,
        *parts,
        Column("unsent", Integer, nullable=False, server_default="1"),  # a node's changes that are not yet shared
        Column("serial", BigInteger),  # in the shared database: its place in the order in which nodes fetch
        _partial(f"{name}_unsent", "unsent > 0", "started"),
        _partial(f"{name}_by_serial", "serial IS NOT NULL", "serial"),
    )


marks = Table("marks", metadata, Column("id", String, primary_key=True), Column("value", BigInteger, nullable=False))
allocations = _records(
    "allocations",
    Column("id", String, primary_key=True),
    Column("uid", BigInteger, nullable=False),
    Column("account", String),
    Column("partition", String),
    Column("started", Double, nullable=False),
    Column("ended", Double),
    _partial("allocations_open", "ended IS NULL", "uid", "partition", "account", "ended"),
)
shapes = _records(
    "shapes",
    Column("id", String, primary_key=True),
    Column("uid", BigInteger, nullable=False),
    Column("policy", String),
    Column("entry", String, nullable=False),
    Column("options", JSON, nullable=False),
    Column("started", Double, nullable=False),
    Index("shapes_by_entry", "uid", "entry", "started"),
)
runs = _records(
    "runs",
    Column("id", String, primary_key=True),
    Column("uid", BigInteger, nullable=False),
    Column("node", String, nullable=False),
    Column("job_id", String),
    Column("step", String),
    Column("account", String),
    Column("partition", String),
    Column("slurm", JSON(none_as_null=True)),
    Column("parent", String),
    Column("door", String, nullable=False),
    Column("mode", String, nullable=False),
    Column("shape", String, nullable=False),
    Column("entry", String, nullable=False),
    Column("context_id", String, nullable=False),
    Column("context", JSON, nullable=False),
    Column("proof", String, nullable=False),
    Column("spool", String),
    Column("kept", String),
    Column("settings", JSON, nullable=False),
    Column("applied", JSON, nullable=False),
    Column("speedup", Double),
    Column("live", JSON, nullable=False),
    Column("tolerance", Double),
    Column("search", String),
    Column("trials", Integer, nullable=False),
    Column("tuning_s", Double, nullable=False),
    Column("profile_source", String),
    Column("profile", JSON(none_as_null=True)),
    Column("telemetry", JSON, nullable=False),
    Column("model", JSON(none_as_null=True)),
    Column("notes", JSON, nullable=False),
    Column("started", Double, nullable=False),
    Column("ended", Double),
    Column("untuned_s", Double),
    Column("exit_status", Integer),
    Column("signal", Integer),
    Column("basis", String, nullable=False),
    Column("gpu_s", Double, nullable=False),
    Column("saved_gpu_s", Double, nullable=False),
    Column("tuning_gpu_s", Double, nullable=False),
    Column("gpu_power_w", Double),
    Column("any_random", Boolean, nullable=False, server_default=false()),
    Column("array_id", String),
    Column("array_index", String),
    _partial("runs_by_array", "array_id IS NOT NULL", "array_id", "array_index"),
    Index("runs_by_shape", "shape", "started"),
    _partial("runs_by_profile", "profile_source IS NOT NULL", "shape", "context_id", "profile_source", "started"),
    _partial("runs_by_any_profile", "profile_source IS NOT NULL", "shape", "profile_source", "started"),
    _partial("runs_without_settings", f"{_SUCCEEDED} AND speedup IS NULL", "shape", "context_id", "started"),
    _partial("runs_with_settings", f"{_SUCCEEDED} AND speedup IS NOT NULL", "shape", "started"),
    Index("runs_by_job", "job_id"),
    Index("runs_by_time", "started"),
    _partial("runs_open", "ended IS NULL", "started"),
)
totals = Table(  # of runs on a GPU; triggers keep it
    "totals",
    metadata,
    Column("shape", String, primary_key=True),
    Column("account", String, primary_key=True),
    Column("basis", String, primary_key=True),
    Column("uid", BigInteger, primary_key=True),
    Column("partition", String, primary_key=True),
    Column("week", Integer, primary_key=True),
    Column("runs", Integer, nullable=False),
    Column("gpu_s", Double, nullable=False),
    Column("saved_gpu_s", Double, nullable=False),
    Column("tuning_gpu_s", Double, nullable=False),
    Column("powered", Integer, nullable=False),  # runs whose power is known
    Column("saved_j", Double, nullable=False),
    Column("tuning_j", Double, nullable=False),
    sqlite_with_rowid=False,
)
searches = _records(
    "searches",
    Column("id", String, primary_key=True),
    Column("uid", BigInteger, nullable=False),
    Column("shape", String, nullable=False),
    Column("context_id", String, nullable=False),
    Column("proof", String, nullable=False),
    Column("min_gain", Double, nullable=False),
    Column("complete", Boolean, nullable=False),
    Column("blocks", Integer, nullable=False),
    Column("stalled_budget_s", Double, nullable=False),
    Column("note", String),
    Column("epoch", Integer, nullable=False, server_default="0"),
    Column("edited", Double, nullable=False, server_default="0"),
    Column("started", Double, nullable=False),
    Index("searches_by_shape", "shape", "context_id", "proof", "started"),
)
trials = _records(
    "trials",
    Column("id", String, primary_key=True),
    Column("uid", BigInteger, nullable=False),
    Column("shape", String, nullable=False),
    Column("search", String, nullable=False),
    Column("run", String, nullable=False),
    Column("levers", JSON, nullable=False),
    Column("settings", JSON, nullable=False),
    Column("stage", String, nullable=False),
    Column("verdict", String, nullable=False),
    Column("reason", String, nullable=False),
    Column("speedup", Double),
    Column("interval", JSON(none_as_null=True)),
    Column("timings", JSON, nullable=False),
    Column("evidence", JSON, nullable=False),
    Column("self_reported", Boolean, nullable=False),
    Column("started", Double, nullable=False),
    Index("trials_by_search", "search"),
    Index("trials_by_shape", "shape"),
)
kept = _records(
    "kept",
    Column("id", String, primary_key=True),
    Column("uid", BigInteger, nullable=False),
    Column("shape", String, nullable=False),
    Column("search", String, nullable=False),
    Column("context", JSON, nullable=False),
    Column("proof", String, nullable=False),
    Column("levers", JSON, nullable=False),
    Column("settings", JSON, nullable=False),
    Column("speedup", Double, nullable=False),
    Column("interval", JSON, nullable=False),
    Column("identical", Boolean, nullable=False),
    Column("portable", Boolean, nullable=False),
    Column("state", String, nullable=False),
    Column("barred", String),
    Column("epoch", Integer, nullable=False, server_default="0"),
    Column("confirmed", Boolean, nullable=False, server_default=false()),
    Column("replays", JSON(none_as_null=True)),
    Column("started", Double, nullable=False),
    Index("kept_by_shape", "shape", "started"),
)
audit = _records(
    "audit",
    Column("id", String, primary_key=True),
    Column("uid", BigInteger, nullable=False),
    Column("node", String, nullable=False),
    Column("action", String, nullable=False),
    Column("shape", String),
    Column("kept", String),
    Column("owner", BigInteger),
    Column("reason", String),
    Column("detail", JSON, nullable=False),
    Column("started", Double, nullable=False),
)
inputs = _records(
    "inputs",
    Column("id", String, primary_key=True),
    Column("uid", BigInteger, nullable=False),
    Column("shape", String, nullable=False),
    Column("basis", String, nullable=False),
    Column("label", String, nullable=False),
    Column("sealed", String, nullable=False),
    Column("started", Double, nullable=False),
    Index("inputs_by_shape", "shape", "basis", "started"),
)
