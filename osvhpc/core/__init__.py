"""Types, errors, settings and files that every other layer uses."""
