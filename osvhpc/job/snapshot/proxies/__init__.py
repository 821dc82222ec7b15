"""Saves and restores what a node's proxies hold for their guests. These modules block, so an agent
calls them on a thread."""
