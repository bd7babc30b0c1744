"""One file for each small lever."""
