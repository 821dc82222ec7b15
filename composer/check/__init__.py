"""Whether a program can run on OSv."""
