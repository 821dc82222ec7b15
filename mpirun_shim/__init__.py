"""The mpirun and mpiexec front ends, which hand over to the user's own mpirun."""
