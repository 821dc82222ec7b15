"""A sandboxed proxy, with the test as a guest that tries to reach the test's own dummy file,
servers and process."""

import os
import select
import socket
import struct
import subprocess
import threading
from errno import EACCES, EAFNOSUPPORT, EBUSY, ENOENT, EPERM, EROFS, ESRCH

import pytest

from osvhpc.guests.view import View
from osvhpc.runtime.abi import wire
from tests.runtime.guest import HERE, Out, playing
from tests.runtime.test_root import Rooted, RootFile, content

CREATE = os.O_CREAT | os.O_WRONLY


@pytest.fixture
def launcher():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@pytest.fixture
def guest(runtime, tmp_path, launcher):
    """It may change "work" and a /tmp of its own, and read "software". "outside" is not its."""
    rooted = Rooted(tmp_path)
    for name in ("outside", "software", "scratch"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "dummy").write_text(name)
    writable = {str(rooted.work): str(rooted.work), "/scratch": f"{tmp_path}/scratch"}
    binds = {"/opt": f"{tmp_path}/software", "/proc/self/fd": "/proc/self/fd", **writable}
    port, root = launcher.getsockname()[1], RootFile(str(rooted.file))
    seen = View(root, (), binds, writable=frozenset(writable.values()), launcher_port=port)
    before = (tmp_path / "outside/dummy").stat()
    with playing(runtime("proxy").link(), rooted.work, *seen.proxy_options) as found:
        yield found
    assert found.process.returncode == 0
    assert os.listdir(tmp_path / "outside") == os.listdir(tmp_path / "software") == ["dummy"]
    assert (tmp_path / "outside/dummy").stat().st_ctime_ns == before.st_ctime_ns


def test_it_works_in_its_own_folders(guest, tmp_path):
    assert content(guest, "/opt/dummy") == b"software"
    assert guest.call("mkdir", "/scratch/new/", 0o700) == guest.call("chdir", "/scratch/new") == 0
    assert guest.ask("getcwd", Out(99), 99, trimmed=1).data == b"/scratch/new\0"
    assert guest.call("write", fd := guest.call("openat", HERE, "a", CREATE, 0o600), b"x", 1) == 1
    assert guest.call("symlink", "a", "b") == guest.call("chmod", "b", 0o640) == 0
    assert guest.call("rename", "a", "../c") == guest.call("fchmod", fd, 0o644) == 0
    assert content(guest, f"/proc/self/fd/{fd}") == (tmp_path / "scratch/c").read_bytes() == b"x"


def test_no_path_leads_outside(guest, tmp_path):
    outside, pid = tmp_path / "outside", guest.process.pid
    (tmp_path / "work/absolute").symlink_to(outside)
    (tmp_path / "work/relative").symlink_to("../outside")
    here = guest.call("openat", HERE, ".", os.O_DIRECTORY, 0)
    ways = [outside, "../outside", "absolute", "relative", "/scratch/../outside", "/opt/../outside"]
    ways += [f"/proc/self/fd/{here}/../outside", f"/proc/self/root{outside}"]
    ways += [f"/proc/{pid}/root{outside}", "/proc/self/cwd/../outside"]
    for way in ways:
        dummy = f"{way}/dummy"
        results = {
            content(guest, dummy),
            content(guest, dummy, folder=here),
            guest.call("stat", dummy, Out(wire.STAT_SIZE)),
            guest.call("chmod", dummy, 0),
            guest.call("link", dummy, "stolen"),
            guest.call("unlink", dummy),
            guest.call("openat", HERE, f"{way}/new", CREATE, 0o600),
            guest.call("chdir", str(way)),
        }
        assert results == {-ENOENT}, way
    assert guest.call("rename", str(tmp_path / "work"), "moved") == -EBUSY


def test_a_link_that_changes_meanwhile_leads_nowhere(guest, tmp_path):
    place, is_over = tmp_path / "work/place", threading.Event()
    (folder := tmp_path / "work/folder").mkdir()
    (folder / "dummy").write_text("own")
    (link := tmp_path / "work/link").symlink_to(tmp_path / "outside")

    def swap():
        while not is_over.is_set():
            for each in (folder, link):
                each.rename(place)
                place.rename(each)

    (swapper := threading.Thread(target=swap)).start()
    try:
        seen = {content(guest, "place/dummy") for _ in range(1000)}
        for _ in range(1000):
            guest.call("chmod", "place/dummy", 0o600)
    finally:
        is_over.set()
        swapper.join()
    assert b"outside" not in seen


def test_its_software_is_read_only_by_any_name(guest):
    fd = guest.call("openat", HERE, "/opt/dummy", 0, 0)
    assert {
        content(guest, "/opt/dummy", os.O_RDWR),
        guest.call("chmod", "/opt/dummy", 0),
        guest.call("link", "/opt/dummy", "mine"),
        guest.call("fchmod", fd, 0),
        guest.call("utimensat", fd, 0, 0, 0),
        guest.call("chmod", f"/proc/self/fd/{fd}", 0),
        guest.call("linkat", HERE, f"/proc/self/fd/{fd}", HERE, "mine", 0x400),
    } == {-EROFS}
    assert content(guest, f"/proc/self/fd/{fd}", os.O_TRUNC) == -EACCES


def test_the_proxys_own_descriptors_have_no_path(guest):
    guest.call("umask", 0o22)
    own = [n for n in os.listdir(f"/proc/{guest.process.pid}/fd") if int(n) > 2]
    assert {content(guest, f"/proc/self/fd/{number}") for number in own} == {-ENOENT}


def test_watching_a_descriptor_that_is_only_a_path_does_not_end_the_proxy(guest):
    fd = guest.call("openat", HERE, "/opt/dummy", os.O_PATH, 0)
    assert guest.call(wire.CALL_WATCH, fd, wire.READY_EDGE | select.POLLIN) == 0
    assert guest.hear(wire.MESSAGE_READY, fd).value & select.POLLNVAL


def inet(server):
    return struct.pack("<H", socket.AF_INET) + struct.pack(
        ">H4B8x", server.getsockname()[1], 127, 0, 0, 1
    )


def test_it_connects_to_its_launcher_alone(guest, launcher, tmp_path):
    def connect(family, address):
        fd = guest.call("socket", family, socket.SOCK_STREAM, 0)
        return guest.call("connect", fd, address, len(address))

    with socket.create_server(("127.0.0.1", 0)) as other, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(name := f"\0osvhpc-dummy-{os.urandom(4).hex()}".encode())
        unix.listen()
        assert connect(socket.AF_INET, inet(other)) == -EACCES
        assert connect(socket.AF_UNIX, struct.pack("<H", socket.AF_UNIX) + name) == -EACCES
        fd = guest.call("socket", socket.AF_INET, socket.SOCK_DGRAM, 0)
        assert guest.call("sendto", fd, b"x", 1, 0, inet(other), 16) == -EACCES
        assert guest.call("bind", fd, inet(other), 16) == -EACCES
        assert guest.ask(wire.CALL_INTERFACES, fd, Out(400), 400).data.count(b"lo\0") == 1
        assert guest.call(wire.CALL_INTERFACES, fd, Out(400), 400) == 40
    assert guest.call("socket", socket.AF_NETLINK, socket.SOCK_RAW, 0) == -EAFNOSUPPORT
    assert connect(socket.AF_INET, inet(launcher)) == 0


def test_it_reaches_no_other_process(guest):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as dummy:
        assert guest.call("kill", dummy.pid, 15) == -ESRCH
        assert guest.call("prlimit64", dummy.pid, 0, 0, Out(16)) == -ESRCH
        assert guest.call("setpriority", os.PRIO_PROCESS, dummy.pid, 5) == -ESRCH
        assert guest.call("fcntl", guest.call("memfd_create", "x", 0), 8, dummy.pid) == -EPERM
        assert content(guest, f"/proc/{dummy.pid}/cmdline") == -ENOENT
        assert dummy.poll() is None
