"""What the loader lever gains on a dataset of each common library."""
