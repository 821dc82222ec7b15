"""A job's records and folders."""
