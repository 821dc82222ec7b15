"""The proxy with a root, under sanitizers. Linux's own resolver is the oracle."""

import contextlib
import ctypes
import os
import random
import stat
import struct
import subprocess
from errno import EBADF, EEXIST, EISDIR, ELOOP, ENOENT, ENOTDIR, EROFS, EXDEV

import pytest

from osvhpc.composer.roots import root_file
from osvhpc.composer.roots.builder import Builder
from osvhpc.composer.roots.mounted import Mounted
from osvhpc.composer.roots.root_file import Record, RootFile
from osvhpc.composer.roots.tars import add
from osvhpc.runtime.abi import wire
from tests.roots import tar
from tests.runtime.guest import HERE, Out, playing

OWN = {
    "usr/bin/tool": (0o755, b"0123456789"),
    "usr/lib/a": b"in the root",
    "usr/lib/up": ("link", "../../../.."),
    "usr/lib/out": ("link", "/way/work"),
    "usr/loop": ("link", "loop"),
    "lib": ("link", "usr/lib"),
    "gone": ("link", "/usr/nothing"),
}
BOUND = {"a": b"on the host", "usr/a": b"below", "lib": ("link", "/lib"), "up": ("link", "..")}
NAMES = [
    *[
        "usr",
        "bin",
        "tool",
        "lib",
        "a",
        "up",
        "out",
        "loop",
        "gone",
        "way",
        "work",
        "nothing",
        ".",
        "..",
    ],
    "",
]
OPENAT2, IN_ROOT = 437, 0x10


class Rooted:
    """A root with a folder of the host's at /way/work, and the same tree as a real folder."""

    def __init__(self, folder):
        self.file, self.work, self.tree = folder / "root", folder / "work", folder / "tree"
        (folder / "own.tar").write_bytes(tar(OWN))
        with self.file.open("w+b") as out, (folder / "own.tar").open("rb") as source:
            add(source, builder := Builder(out, 1 << 20))
            builder.finish(Record("ab" * 32, {}, [], []))
        for at, members in ((self.work, BOUND), (self.tree, OWN), (self.tree / "way/work", BOUND)):
            at.mkdir(parents=True)
            subprocess.run(["tar", "-x", "-C", at], input=tar(members), check=True)
        self.binds = {"/way/work": str(self.work), str(self.work): str(self.work), "/proc": "/proc"}

    def playing(self, program, **options):
        pairs = [(f"bind={path}", f"source={source}") for path, source in self.binds.items()]
        return playing(program, self.work, f"root={self.file}", *sum(pairs, ()), **options)


@pytest.fixture
def rooted(tmp_path):
    return Rooted(tmp_path)


@pytest.fixture(scope="module")
def program(runtime):
    return runtime("proxy").link()


@pytest.fixture
def guest(program, rooted):
    with rooted.playing(program) as found:
        yield found
    assert found.process.returncode == 0


def read(guest, fd, size=99):
    answer = guest.ask("read", fd, Out(size), size, trimmed=2)
    return answer.data if answer.value >= 0 else answer.value


def content(guest, path, flags=0, folder=HERE):
    if (fd := guest.call("openat", folder, path, flags, 0)) < 0:
        return fd
    data = read(guest, fd)
    guest.call(wire.CALL_CLOSE, fd)
    return data


def on_linux(top, path, flags):
    libc, how = ctypes.CDLL(None, use_errno=True), struct.pack("3Q", flags, 0, IN_ROOT)
    if (fd := libc.syscall(OPENAT2, top, path.encode(), how, ctypes.c_long(len(how)))) < 0:
        return -ctypes.get_errno()
    try:
        return os.read(fd, 99)
    except OSError as error:
        return -error.errno
    finally:
        os.close(fd)


def test_random_paths_lead_where_they_do_after_a_chroot(guest, rooted):
    top, chance, seen = os.open(rooted.tree, os.O_PATH), random.Random(1), set()
    if on_linux(top, "/lib/a", 0) != OWN["usr/lib/a"]:
        pytest.skip("this kernel has no openat2 to compare with")
    planners = Mounted(RootFile(str(rooted.file)), rooted.binds)
    starts = ("/", "/usr/", "/lib/", "/way/work/")
    folders = {start: guest.call("openat", HERE, start, os.O_DIRECTORY, 0) for start in starts[:3]}
    for _ in range(3000):
        start, rest = chance.choice(starts), "/".join(chance.choices(NAMES, k=chance.randint(1, 4)))
        flags = chance.choice([0, 0, os.O_NOFOLLOW, os.O_DIRECTORY])
        seen.add(wanted := on_linux(top, start + rest, flags))
        assert content(guest, start + rest, flags) == wanted, (start + rest, flags)
        if start in folders and rest[:1].strip("/"):
            assert content(guest, rest, flags, folders[start]) == wanted, (start, rest, flags)
        if isinstance(wanted, bytes):
            with planners.open(start + rest) as file:
                assert file.read() == wanted
    os.close(top)
    assert seen >= {-ENOENT, -ENOTDIR, -ELOOP, -EISDIR, b"in the root", b"on the host"}


def test_the_working_folder_moves_between_the_host_and_the_root(guest, rooted):
    def where():
        return guest.ask("getcwd", Out(999), 999, trimmed=1).data[:-1].decode()

    assert [content(guest, path) for path in ("a", "lib/a")] == [b"on the host", b"in the root"]
    assert content(guest, "../own.tar") == -ENOENT
    assert (guest.call("chdir", "lib"), where()) == (0, "/usr/lib")
    assert content(guest, "a") == content(guest, "/proc/self/cwd/a") == b"in the root"
    assert guest.call("chdir", "a") == -ENOTDIR
    assert (guest.call("chdir", "out"), where()) == (0, str(rooted.work))
    assert content(guest, "a") == b"on the host"


def test_the_root_is_read_only_and_a_bound_folder_is_not(guest, rooted):
    assert guest.call("openat", HERE, "/lib/a", os.O_WRONLY, 0) == -EROFS
    assert guest.call("openat", HERE, "/lib/new", os.O_CREAT, 0o600) == -EROFS
    assert [guest.call("mkdir", path, 0o700) for path in ("/usr", "/new")] == [-EEXIST, -EROFS]
    assert guest.call("unlink", "/lib/a") == guest.call("access", "/lib/a", os.W_OK) == -EROFS
    assert guest.call("rename", "a", "/lib/b") == -EXDEV
    fd = guest.call("openat", HERE, "/lib/a", 0, 0)
    assert (guest.call("write", fd, b"x", 1), guest.call("fchmod", fd, 0)) == (-EBADF, -EROFS)
    assert content(guest, f"/proc/self/fd/{fd}", os.O_RDWR) == -EROFS
    assert guest.call("rename", "a", "/lib/out/b") == 0
    assert (rooted.work / "b").read_bytes() == b"on the host"


def test_an_open_file_behaves_as_a_file(guest, rooted):
    fd = guest.call("openat", HERE, "/usr/bin/tool", 0, 0)
    assert (read(guest, fd, 4), read(guest, fd), read(guest, fd)) == (b"0123", b"456789", b"")
    assert (guest.call("lseek", fd, -3, os.SEEK_END), read(guest, fd, 1)) == (7, b"7")
    assert guest.ask("pread64", fd, Out(2), 2, 1, trimmed=2).data == b"12"
    link = guest.ask("readlinkat", HERE, f"/proc/self/fd/{fd}", Out(99), 99, trimmed=3).data
    assert link == b"/usr/bin/tool"
    copy = guest.call("openat", HERE, "copy", os.O_WRONLY | os.O_CREAT, 0o600)
    assert guest.call("sendfile", copy, fd, 0, 99) == 2
    assert (rooted.work / "copy").read_bytes() == b"89"


def test_the_proxy_and_the_planners_describe_a_file_alike(guest, rooted):
    """OSv's library cache and stat cache rest on that."""
    from osvhpc.guests.osv.stat_cache import _pack

    planned = Mounted(RootFile(str(rooted.file)), rooted.binds).stat("/lib/../bin/tool")
    assert guest.ask("stat", "/usr/bin/tool", Out(wire.STAT_SIZE)).data == _pack(planned)
    assert planned.st_mode == stat.S_IFREG | 0o755


def listing(guest, path, room=64):
    fd, names = guest.call("openat", HERE, path, os.O_DIRECTORY, 0), []
    while data := guest.ask("getdents64", fd, Out(room), room, trimmed=2).data:
        while data:
            names.append(data[19 : data.index(0, 19)].decode(errors="replace"))
            data = data[struct.unpack_from("H", data, 16)[0] :]
    return names


def test_a_listing_has_the_roots_names_and_the_binds(guest, rooted):
    top = {".", "..", "usr", "lib", "gone", "way", "proc", rooted.work.parts[1]}
    assert sorted(listing(guest, "/")) == sorted(top)
    assert listing(guest, "/way") == [".", "..", "work"]
    assert listing(guest, "/lib") == [".", "..", "a", "out", "up"]


def test_a_spoiled_root_file_never_crashes_the_proxy(program, rooted):
    whole, chance = rooted.file.read_bytes(), random.Random(2)
    places = [*range(root_file.HEADER.size), *range(root_file.HEADER_SIZE, len(whole))]
    statuses = set()
    for _ in range(60):
        data = bytearray(whole)
        for at in chance.sample(places, 12):
            data[at] = chance.choice([0, 1, 47, 128, 255])
        rooted.file.write_bytes(data)
        quiet = {"stderr": subprocess.DEVNULL}
        with rooted.playing(program, **quiet) as guest, contextlib.suppress(OSError, struct.error):
            for path in ("/", "/usr", "/lib", "/lib/up/lib/a", "/usr/bin/tool"):
                content(guest, path)
                listing(guest, path, 999)
        statuses.add(guest.process.returncode)
    assert statuses == {0, 125}
