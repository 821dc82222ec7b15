"""The rank proxy's main loop: a rank's calls come in; replies, readiness and signals go out."""

from __future__ import annotations

import _thread
import os
import select
import signal
import socket
import struct
from collections.abc import Callable

from osvhpc.core import scheduler_slice
from osvhpc.job.proxy import host_calls, signals
from osvhpc.job.proxy.host_calls import Call
from osvhpc.runtime.abi import wire

_RETRY_MILLISECONDS = 10
_FINAL = select.POLLHUP | select.POLLERR | select.POLLNVAL


class Relay:
    def __init__(
        self,
        connection: socket.socket,
        mailbox: memoryview | None = None,
        on_signal: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._on_signal = on_signal
        self._connection, self._mailbox = connection, mailbox
        self._in_mailbox = (0, b"")  # the tag and the messages that are in the mailbox
        self._changes = 0
        self._signals = signals.Receiver()
        self._received = bytearray()
        self._lock = _thread.RLock()  # guards sending, and the fields below
        self._watched: dict[int, int] = {}  # descriptor: the events asked for
        self._told: dict[int, int] = {}  # descriptor: the events that the rank knows of
        self._watcher = select.poll()
        self._waiting: dict[int, int] = {}  # tag: the thread that makes the call
        self._cancelled: set[int] = set()
        self._wake_up = os.eventfd(0, os.EFD_CLOEXEC)
        scheduler_slice.shorten()

    def run(self, others: list[int]) -> Call | None:
        """Returns the rank's last call or a FORK; None if the guest hung up or OTHERS are ready."""
        connection = self._connection.fileno()
        while True:
            while call := host_calls.take_call(self._received):
                if call.number in (wire.CALL_EXIT, wire.CALL_UNSERVED, wire.CALL_FORK):
                    return call
                self._dispatch(call)
            poller = select.poll()
            for fd in (connection, self._signals.pending, self._wake_up, *others):
                poller.register(fd, select.POLLIN)
            with self._lock:
                for fd, events in self._watched.items():
                    if not self._told[fd] & _FINAL:
                        poller.register(fd, events & ~self._told[fd])
                # A signal that comes just before a call is lost on it, so it is repeated.
                if self._cancelled:
                    self._cancelled &= self._waiting.keys()
                    self._signals.take_cancel()  # it was this loop's own
                for tag in self._cancelled:
                    signal.pthread_kill(self._waiting[tag], signals.CANCEL)
            if not self._cancelled:
                poller.register(self._signals.handled, select.POLLIN)
            ready = dict(poller.poll(_RETRY_MILLISECONDS if self._cancelled else None))
            if self._signals.pending in ready and (info := self._signals.take()):
                self._on_signal(int.from_bytes(info[:4], "little"))
                self._send(wire.MESSAGE_SIGNAL, 0, 0, [info])
            if self._signals.handled in ready and (info := self._signals.take_cancel()):
                self._send(wire.MESSAGE_SIGNAL, 0, 0, [info])
            if self._wake_up in ready:
                os.eventfd_read(self._wake_up)
            if not ready.keys().isdisjoint(self._watched):
                self._send(None, 0, 0, [])
            if connection in ready:
                try:
                    data = self._connection.recv(1 << 18)
                except ConnectionError:
                    data = b""
                if not data:
                    return None
                self._received += data
            elif not ready.keys().isdisjoint(others):
                return None

    def fork(self, call: Call, port: object, connection: socket.socket) -> Relay | None:
        """Makes a proxy for a process that the rank starts, and returns in both. The new one
        has the rank's descriptors, and gets its own relay."""
        if pid := os.fork():
            connection.close()
            self._send(wire.MESSAGE_REPLY, call.tag, pid, [struct.pack("<I", port)])
            return None
        self._connection.close()
        self._signals.close()
        os.close(self._wake_up)
        return Relay(connection)

    def stop_forwarding_signals(self) -> None:
        """Once the rank is over, the proxy can be told to stop waiting."""
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])

    def _dispatch(self, call: Call) -> None:
        subject = call.values[0]
        if call.number == wire.CALL_CANCEL:
            self._cancelled.add(subject)
        elif call.number == wire.CALL_REPEAT:
            if subject == self._in_mailbox[0]:
                self._write(self._in_mailbox[1])
        elif call.number == wire.CALL_WATCH:
            with self._lock:
                self._watched[subject] = self._watched.get(subject, 0) | call.values[1]
                self._told[subject] = -1
                self._watcher.register(subject, self._watched[subject])
            self._reply(call, 0, [])
        elif call.may_wait():
            with self._lock:
                self._waiting[call.tag] = _thread.start_new_thread(self._wait_for, (call,))
            signals.block()
        else:
            if call.number == wire.CALL_CLOSE and subject in self._watched:
                with self._lock:
                    del self._watched[subject], self._told[subject]
                    self._watcher.unregister(subject)
            self._reply(call, *host_calls.perform(call))

    def _wait_for(self, call: Call) -> None:
        signals.block(cancellable=True)
        result = host_calls.perform(call)
        signals.block()
        with self._lock:
            del self._waiting[call.tag]
            before = self._changes
            self._send(wire.MESSAGE_REPLY, call.tag, *result)
            if self._changes != before:
                os.eventfd_write(self._wake_up, 1)

    def _reply(self, call: Call, value: int, data: list[bytes]) -> None:
        with self._lock:
            messages = self._pack(wire.MESSAGE_REPLY if call.tag else None, call.tag, value, data)
            if self._mailbox and call.flags & wire.CALL_MAILBOX:
                # A waiting call's reply could overtake readiness reports left in the mailbox.
                fits = (
                    len(messages) <= wire.MAILBOX_SIZE - wire.MAILBOX_HEAD.size
                    and not self._waiting
                )
                in_mailbox, messages = (messages, b"") if fits else (b"", messages)
                self._in_mailbox = (call.tag, in_mailbox)
                self._mailbox[4 : wire.MAILBOX_HEAD.size + len(in_mailbox)] = (
                    struct.pack("<I", len(in_mailbox)) + in_mailbox
                )
                self._mailbox[:4] = struct.pack("<I", call.tag)
            self._write(messages)

    def _send(self, kind: int | None, subject: int, value: int, data: list[bytes]) -> None:
        with self._lock:
            self._write(self._pack(kind, subject, value, data))

    def _pack(self, kind: int | None, subject: int, value: int, data: list[bytes]) -> bytes:
        """Changes of readiness come first, so a rank that has its reply sees what its call did."""
        ready, parts = dict(self._watcher.poll(0)) if self._watched else {}, []
        for fd, told in self._told.items():
            if (now := ready.get(fd, 0)) != told:
                self._told[fd] = now
                self._changes += 1
                parts.append(
                    wire.MESSAGE.pack(wire.MESSAGE_READY, 0, fd, self._changes << 16 | now)
                )
        if kind is not None:
            parts += [wire.MESSAGE.pack(kind, sum(map(len, data)), subject, value), *data]
        return b"".join(parts)

    def _write(self, messages: bytes) -> None:
        try:
            if messages:
                with self._lock:
                    self._connection.sendall(messages)
        except ConnectionError:
            pass  # the main loop finds the connection closed
