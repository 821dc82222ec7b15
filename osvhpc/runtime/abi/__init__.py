"""What C and Python must agree on, written once: the system calls and the wire records."""
