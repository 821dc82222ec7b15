"""The packages that this user has."""
