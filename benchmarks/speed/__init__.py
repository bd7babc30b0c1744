"""Unchanged programs with and without gitm, through real srun."""
