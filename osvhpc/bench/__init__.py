"""Measurements, always beside bare metal's from the same run."""
