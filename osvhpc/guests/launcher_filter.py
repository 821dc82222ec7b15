"""Stands between a sandboxed rank and its launcher's PMIx server.

The server starts processes and removes files when a client asks. So a rank reaches only this
filter, which passes on what an MPI job needs, and turns any other request into one that the server
answers with "not supported".
"""

from __future__ import annotations

import contextlib
import re
import socket
import struct
import threading
from typing import BinaryIO

_GREETING = struct.Struct("<8sI4x")  # ends with its body's size
_HEADER = struct.Struct(">4sII4x")  # the peer's index, the tag, the body's size
_LARGEST = 16 << 20
_MOST_SERVERS, _MOST_CONNECTIONS = 64, 1024
# After the credential: a plain client and no tool, its namespace, rank and version; how it packs
# values; that it packs them without their types.
_CLIENT = re.compile(rb"\0[^\0]+\0.{4}[^\0]+\0(v[0-9]+)\0\x01", re.DOTALL)
_WIDE = (b"v20", b"v21", b"v3")
_ALLOWED = bytes([0, 1, 2, 3, 4, 5, 13, 14])
"""Job data, abort, commit, fence, get, finalize, and registering and deregistering for events."""
_UNKNOWN = b"\x7f"

_lock = threading.Lock()
_listeners: dict[tuple[str, int], socket.socket] = {}
_room = threading.Semaphore(_MOST_CONNECTIONS)


def _read(rank: BinaryIO, size: int) -> bytes:
    if size > _LARGEST or len(data := rank.read(size)) < size:
        raise EOFError
    return data


def _before_command(greeting: bytes) -> bytes:
    """The count of one that starts each of this client's requests."""
    rest = greeting.partition(b"\0")[2]  # past the name of its kind of credential
    if not (found := _CLIENT.match(rest, 4 + int.from_bytes(rest[:4], "big"))):
        raise EOFError
    return b"\0\0\0\1" if found[1] in _WIDE else b"\2"


def _requests(rank: BinaryIO, server: socket.socket, greeting: bytes) -> None:
    one = _before_command(greeting)
    server.sendall(_GREETING.pack(b"\xff" * 8, len(greeting)) + greeting)
    while True:
        index, tag, size = _HEADER.unpack(_read(rank, _HEADER.size))
        body = _read(rank, size)
        if not (body.startswith(one) and len(body) > len(one) and body[len(one)] in _ALLOWED):
            body = one + _UNKNOWN
        server.sendall(_HEADER.pack(index, tag, len(body)) + body)


def _replies(server: socket.socket, rank: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := server.recv(1 << 16):
            rank.sendall(data)
    with contextlib.suppress(OSError):
        rank.shutdown(socket.SHUT_RDWR)


def _carry(rank: socket.socket, address: tuple[str, int]) -> None:
    with contextlib.suppress(OSError, EOFError), rank, rank.makefile("rb") as said:
        greeting = _read(said, _GREETING.unpack(_read(said, _GREETING.size))[1])
        with socket.create_connection(address) as server:
            for end in (rank, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (back := threading.Thread(target=_replies, args=(server, rank), daemon=True)).start()
            with contextlib.suppress(OSError, EOFError):
                _requests(said, server, greeting)
            for end in (rank, server):
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
            back.join()
    _room.release()


def _accept(listener: socket.socket, address: tuple[str, int]) -> None:
    with contextlib.suppress(OSError), listener:
        while True:
            rank = listener.accept()[0]
            _room.acquire()
            threading.Thread(target=_carry, args=(rank, address), daemon=True).start()


def port_for(address: tuple[str, int]) -> int:
    """The port on 127.0.0.1 of the filter for the server at ADDRESS."""
    with _lock:
        if not (listener := _listeners.pop(address, None)):
            listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
            threading.Thread(target=_accept, args=(listener, address), daemon=True).start()
        _listeners[address] = listener
        if len(_listeners) > _MOST_SERVERS:  # that of a job's long finished mpirun
            _listeners.pop(next(iter(_listeners))).shutdown(socket.SHUT_RDWR)
        return int(listener.getsockname()[1])
