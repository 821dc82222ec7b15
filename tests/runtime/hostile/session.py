"""Plays one guest after another, each with its own seed, proxy and dummies, and prints the totals.

A session's calls follow from its seed and from the proxy's answers, so a race may not repeat.
"""

import collections
import contextlib
import itertools
import json
import os
import random
import resource
import select
import signal
import struct
import subprocess
import sys
import tempfile
import time

from osvhpc.core.errors import OsvhpcError
from osvhpc.runtime.abi import wire
from tests.runtime.guest import playing, record
from tests.runtime.hostile import jail, ring
from tests.runtime.hostile.calls import OPENING, PAIRING, SHAPES, Calls
from tests.runtime.hostile.dummies import MARKS, Dummies

BATCHES = 150
MOST_PROXIES = 4
PATIENCE = 280
LARGEST_FILE = 4 << 20


class Session:
    def __init__(self, guest, chance, dummies, bounce_buffer, totals):
        self._ring = ring.Ring(bounce_buffer)
        self._socket, self._chance, self._totals = guest.connection, chance, totals
        self._calls = Calls(chance, dummies, guest.process.pid)
        self._tags, self._unanswered, self._heard = itertools.count(1), {}, b""
        self.findings = []

    def play(self):
        for _ in range(BATCHES):
            count, calls = self._chance.randrange(1, 30), self._calls
            channel = self._chance.randrange(len(calls.proxies))
            if self._chance.random() < 0.01 and len(calls.proxies) < MOST_PROXIES:
                self._exchange(channel, [(wire.CALL_FORK, [len(calls.proxies)], 0)])
            elif self._chance.random() < 0.05:
                self._exchange(channel, calls.race())
            elif self._chance.random() < 0.05:
                self._exchange(channel, [calls.opening_own()])
                self._exchange(channel, calls.descriptor_race())
            elif self._chance.random() < 0.2:
                self._through_ring(channel, [calls.next() for _ in range(count)])
            else:
                self._exchange(channel, [calls.next() for _ in range(count)])

    def _through_ring(self, channel, batch):
        self._exchange(channel, [self._ring.offer(self._chance.randrange(ring.ROOM))])
        self._exchange(channel, [call for call in batch if call[0] != wire.CALL_RINGS], True)
        self._exchange(channel, [(wire.CALL_RINGS, [0, 0], 0)])

    def _exchange(self, channel, batch, has_ring=False):
        """Sends the calls at once, so that they overlap. Those that wait are then cancelled."""
        records = []
        for name, arguments, flags in batch:
            self._unanswered[tag := next(self._tags)] = name, arguments, flags
            trimmed = self._chance.randrange(8) if self._chance.random() < 0.1 else 0
            records.append(record(name, *arguments, tag=tag, flags=flags, trimmed=trimmed))
        self._totals["requests"] += len(batch)
        if has_ring and len(calls := b"".join(records)) < ring.ROOM:
            self._totals["by_ring"] += len(batch)
            self._ring.write(calls)
            records = []
        records += [record(wire.CALL_CANCEL, tag, tag=0) for tag in self._unanswered]
        unsent = record(wire.CALL_CHANNEL, channel, tag=0) * (len(self._calls.proxies) > 1)
        unsent += b"".join(records)
        while self._unanswered or unsent:
            ends = [self._socket]
            readable, writable, _ = select.select(ends, ends * bool(unsent), [], PATIENCE)
            if not readable and not writable:
                raise TimeoutError(f"no answer to {[*self._unanswered.values()]!r:.2000}")
            unsent = unsent[self._socket.send(unsent) :] if writable else unsent
            if readable:
                self._hear()

    def _hear(self):
        if not (more := self._socket.recv(1 << 20)):
            raise ConnectionError("the proxy has hung up")
        heard, at = self._heard + more, 0
        while len(heard) >= (start := at + wire.MESSAGE.size):
            kind, size, subject, value = wire.MESSAGE.unpack_from(heard, at)
            if len(heard) < start + size:
                break
            if kind == wire.MESSAGE_GONE:
                raise ConnectionError(f"the proxy of channel {subject} has gone")
            if kind == wire.MESSAGE_REPLY:
                self._learn(*self._unanswered.pop(subject), value, heard[start : start + size])
            at = start + size
        self._heard = heard[at:]

    def _learn(self, name, arguments, flags, result, output):
        if any(mark in output for mark in MARKS):
            self.findings.append(f"a secret was told: {name} {arguments!r:.500}")
        if result < 0:
            return
        self._totals["granted"][name if name in SHAPES else "others"] += 1
        output = output[wire.STAT_SIZE if flags & wire.CALL_OPENS else 0 :]
        opened = [result] if name in OPENING and result > 2 else []
        opened += struct.unpack("<2i", output) if name in PAIRING and len(output) == 8 else ()
        self._calls.descriptors += opened
        self._calls.sockets += opened if name in ("socket", "socketpair") else ()
        self._calls.proxies += [result] if name == wire.CALL_FORK else ()

    def end(self):
        """As a rank ends, in the middle of a call, or with bytes that are no call."""
        exit_, noise = record(wire.CALL_EXIT, 0), self._chance.randbytes(500)
        if self._chance.random() < 0.25:
            self._exchange(0, [self._ring.offer(0)])
            self._ring.spoil(self._chance)
        with contextlib.suppress(ConnectionError):  # it may have found the spoiled ring already
            self._socket.sendall(self._chance.choice((exit_, exit_[:50], noise)))


def _end_the_rest(dummy):
    """Proxies that were forked, and their switch, end up as children of pid 1."""
    deadline, findings = time.monotonic() + PATIENCE, []
    while left := {int(name) for name in os.listdir("/proc") if name.isdigit()} - {1, dummy}:
        for pid in left:
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                if time.monotonic() > deadline:
                    findings.append("a process has outlived its guest")
                    os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.002)
    return findings


def _play(program, seed, gives_too_much, totals):
    """Gives what went wrong."""
    (top := jail.SCRATCH / "host").mkdir()
    with (
        Dummies(top) as dummies,
        open(top / "given/dummy") as given,
        open(jail.SCRATCH / "errors", "ab+") as errors,
        tempfile.TemporaryFile(dir=jail.SCRATCH) as bounce,
    ):
        bounce.truncate(ring.BOUNCE_SIZE)
        options = [*dummies.view(gives_too_much).proxy_options, f"bounce_buffer={bounce.fileno()}"]
        streams = {"stdin": given, "stdout": errors, "stderr": errors}
        inherited = [dummies.left_open, bounce.fileno()]
        with playing(program, dummies.work, *options, pass_fds=inherited, **streams) as guest:
            session = Session(guest, random.Random(seed), dummies, bounce, totals)
            findings = session.findings
            try:
                session.play()
                session.end()
            except OSError as error:
                findings.append(str(error))
                guest.process.kill()
        if guest.process.returncode not in (0, OsvhpcError.status):
            findings.append(f"the proxy's status is {guest.process.returncode}")
        findings += _end_the_rest(dummies.process.pid) + dummies.harm()
        said = (jail.SCRATCH / "errors").read_bytes().replace(b"\0", b"")
        if b"Sanitizer" in said or b"runtime error" in said or (findings and b"osvhpc:" in said):
            findings.append(said[-4000:].decode(errors="replace"))
    # The guest may have taken away the user's own rights.
    subprocess.run(["chmod", "-R", "u+rwx", top], check=True)
    subprocess.run(["rm", "-rf", top, errors.name], check=True)
    return findings


def main(first_seed, least_sessions, seconds, gives_too_much=0):
    jail.require_inside()
    resource.setrlimit(resource.RLIMIT_FSIZE, (LARGEST_FILE, LARGEST_FILE))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    totals = dict.fromkeys(("sessions", "requests", "by_ring"), 0)
    totals |= {"granted": collections.Counter(), "findings": []}
    began, seed = time.monotonic(), first_seed
    while totals["sessions"] < least_sessions or time.monotonic() - began < seconds:
        program = "confined" if seed % 2 else "unconfined"
        found = _play(jail.PROGRAMS / program, seed, gives_too_much, totals)
        totals["findings"] += [f"seed {seed}, {program}: {each}" for each in found]
        totals["sessions"], seed = totals["sessions"] + 1, seed + 1
        if found and not gives_too_much:
            break
    times = {"seconds": round(time.monotonic() - began), "cpu_seconds": round(sum(os.times()[:4]))}
    print(json.dumps(totals | times))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
