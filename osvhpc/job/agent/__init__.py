"""A node's agent: its guest slots, and the launches that run in them."""
