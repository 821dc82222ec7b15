"""A persistent job: its agents on all nodes, and the interception of its mpirun lines."""
