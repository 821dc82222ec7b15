"""The built-in guest as users get it, beside other processes on its host."""

import fcntl
import os
import socket
import subprocess
import threading

import pytest

from tests.guests import BUILTIN
from tests.vm.harness import PATIENCE, empty, run, wait_until
from tests.vm.test_fuse import assert_alike, evaluator
from tests.vm.test_jobs import job_run


@pytest.fixture(scope="module")
def evaluators(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluators")
    command = BUILTIN.command("exec", vm="ram=256M")
    with evaluator([], folder) as bare, evaluator(command, folder) as guest:
        mounts = guest("read('/proc/mounts')")
        assert b" / fuse.osvhpc " in mounts
        assert b" /usr fuse.osvhpc " in mounts
        yield bare, guest


@pytest.fixture
def guest(evaluators, tmp_path):
    evaluators[1].enter(tmp_path)
    return evaluators[1]


SCRIPTS = {
    "mapping": """
        (fd := new('file', bytes(8192))) and len(view := mmap.mmap(fd, 0))
        view.write(b'ab'), os.pwrite(fd, b'cd', 2), view[:4], read('file')[:4]
        os.pwrite(fd, b'WW', 0), view.seek(0), view.write(b'ab'), view.flush(), read('file')[:4]
        punch(fd, 1, 2), view[:4], view.seek(0), view.write(b'abc'), view.flush(), read('file')[:4]
        os.ftruncate(fd, 1), os.ftruncate(fd, 8192), view[:4], view.seek(1), view.write(b'b')
        view.close(), os.close(fd), read('file')[:4]""",
    "mapping-and-appender": """
        (fd := new('file', bytes(8192))) and len(view := mmap.mmap(fd, 0))
        (appender := os.open('file', os.O_RDWR | os.O_APPEND)) > 0
        [(view.write(bytes([n])), os.pread(appender, 1, n)) for n in range(9)]
        view.close(), os.close(fd), os.close(appender)""",
    "fifo": """
        os.mkfifo('pipe'), brief('pipe'), attempt(os.open, 'pipe', os.O_WRONLY | os.O_NONBLOCK)
        (out := os.open('pipe', os.O_NONBLOCK)) and os.read(out, 9), ready(out)
        (into := os.open('pipe', os.O_WRONLY)) and attempt(os.read, out, 9), ready(into), ready(out)
        os.write(into, b'abc'), ready(out), os.read(out, 1), attempt(os.lseek, out, 0, 0)
        os.close(into), ready(out), os.read(out, 9), os.read(out, 9), ready(out)
        (into := os.open('pipe', os.O_WRONLY)) and os.close(out), attempt(os.write, into, b'x')
        os.close(into), interrupted(os.open, 'pipe', os.O_RDONLY)
        (fd := os.open('pipe', os.O_RDWR)) and interrupted(os.read, fd, 1)
        os.unlink('pipe'), os.write(fd, b'kept'), os.read(fd, 9), os.close(fd)
        os.system('mkfifo p; yes >p & head -c 100000 p | wc -c >n; wait $!; echo $? >>n; rm p')""",
    "own-sockets": """
        (server := socket.create_server(('127.0.0.1', 0))).getsockname()[:1]
        connect_to(server.getsockname()).getsockname() == server.accept()[1]
        (address := server.getsockname()) and server.close(), attempt(connect_to, address)
        (server := socket.create_server('own', family=socket.AF_UNIX)).getsockname()
        connect_to('own').getpeername(), server.close(), attempt(connect_to, 'own')
        (server := socket.create_server('\\0own-%d' % os.getppid(), family=1)).fileno() > 0
        connect_to(name := server.getsockname()).getpeername() == name, server.close()
        os.unlink('own'), attempt(connect_to, 'own')""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_calls_are_as_on_bare_metal(evaluators, tmp_path, name):
    assert_alike(evaluators, tmp_path, SCRIPTS[name])


def test_a_mapping_undoes_none_of_the_hosts_bytes(guest, tmp_path):
    guest("len(view := mmap.mmap(fd := new('file', b'......'), 0))")
    assert guest("view[:]") == b"......"
    with (tmp_path / "file").open("r+b", buffering=0) as file:
        file.write(b".h.h.h")
        guest("view.__setitem__(slice(0, 6, 2), b'ggg')")
        wait_until(lambda: b"g" in (tmp_path / "file").read_bytes())  # with no msync
        guest("view.flush()")
        assert (tmp_path / "file").read_bytes() == b"ghghgh"
        fcntl.lockf(file, fcntl.LOCK_EX)
        guest.send("fcntl.lockf(fd, fcntl.LOCK_EX), view[:]")
        os.pwrite(file.fileno(), b"H", 1)
    assert guest.answer() == (None, b"gHghgh")
    guest("view.write(b'G'), fcntl.lockf(fd, fcntl.LOCK_UN)")
    assert (tmp_path / "file").read_bytes() == b"GHghgh"
    guest("view.close(), os.close(fd)")


@pytest.mark.long
def test_a_mapping_may_be_larger_than_the_guests_memory(guest, tmp_path):
    pages, path = 80000, tmp_path / "file"
    path.write_bytes(b".." * 2048 * pages)
    guest("len(view := mmap.mmap(fd := new('file'), 0))")
    guest.send(f"any(view.__setitem__(n * 4096, 103) for n in range({pages})), view.flush()")
    with path.open("r+b") as file:
        for page in range(pages):
            os.pwrite(file.fileno(), b"h", page * 4096 + 1)
    assert guest.answer() == (False, None)
    data = path.read_bytes()
    assert (data[0::4096], data[1::4096]) == (b"g" * pages, b"h" * pages)
    guest("view.close(), os.close(fd)")


def test_a_fifo_has_its_other_end_on_the_host(guest, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    guest.send("sum(read('pipe'))")
    path.write_bytes(b"\1" * 300000)
    assert guest.answer() == 300000
    guest.send("os.system('echo from the guest >pipe')")
    assert (path.read_text(), guest.answer()) == ("from the guest\n", 0)
    guest.send("select.select([fd := os.open('pipe', os.O_NONBLOCK)], [], [])[0] == [fd]")
    with path.open("wb", buffering=0) as pipe:
        assert not guest.has_answered(0.2)
        pipe.write(b"late")
        assert (guest.answer(), guest("os.read(fd, 9), os.close(fd)")) == (True, (b"late", None))


def echo_once(server):
    with server.accept()[0] as connection, connection.makefile("rb") as stream:
        connection.sendall(stream.read().upper())


@pytest.mark.parametrize("timeout", [None, PATIENCE], ids=["blocking", "non-blocking"])
@pytest.mark.parametrize("kind", ["file", "abstract", "loopback"])
def test_a_server_on_the_host_is_reached(guest, tmp_path, monkeypatch, kind, timeout):
    monkeypatch.chdir(tmp_path)
    address = {"file": "server", "abstract": f"\0osvhpc-test-{os.getpid()}"}.get(kind)
    family = socket.AF_UNIX if address else socket.AF_INET
    with socket.create_server(address or ("127.0.0.1", 0), family=family) as server:
        address = server.getsockname()
        threading.Thread(target=echo_once, args=[server], daemon=True).start()
        assert guest(f"(s := connect_to({address!r}, {timeout})).sendall(b'abc' * 50000)") is None
        assert guest("s.shutdown(1), s.makefile('rb').read() == b'ABC' * 50000") == (None, True)
    assert guest(f"s.close(), connect_to({address!r})") == "ECONNREFUSED"


def test_dev_shm_is_kept_and_a_lack_of_memory_is_named(tmp_path):
    """A private /dev/shm of 64 KiB stands for the host's. The last file does not fit in it."""
    host = """mount -t tmpfs -o size=64k tmpfs /dev/shm; cd /dev/shm
        echo old >old; mkdir stale; : >stale/file; : >gone; cd "$0"
        "$@"; echo $?; cd /dev/shm; cat link folder/file; ls"""
    rank = """cd /dev/shm; echo more >>old; rm -r stale/ /dev/shm/gone; : >vader_segment.node.0
        truncate -s 1M sparse; head -c 99999 /dev/urandom >large
        mkdir folder; echo new >folder/file; ln -s old link; tail /dev/zero; true"""
    command = BUILTIN.command("exec", "sh", "-c", rank, vm="ram=160M")
    done = run(["unshare", "-rm", "sh", "-c", host, tmp_path, *command], tmp_path)
    assert done.stdout.decode().split() == [
        *("125", "old", "more", "new"),
        *("folder", "large", "link", "old", "sparse"),
    ]
    assert b"could not be moved to the host's /dev/shm" in done.stderr
    assert b"give it more than 160 MiB with --vm ram=SIZE" in done.stderr


@pytest.mark.long
def test_a_kernel_without_fuse_works_with_a_notice(guest_home, tmp_path):
    stored = next((guest_home / "store/linux").glob("[!.]*"))
    subprocess.run(["cp", "-rL", stored, kernel := tmp_path / "kernel"], check=True)
    next(kernel.rglob("fuse.ko*")).unlink()
    env = BUILTIN.environment(OSVHPC_LINUX_KERNEL=str(kernel))
    (work := tmp_path / "work").mkdir()
    for vm, notices in (("", 1), ("share_by=9p", 0)):
        done = run(BUILTIN.command("exec", "grep", " / 9p ", "/proc/mounts", vm=vm), work, env)
        assert (done.status, done.stderr.count(b"locks hold only within a guest")) == (0, notices)


@pytest.mark.long
def test_two_guests_lose_nothing_in_shared_files(programs, tmp_path):
    words = ["-np", 2, programs / "shared_files"]
    bare = run(["mpirun", *words], empty(tmp_path / "work"))
    command = BUILTIN.command("mpirun", *words, vm="vms_per_node=2,ram=384M")
    guest = run(command, empty(tmp_path / "work"))
    assert (guest.status, guest.files) == (0, bare.files)
    assert (guest.files["mapped"][1], len(guest.files["log"][1])) == (b"AB" * 50, 3200)


@pytest.mark.long
@pytest.mark.parametrize(
    "script",
    [
        "valgrind true 2>&1 | grep -q 'ERROR SUMMARY: 0 errors'",
        "perf record -o data -B -N --no-bpf-event ls / && perf script -i data -F comm | grep -q ls",
    ],
    ids=["valgrind", "perf"],
)
def test_tools_run(tmp_path, script):
    assert run(BUILTIN.command("exec", "sh", "-c", script), tmp_path).status == 0


@pytest.mark.long
def test_the_runtime_keeps_nothing_of_ranks_that_have_ended(tmp_path):
    """After every 12 ranks, one more prints the runtime's descriptors, threads and KiB."""
    (tmp_path / "rank").write_text("""cd /proc/$PPID
        set -- fd/*; descriptors=$#; set -- task/*
        while read -r name kib _; do [ $name != RssAnon: ] || echo $descriptors $# $kib
        done <status
    """)
    script = """for n in 1 2 3 4; do
        for m in 1 2 3; do mpirun -np 4 true; done; mpirun -np 1 sh rank
    done"""
    done = job_run(BUILTIN, tmp_path, script)
    rows = [list(map(int, line.split())) for line in done.stdout.splitlines()]
    assert (done.status, len(rows)) == (0, 4)
    assert rows[3][:2] == rows[0][:2]
    assert rows[3][2] < rows[1][2] + 512, rows  # malloc's arenas fill at first
