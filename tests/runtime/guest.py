"""Plays a guest to the native proxy, on a socket of the test's own."""

import contextlib
import socket
import subprocess
from typing import NamedTuple

from osvhpc.runtime.abi import syscalls, wire
from tests.runtime.build import ENVIRONMENT

NUMBERS = {call.name: call.number for call in syscalls.table()}
HERE = -100  # AT_FDCWD


class Out(NamedTuple):
    """An argument for SIZE bytes of output."""

    size: int
    given: bytes = b""


class Message(NamedTuple):
    channel: int
    kind: int
    subject: int
    value: int
    data: bytes


def record(name, *arguments, tag=1, flags=0, trimmed=0):
    """Each argument is a number, text, bytes or an Out."""
    values, inputs, outputs = [0] * 6, [b""] * 6, [0] * 6
    for index, each in enumerate(arguments):
        if isinstance(each, int):
            values[index] = each % 2**64
        elif isinstance(each, Out):
            outputs[index], inputs[index] = each
        else:
            inputs[index] = each.encode() + b"\0" if isinstance(each, str) else each
    head = (tag, NUMBERS.get(name, name), flags, trimmed, *values, *map(len, inputs), *outputs)
    return wire.CALL.pack(*head) + b"".join(inputs)


class Guest:
    def __init__(self, connection, process):
        self.connection, self.process = connection, process
        self.heard = []
        """Messages that nobody has asked for yet."""
        self._tag = self._calling = self._answering = 0
        self._input = connection.makefile("rb")

    def send(self, name, *arguments, channel=0, **options):
        """Gives the call's tag."""
        self._tag += 1
        change = record(wire.CALL_CHANNEL, channel, tag=0) * (channel != self._calling)
        self._calling = channel
        self.connection.sendall(change + record(name, *arguments, tag=self._tag, **options))
        return self._tag

    def hear(self, kind, subject=None):
        while True:
            for message in self.heard:
                if message.kind == kind and subject in (None, message.subject):
                    self.heard.remove(message)
                    return message
            found, size, about, value = wire.MESSAGE.unpack(self._input.read(wire.MESSAGE.size))
            self._answering = about if found == wire.MESSAGE_CHANNEL else self._answering
            self.heard.append(Message(self._answering, found, about, value, self._input.read(size)))

    def ask(self, name, *arguments, **options):
        return self.hear(wire.MESSAGE_REPLY, self.send(name, *arguments, **options))

    def call(self, name, *arguments, **options):
        return self.ask(name, *arguments, **options).value

    def hang_up(self):
        self._input.close()
        self.connection.close()


@contextlib.contextmanager
def playing(program, folder, *settings, pass_fds=(), **options):
    ours, theirs = socket.socketpair()
    ours.settimeout(60)
    with theirs:
        words = [program, f"connection={theirs.fileno()}", *settings]
        process = subprocess.Popen(
            words, cwd=folder, env=ENVIRONMENT, pass_fds=[theirs.fileno(), *pass_fds], **options
        )
    guest = Guest(ours, process)
    try:
        yield guest
    finally:
        guest.hang_up()
        try:
            process.wait(60)
        finally:
            process.kill()
