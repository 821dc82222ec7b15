"""A test node's first process. When its input closes it ends, and takes the whole node along."""

import signal
import sys

signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # orphans are then reaped
print("up", flush=True)
sys.stdin.read()
