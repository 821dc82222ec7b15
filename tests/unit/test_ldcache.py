import os
import re
import struct
import subprocess

from hypothesis import given
from hypothesis import strategies as st

from osvhpc.composer.elf import ldcache

NATIVE, I386 = 0x0303, 0x0003
texts = st.binary(min_size=1, max_size=12).filter(lambda text: 0 not in text)


def packed(entries):
    """A cache of (flags, capabilities, name, path)."""
    table, strings, start = b"", b"", 48 + 24 * len(entries)
    for flags, capabilities, name, path in entries:
        at = start + len(strings)
        table += struct.pack("<iIIIQ", flags, at, at + len(name) + 1, 0, capabilities)
        strings += name + b"\0" + path + b"\0"
    header = b"glibc-ld.so.cache1.1" + struct.pack("<II", len(entries), len(strings))
    return header.ljust(48, b"\0") + table + strings


def test_the_hosts_cache_reads_as_ldconfig_prints_it():
    printed = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True, env={})
    rows = re.findall(r"\t(\S+) \(libc6,x86-64(?:, OS ABI[^)]*)?\) => (.*)", printed)
    assert "libc.so.6" in dict(rows)
    assert ldcache.read() == dict(reversed(rows))


def test_the_first_general_native_entry_wins():
    kinds = [(I386, 0, b"/32"), (NATIVE, 1 << 62, b"/v3"), (NATIVE, 0, b"/a"), (NATIVE, 0, b"/b")]
    data = packed([(flags, level, b"libx.so", path) for flags, level, path in kinds])
    assert ldcache.parse(data) == {"libx.so": "/a"}


def test_an_absent_cache_is_empty(tmp_path):
    assert ldcache.read(str(tmp_path / "none")) == {}


@given(st.dictionaries(texts, texts), st.sampled_from([b"", b"ld.so-1.7.0\0" + bytes(4)]))
def test_every_entry_is_read_back(entries, older):
    data = older + packed([(NATIVE, 0, *entry) for entry in entries.items()])
    assert ldcache.parse(data) == {os.fsdecode(k): os.fsdecode(v) for k, v in entries.items()}


@given(st.integers(0, 110), st.binary(max_size=8), st.booleans())
def test_damage_never_raises(at, junk, cut):
    data = packed([(NATIVE, 0, b"a", b"/a"), (NATIVE, 0, b"b", b"/b")])
    found = ldcache.parse(data[:at] + junk + (b"" if cut else data[at + len(junk) :]))
    assert not any("\0" in name + path for name, path in found.items())
