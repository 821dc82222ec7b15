"""A job on one node: the ranks' stand-ins and the agent that boots their guest."""
