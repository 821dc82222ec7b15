"""What joins a job's nodes and guests: addresses, lines between agents, and the switch."""
