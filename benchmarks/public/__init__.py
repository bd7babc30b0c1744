"""Public programs, unchanged, through real srun. docs/benchmarks.md gives the method."""
