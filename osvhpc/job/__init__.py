"""A job's processes (rank proxies, node agents, the leader), their messages and their state."""
