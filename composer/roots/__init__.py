"""Roots: a container image or a root folder, prepared as one file that ranks see as `/`."""
