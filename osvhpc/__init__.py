"""Run unmodified MPI programs in OSv unikernel or Linux guests."""

__version__ = "0.1.0"
