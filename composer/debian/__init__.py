"""Builds the small Debian cloud image."""
