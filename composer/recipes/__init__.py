"""Builds packages from the software that the host has installed."""
