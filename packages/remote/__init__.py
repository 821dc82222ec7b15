"""Repositories: listing, downloading and publishing."""
