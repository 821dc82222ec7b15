"""What a proxy is given at its start, so that it can be saved: see runtime/proxy/freeze.c."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import struct
from collections.abc import Mapping
from typing import NamedTuple

from osvhpc.core.descriptors import memory_file

TRANSCRIPT_SIZE, LONGEST_LINE = 16 << 20, 16 << 10
_HEAD = struct.Struct(f"<QQIH??QQQ{LONGEST_LINE}s{LONGEST_LINE}s")
HEAD_SIZE = _HEAD.size
_PMIX_SERVER = re.compile(r"tcp4://([0-9.]+):([0-9]+)")


def pmix_server(env: Mapping[str, str]) -> tuple[str, int] | None:
    uris = (value for name, value in env.items() if name.startswith("PMIX_SERVER_URI"))
    found = next(filter(None, map(_PMIX_SERVER.search, uris)), None)
    return (found[1], int(found[2])) if found else None


def pmi_socket(env: Mapping[str, str]) -> int | None:
    return int(env["PMI_FD"]) if env.get("PMI_FD", "").isdecimal() else None


class Head(NamedTuple):
    """The struct transcript_head of proxy/saving.h."""

    used: int = 0
    input_bytes: int = 0
    pmi_socket: int = 0
    pmix_port: int = 0
    launcher_is_gone: bool = False
    is_kept: bool = False
    has_connected: int = 0
    stdout_size: int = 0
    stderr_size: int = 0
    stdout: bytes = b""
    stderr: bytes = b""


class Freezer:
    """For the proxies behind one serial port. ENV is their rank's, as its launcher gave it."""

    def __init__(self, env: Mapping[str, str], *, launcher_is_gone: bool = False) -> None:
        self.ours, self.theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.transcript = open(memory_file("transcript"), "r+b", buffering=0)  # noqa: SIM115
        server, pmi = pmix_server(env), pmi_socket(env)
        port, number = server[1] if server else 0, 0 if pmi is None else pmi + 1
        with contextlib.suppress(OSError):  # `ulimit -f` counts here; the job just cannot be saved
            self.transcript.truncate(TRANSCRIPT_SIZE)
            self.write_head(Head(0, 0, number, port, launcher_is_gone))

    def read_head(self) -> Head:
        data = os.pread(self.transcript.fileno(), HEAD_SIZE, 0)
        return Head(*_HEAD.unpack(data.ljust(HEAD_SIZE, b"\0")))

    def write_head(self, head: Head) -> None:
        """For a transcript that has no lines yet, so that those need take no memory."""
        size = HEAD_SIZE if head.stdout_size or head.stderr_size else HEAD_SIZE - 2 * LONGEST_LINE
        os.pwrite(self.transcript.fileno(), _HEAD.pack(*head)[:size], 0)

    @property
    def fds(self) -> list[int]:
        return [self.theirs.fileno(), self.transcript.fileno()]

    def close(self) -> None:
        for each in (self.ours, self.theirs, self.transcript):
            each.close()
