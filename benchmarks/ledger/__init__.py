"""The ledger at scale: a million runs, and 500 nodes on one PostgreSQL."""
