"""The command line: a module for each verb. Only front ends print or exit."""
