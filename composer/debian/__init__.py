"""Builds the small Debian cloud disk."""
