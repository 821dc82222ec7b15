"""Saving, restoring and migrating guests, and the coordinator that leads each step."""
