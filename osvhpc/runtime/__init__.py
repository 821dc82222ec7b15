"""The C that runs in guests, which ships as source, and what it shares with Python."""
