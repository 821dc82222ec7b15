"""A job on one node: the ranks' proxies and the agent that boots their guest."""
