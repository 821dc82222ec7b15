"""Batch systems: their allocations, submission and hooks."""
