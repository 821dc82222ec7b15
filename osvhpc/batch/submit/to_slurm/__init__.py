"""A request in the words of PBS, put into those of Slurm."""
