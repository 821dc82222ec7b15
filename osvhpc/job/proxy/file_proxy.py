"""The process that serves the host's files to a Linux guest, for the FUSE server in there.

It makes the guest's calls just as a rank proxy does, and ends when the guest's connection does.
"""

from __future__ import annotations

import os
import resource
import socket

from osvhpc.job.proxy.relay import Relay


def main(connection: int) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # it opens files for all the ranks
    Relay(socket.socket(fileno=connection)).run([])
    os._exit(0)  # threads may still be waiting for locks
