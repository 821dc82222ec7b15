"""Attaches a restored rank to a new launcher.

A rank proxy keeps a transcript of all that its rank and the launcher say to each other. The agent
repeats the rank's side to the new launcher, which then knows what the old one knew, and carries
the connection from there on. The rank keeps its old name, so the agent translates.
"""
