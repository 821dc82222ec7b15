"""Submitting a job script to Torque or Slurm."""
