"""A job that has a script: its agents on all nodes, and the interception of its mpirun lines."""
