"""A job's part of one node: its guest slots, and the launches that run in them."""
