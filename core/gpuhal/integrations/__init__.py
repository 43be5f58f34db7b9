"""gpuhal for other programs: import `prometheus`, `slurm` or `ray` from here."""
