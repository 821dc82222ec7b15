"""The messages between a job's processes, a module for each dialogue. See docs/protocols.md.

A change that an earlier osvhpc would misread needs a new net.connections.VERSION.
"""
