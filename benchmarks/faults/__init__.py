"""Job steps through real Slurm under seeded faults; docs/faults.md describes it."""
