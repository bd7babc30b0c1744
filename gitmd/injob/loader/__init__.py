"""The `loader` lever: worker processes that fetch a DataLoader's batches ahead."""
