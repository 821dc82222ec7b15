"""Reads what agents record of their jobs, and shows it to people and to monitoring systems."""
