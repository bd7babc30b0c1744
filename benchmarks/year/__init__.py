"""A year of weekly jobs on a made-up clock and GPU, through the real decision code, tuner and ledger."""
