"""ELF files, and the libraries that the dynamic loader would load."""
