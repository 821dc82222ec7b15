"""What a proxy is given at its start, so that it can be saved: see runtime/proxy/freeze.c."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import struct
from collections.abc import Mapping

from osvhpc.core.descriptors import memory_file

TRANSCRIPT_SIZE, TRANSCRIPT_HEAD = 16 << 20, struct.Struct("<QQIHBB")  # as in proxy/saving.h
_PMIX_SERVER = re.compile(r"tcp4://([0-9.]+):([0-9]+)")


def pmix_server(env: Mapping[str, str]) -> tuple[str, int] | None:
    uris = (value for name, value in env.items() if name.startswith("PMIX_SERVER_URI"))
    found = next(filter(None, map(_PMIX_SERVER.search, uris)), None)
    return (found[1], int(found[2])) if found else None


def pmi_socket(env: Mapping[str, str]) -> int | None:
    return int(env["PMI_FD"]) if env.get("PMI_FD", "").isdecimal() else None


class Freezer:
    """For the proxies behind one serial port. ENV is their rank's, as its launcher gave it."""

    def __init__(self, env: Mapping[str, str], *, launcher_is_gone: bool = False) -> None:
        self.ours, self.theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.transcript = open(memory_file("transcript"), "r+b", buffering=0)  # noqa: SIM115
        server, pmi = pmix_server(env), pmi_socket(env)
        port, number = server[1] if server else 0, 0 if pmi is None else pmi + 1
        with contextlib.suppress(OSError):  # `ulimit -f` counts here; the job just cannot be saved
            self.transcript.truncate(TRANSCRIPT_SIZE)
            head = TRANSCRIPT_HEAD.pack(0, 0, number, port, launcher_is_gone, False)
            os.pwrite(self.transcript.fileno(), head, 0)

    @property
    def fds(self) -> list[int]:
        return [self.theirs.fileno(), self.transcript.fileno()]

    def close(self) -> None:
        for each in (self.ours, self.theirs, self.transcript):
            each.close()
