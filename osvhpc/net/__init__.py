"""What joins a job's nodes and guests: addresses, agents' connections, and the switch."""
