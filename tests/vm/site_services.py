"""A name server and a time server, for the loopback of a test's own network namespace.

Every name has one address. Requests for the time are not answered, but noted in a file.
"""

import select
import socket
import sys
from pathlib import Path

ADDRESS = "192.0.2.77"


def answer(query):
    question = query[12 : query.index(b"\0", 12) + 5]
    found = question.endswith(b"\0\1\0\1")
    record = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4" + socket.inet_aton(ADDRESS)
    return query[:2] + b"\x81\x80\0\1\0" + bytes([found]) + bytes(4) + question + record * found


def serve(note):
    names, time = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
    names.bind(("127.0.0.1", 53))
    time.bind(("127.0.0.1", 123))
    while True:
        for ready in select.select([names, time], [], [])[0]:
            query, sender = ready.recvfrom(512)
            if ready is names:
                names.sendto(answer(query), sender)
            else:
                note.touch()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
