"""All that gitm asks of Slurm, and what it reads of Slurm's files and cgroups."""
