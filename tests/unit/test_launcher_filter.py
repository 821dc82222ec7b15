"""What reaches a stand-in for the launcher's PMIx server through a sandbox's filter."""

import socket
import struct

import pytest

from osvhpc.guests import launcher_filter

FENCE, SPAWN, JOB_CONTROL, UNKNOWN = 3, 9, 18, 127


def greeting(role=0, packing=b"v41", typed=1):
    credential = struct.pack(">I8x", 8)
    body = b"native\0%s%cjob\0\0\0\0\0" % (credential, role) + b"4.2\0%s\0%chash\0" % (
        packing,
        typed,
    )
    return b"\xff" * 8 + struct.pack("<I4x", len(body)) + body


def request(body):
    return struct.pack(">III4x", 0, 100, len(body)) + body


def passed_on(data):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = launcher_filter.port_for(server.getsockname())
        with socket.create_connection(("127.0.0.1", port), timeout=30) as rank:
            rank.sendall(data)
            rank.shutdown(socket.SHUT_WR)
            with server.accept()[0] as heard, heard.makefile("rb") as file:
                return file.read()


@pytest.mark.parametrize(("packing", "one"), [(b"v41", b"\2"), (b"v3", b"\0\0\0\1")])
def test_only_what_an_mpi_job_needs_is_passed_on(packing, one):
    hello, fence = greeting(packing=packing), request(one + bytes([FENCE]) + b"ranks")
    others = [one + bytes([SPAWN]) + b"command", one + bytes([JOB_CONTROL]), one, b"", b"\0\3"]
    said = hello + fence + b"".join(map(request, others))
    assert passed_on(said) == hello + fence + request(one + bytes([UNKNOWN])) * len(others)


@pytest.mark.parametrize("hello", [greeting(role=3), greeting(typed=2), greeting(packing=b"x")])
def test_a_tool_or_a_client_that_packs_otherwise_is_not_passed_on(hello):
    assert passed_on(hello) == b""
