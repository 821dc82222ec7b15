"""Composed images: planning, writing and reading them."""
