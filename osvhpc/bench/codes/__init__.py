"""Real programs, run on bare metal and in guests, and their results compared."""
