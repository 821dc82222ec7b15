"""The parsers that are fuzzed, sound inputs for each, and a seeded way to spoil those."""

import io
import struct
import subprocess
from collections.abc import Callable
from typing import NamedTuple

import pycdlib

from osvhpc.runtime.abi import wire
from tests.runtime.build import ENVIRONMENT
from tests.runtime.guest import HERE, Out, record

SECTOR = 2048
REPLY, READY, SIGNAL = range(3)
TRIMMED, OPENS, RING, BYTEWISE = 1, 2, 4, 8


def request(start, *headers, body=b"", secret=b"sesame"):
    length = [b"Content-Length: %d" % len(body)] if body else []
    lines = [start + b" HTTP/1.1", b"Authorization: Bearer " + secret, *headers, *length]
    return b"\r\n".join([*lines, b"", body])


FORM = b"Content-Type: application/x-www-form-urlencoded"


def requests():
    return [
        request(b"GET /os/") + request(b"GET /file/a%20b?op=GET&x"),
        request(b"POST /ranks?pid=12", FORM, body=b"arg=a+b&arg=%C3%A9&env=A%3D1") * 2,
        request(b"POST /file/x", body=b"\0\r\n\r\n", secret=b"guess") + request(b"GET /none"),
    ]


def documents():
    return [
        b"#cloud-config\nrun:\n  - PUT: /app/\n    command: /bin/x -n 1  # note\n  - [a, 'b c']\n",
        b"---\nenv: {A: b, C: [d, e], F: }\n"
        b"files:\n  /a: |\n    one\n\n     two\n  /b: >-\n    x\n    y\n",
        b"a: \"b\\n\\u00e9\\x41 \\\n  c\"\nd: 'it''s\n\n  e'\nf:\n- g\n  h\n- - i\n  - ~\n-\n...\n",
    ]


def iso(files, label="cidata", **extensions):
    """A disk from sector 16 on. FILES maps names to contents, and None makes a folder."""
    disk, out = pycdlib.PyCdlib(), io.BytesIO()
    disk.new(vol_ident=label, interchange_level=3, **extensions)
    for name, data in files.items():
        short = "/" + name.upper().replace("-", "_")
        names = {"rr_name": name} if "rock_ridge" in extensions else {}
        names |= {"joliet_path": f"/{name}"} if "joliet" in extensions else {}
        if data is None:
            disk.add_directory(short, **names)
        else:
            disk.add_fp(
                io.BytesIO(data), len(data), short + "." * ("." not in name) + ";1", **names
            )
    disk.write_fp(out)
    return out.getvalue()[16 * SECTOR :]


NAMINGS = {"plain": {}, "joliet": {"joliet": 3}, "rock ridge": {"rock_ridge": "1.09"}}


def disks():
    files = {"user-data": b"#cloud-config\n", "meta-data": b"instance-id: a\n"}
    return [iso(files, **extensions) for extensions in NAMINGS.values()]


def message(kind, subject=0, value=0, data=b"", size=None):
    return struct.pack("<IIqq", kind, len(data) if size is None else size, subject, value) + data


def signal(number):
    return message(SIGNAL, data=struct.pack("<I124x", number))


def conversations():
    news = signal(10) + message(READY, 3, 1 << 16 | 5)
    return [
        bytes([0]) + signal(40) + message(REPLY, 1, 0, b"sixteen bytes..."),
        bytes([TRIMMED]) + message(REPLY, 1, 3, b"abc") + signal(15),
        bytes([TRIMMED | RING]) + news + message(REPLY, 1, 3, b"abc"),
        bytes([OPENS | BYTEWISE]) + news + message(REPLY, 1, 5, bytes(144) + b"sixteen bytes..."),
        bytes([0]) + message(REPLY, 1, -2),
    ]


def calls():
    """Descriptor 100 is the guest's."""
    runs = wire.STORE_RUN.pack(3, 2) + wire.STORE_RUN.pack(5000, 1)
    pieces = wire.RAM_PIECE.pack(4096, 100) + wire.RAM_PIECE.pack(65536, 4096)
    groups = [
        record("openat", HERE, "name", 2, flags=wire.CALL_OPENS) + record("write", 101, b"abc", 3),
        record("read", 100, Out(9), 9, trimmed=2) + record(wire.CALL_CLOSE, 100),
        record("pipe2", Out(8)) + record(wire.CALL_WATCH, 102, 1) + record(wire.CALL_FLUSH, 103),
        record("recvfrom", 100, Out(5), 5, 0, Out(16), Out(4, b"\20\0\0\0"), trimmed=2),
        record("ioctl", 100, 0x5413, Out(8)) + record("fcntl", 100, 6, bytes(32)),
        record("getsockopt", 100, 1, 4, Out(4), Out(4, b"\4\0\0\0"))
        + record("getgroups", 2, Out(8)),
        record(wire.CALL_STORE, 100, runs, b"abc", 0, 2) + record(wire.CALL_LOAD, 100, Out(7), 7),
        record(wire.CALL_WRITE_CHANGES, 100, b"abcd", b"\1\0\1\1", 9),
        record(wire.CALL_STAT_NAMES, 100, b"a\0b\0", Out(288)),
        record(wire.CALL_READ_BOUNCE, 100, 4096, 99, -1)
        + record(wire.CALL_WRITE_RAM, 100, pieces, 5),
        record(wire.CALL_RINGS, wire.RINGS_AT, 7) + record(wire.CALL_EXIT, 0, bytes(48)),
    ]
    return [way + group for group in groups for way in (b"\0", b"\x7f")]


class Target(NamedTuple):
    guest: str
    sources: tuple[str, ...]
    wrap: tuple[str, ...]
    samples: Callable[[], list[bytes]]

    def link(self, runtime, *flags):
        return runtime.link("fuzz.c", *self.sources, wrap=self.wrap, flags=flags)


_UNTIDY = ("realloc", "free")
TARGETS = {
    "http": Target("osv", ("fuzz_http.c",), (), requests),
    "yaml": Target("osv", ("fuzz_yaml.c", "untidy.c"), _UNTIDY, documents),
    "iso": Target("osv", ("fuzz_iso.c", "untidy.c"), (*_UNTIDY, "open", "pread", "close"), disks),
    "wire-osv": Target("osv", ("fuzz_wire_osv.c", "fake_osv.c"), (), conversations),
    "proxy": Target("proxy", ("fuzz_proxy.c",), (), calls),
    "wire-linux": Target("linux", ("fuzz_wire_linux.c",), ("pthread_cond_wait",), conversations),
}
_EDGES = [b"\0", b"\1", b"\x7f", b"\xff", b"\xff" * 4, b"\xff" * 8, b"\r\n", b"\n", b" ", b"%"]


def spoiled(rng, samples, count):
    """Samples with a few bytes overwritten, put in or cut out, mostly where they are not zeros."""
    places = [[at for at, byte in enumerate(sample) if byte] for sample in samples]
    for _ in range(count):
        first, second = (rng.randrange(len(samples)) for _ in range(2))
        data = bytearray(samples[first])
        for _ in range(rng.randint(1, 4)):
            at, start = rng.choice(places[first]) + rng.randrange(4), rng.choice(places[second])
            borrowed = samples[second][start : start + rng.choice([1, 1, 2, 8, 40])]
            new = rng.choice([borrowed, borrowed, rng.choice(_EDGES), rng.randbytes(1), b""])
            data[at : at + rng.choice([len(new), len(new), len(new), 0, 1, 5])] = new
        yield bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


def descriptions(program, inputs):
    framed = b"".join(struct.pack("<I", len(data)) + data for data in inputs)
    done = subprocess.run(program, input=framed, capture_output=True, env=ENVIRONMENT, timeout=200)
    output, found = io.BytesIO(done.stdout), []
    while size := output.read(4):
        found.append(output.read(int.from_bytes(size, "little")))
    culprit = inputs[min(len(found), len(inputs) - 1)]
    assert done.returncode == 0, f"{culprit[:2000]!r}\n{done.stderr.decode(errors='replace')}"
    assert len(found) == len(inputs)
    return found
