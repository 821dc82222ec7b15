"""The built-in guest with the host's files by FUSE, beside bare metal and against the host."""

import ast
import contextlib
import fcntl
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from osvhpc.core.errors import UsageError
from tests.guests import BUILTIN, CLOUD, usable
from tests.vm import file_calls, qemus, test_behaviour, test_mpi, test_suspend
from tests.vm.harness import PATIENCE, Job, Kind, empty, processes_under, run, snapshot, wait_until

FUSE = Kind("fuse", ("--guest", "linux", "--vm", "share_by=fuse"))
EVALUATOR = [os.path.realpath(sys.executable), "-I", "-S", file_calls.__file__]
MOST_OPEN = 100
LIMITED = [
    *("prlimit", f"--nofile={MOST_OPEN}"),
    # Without its capabilities, root is refused what any owner of a file would be.
    *(() if os.getuid() else ("setpriv", "--inh-caps=-all", "--bounding-set=-all")),
]


class Evaluator:
    def __init__(self, process):
        self.process = process

    def send(self, line):
        self.process.stdin.write(f"{line}\n".encode())

    def has_answered(self, seconds):
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def answer(self):
        assert self.has_answered(PATIENCE)
        return ast.literal_eval(self.process.stdout.readline().decode())

    def __call__(self, line):
        self.send(line)
        return self.answer()

    def enter(self, folder):
        assert self(f"os.chdir({str(empty(folder))!r})") is None


@contextlib.contextmanager
def evaluator(prefix, folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*prefix, *EVALUATOR], cwd=folder, **pipes) as process:
        try:
            yield Evaluator(process)
            process.communicate(timeout=PATIENCE)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def evaluators(tmp_path_factory):
    """The guest gets FUSE unasked, because 9p cannot reach its working folder."""
    folder = empty(tmp_path_factory.mktemp("evaluators") / "work")
    folder.parent.chmod(0o300)
    with (
        evaluator(LIMITED, folder) as bare,
        evaluator([*LIMITED, *BUILTIN.command("exec")], folder) as guest,
    ):
        assert guest("b' / fuse.osvhpc ' in read('/proc/mounts')")
        folder.parent.chmod(0o700)
        yield bare, guest


@pytest.fixture
def guest(evaluators, tmp_path):
    evaluators[1].enter(tmp_path)
    return evaluators[1]


SCRIPTS = {
    "unlinked": """
        (fd := new('file', b'old')) and os.unlink('file'), os.listdir(), brief(fd)
        os.close(new('file', b'its successor')), os.ftruncate(fd, 2), os.fchmod(fd, 0o600)
        read(f'/proc/self/fd/{fd}'), brief(fd), brief('file')
        (fd := new('replaced', b'kept')) and os.rename('file', 'replaced'), brief(fd)""",
    "tmpfile": """
        (fd := os.open('.', os.O_TMPFILE | os.O_RDWR, 0o640)) and os.write(fd, b'x'), brief(fd)
        os.listdir(), libc.linkat(-100, b'/proc/self/fd/%d' % fd, -100, b'named', 0x400)
        brief(fd), read('named')""",
    "rights": """
        (fd := new('closed', b'x', 0)) and os.write(fd, b'y'), os.ftruncate(fd, 1)
        fcntl.lockf(fd, fcntl.LOCK_EX), os.close(fd), os.access('closed', os.R_OK)
        read('closed')
        os.truncate('closed', 0)
        os.chown('closed', 12345, -1)
        os.chmod('closed', 0o600), os.mkdir('shut', 0o600), os.chdir('shut')
        new('shut/file')
        os.chmod('shut', 0o700)""",
    "attributes": """
        os.close(new('file')), os.setxattr('file', 'user.a', b'1')
        os.setxattr('file', 'user.b', b'')
        sorted(os.listxattr('file')), os.getxattr('file', 'user.a'), os.getxattr('file', 'user.b')
        os.setxattr('file', 'user.a', b'2', os.XATTR_CREATE)
        os.removexattr('file', 'user.a'), os.getxattr('file', 'user.a')
        os.utime('file', ns=(-5, 7)), os.stat('file').st_atime_ns, os.stat('file').st_mtime_ns
        os.symlink('file', 'link'), os.utime('link', (1, 2), follow_symlinks=False)
        os.lstat('link').st_mtime, os.stat('link').st_mtime_ns
        os.statvfs('.').f_blocks, os.statvfs('.').f_frsize, os.mkfifo('pipe'), brief('pipe')""",
    "default-acl": """
        os.setxattr('.', 'system.posix_acl_default', struct.pack('I' + 'HHi' * 3, 2, 1, 7, -1, 4, 7, -1, 32, 5, -1))
        os.close(new('file', mode=0o666)), os.mkdir('folder'), brief('file'), brief('folder')""",  # noqa: E501
    "holes": """
        (fd := new('file', bytes(range(256)) * 4096)) and punch(fd, 1 << 16, 1 << 17)
        os.lseek(fd, 0, os.SEEK_HOLE), os.lseek(fd, 1 << 16, os.SEEK_DATA), sum(read('file'))
        os.lseek(fd, 1 << 30, os.SEEK_DATA)
        os.posix_fallocate(fd, 1 << 20, 5000), brief(fd), os.fdatasync(fd)
        os.copy_file_range(fd, new('copy'), 9000, 100), read('copy')""",
    "write-only": """
        (fd := new('file', bytes(9000))) and len(shared := mmap.mmap(fd, 0)), shared[5000]
        (other := os.open('file', os.O_WRONLY)) and shared.__setitem__(slice(4999, 5002), b'map')
        os.pwrite(other, b'W', 5000), shared[4999:5002], os.pread(fd, 3, 4999)
        os.pwrite(other, b'far' * 100000, 20001), os.pread(fd, 11005, 8999), shared.close()
        os.close(fd), (fd := os.open('file', 0)) and os.pread(fd, 3, 4999)
        os.pwrite(other, b'new', 4999), os.pread(fd, 3, 4999), os.close(other), os.close(fd)""",
    "listing": """
        [os.symlink('x', f'{n:0250}') for n in range(150)] and sorted(os.listdir())
        (fd := os.open('.', 0)) and len(os.listdir(fd)), len(os.listdir(fd)), os.fsync(fd)
        all(each.inode() == os.lstat(each).st_ino for each in os.scandir())
        sorted((each.name, each.stat(follow_symlinks=False).st_size) for each in os.scandir('/usr/include'))""",  # noqa: E501
    "renamed-folder": """
        os.makedirs('a/b'), os.chdir('a/b'), os.rename('../../a', '../../c'), os.close(new('file'))
        os.listdir('../../c/b'), os.getcwd()[-4:]""",
    "locks": """
        (fd := new('file')) and lock(fd, fcntl.F_SETLK, fcntl.F_WRLCK, 10, 5)
        (other := new('file')) and lock(other, fcntl.F_SETLK, fcntl.F_RDLCK, 12, 9)
        [in_child(lock, fd, fcntl.F_SETLK, fcntl.F_RDLCK, start, 1) for start in (9, 11, 12)]
        lock(fd, fcntl.F_OFD_GETLK, fcntl.F_RDLCK), lock(fd, fcntl.F_GETLK, fcntl.F_WRLCK)
        os.close(other), in_child(lock, fd, fcntl.F_SETLK, fcntl.F_WRLCK)
        lock(fd, fcntl.F_OFD_SETLK, fcntl.F_WRLCK), fcntl.flock(fd, fcntl.LOCK_EX)
        (other := new('file')) and interrupted(fcntl.flock, other, fcntl.LOCK_SH)
        os.close(os.dup(fd)), lock(other, fcntl.F_OFD_SETLK, fcntl.F_WRLCK)
        os.close(fd), fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        lock(other, fcntl.F_OFD_SETLK, fcntl.F_WRLCK)""",
    **{f"random-{seed}": f"shuffle({seed}, 250)" for seed in range(2)},
}


def assert_alike(evaluators, folder, script):
    results = []
    for each in evaluators:
        each.enter(folder)
        results.append([each(line.strip()) for line in script.strip().splitlines()])
        results[-1].append(snapshot(folder))
    assert results[1] == results[0]
    assert not isinstance(results[0][0], str), "it failed at once, even on bare metal"


@pytest.mark.parametrize("name", SCRIPTS)
def test_calls_are_as_on_bare_metal(evaluators, tmp_path, name):
    assert_alike(evaluators, tmp_path, SCRIPTS[name])


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2, 12))
def test_many_random_calls(evaluators, tmp_path, seed):
    assert_alike(evaluators, tmp_path, f"shuffle({seed}, 2000)")


@pytest.mark.parametrize("how", ["lockf", "flock"])
def test_locks_hold_against_the_host(guest, tmp_path, how):
    take, at_once = getattr(fcntl, how), fcntl.LOCK_EX | fcntl.LOCK_NB
    with (tmp_path / "file").open("w") as file:
        take(file, at_once)
        assert guest(f"fcntl.{how}(fd := new('file'), {at_once})") == "EAGAIN"
        guest.send(f"fcntl.{how}(fd, fcntl.LOCK_EX)")
        assert not guest.has_answered(0.3)
        take(file, fcntl.LOCK_UN)
        assert guest.answer() is None
        with pytest.raises(BlockingIOError):
            take(file, at_once)
        guest("os.close(fd)")
        wait_until(lambda: file_calls.attempt(take, file, at_once) is None)


def test_the_hosts_changes_show_at_once(guest, tmp_path):
    path = tmp_path / "file"
    assert guest("read('file')") == "ENOENT"
    path.write_text("one")
    assert guest("os.pread(fd := os.open('file', 0), 9, 0)") == b"one"
    before = path.stat()
    path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert guest("os.pread(fd, 9, 0)") == b"two"
    path.unlink()
    path.mkdir()
    assert guest("os.listdir('file'), os.pread(fd, 9, 0), os.fstat(fd).st_nlink") == ([], b"two", 0)
    path.rmdir()
    path.write_text("three")
    assert guest("os.path.isfile('file'), read('file')") == (True, b"three")


def test_a_file_that_is_open_follows_its_size_on_the_host(guest, tmp_path):
    path = tmp_path / "file"
    assert guest("os.pread(fd := new('file', b'one'), 99, 0)") == b"one"
    for text in (b"one and two", b"less", b"and much more again"):
        path.write_bytes(text)
        assert guest("os.pread(fd, 99, 0)") == text
        path.write_bytes(text[:-2])
        assert guest("os.lseek(fd, 0, os.SEEK_END)") == len(text) - 2


def test_a_lock_brings_the_size_that_the_host_gave_a_file(guest, tmp_path):
    guest("(fd := new('file', b'one')), (log := os.open('file', os.O_WRONLY | os.O_APPEND))")
    guest("(copy := new('copy', b''))")
    lock = "fcntl.flock(fd, fcntl.LOCK_EX) or"
    (tmp_path / "file").write_bytes(b"one and two")
    assert guest(f"{lock} os.copy_file_range(fd, copy, 99, 0)") == 11
    (tmp_path / "file").write_bytes(b"less")
    assert guest(f"{lock} (os.write(log, b'!'), os.lseek(log, 0, os.SEEK_CUR))") == (1, 5)


def test_appends_from_both_sides_all_arrive(guest, tmp_path):
    guest("(fd := os.open('log', os.O_CREAT | os.O_WRONLY | os.O_APPEND))")
    guest.send("sum(os.write(fd, b'g' * 2999 + b'\\n') for _ in range(100))")
    count = 0
    with (tmp_path / "log").open("ab", buffering=0) as log:
        while not guest.has_answered(0.001):
            count += log.write(b"host\n") // 5
    assert guest.answer() == 300000
    lines = sorted((tmp_path / "log").read_bytes().split())
    assert lines == [b"g" * 2999] * 100 + [b"host"] * count


def test_only_distinct_open_files_take_the_proxys_descriptors(guest, tmp_path):
    for number in range(MOST_OPEN + 10):
        (tmp_path / str(number)).touch()
    assert guest("len([os.stat(name) for name in os.listdir()])") == MOST_OPEN + 10
    # A mapping keeps its file open, and counts against no limit of the rank's.
    hold = "(libc.mmap(0, 4096, 1, 1, fd := os.open({}, 0), 0), os.close(fd))".format
    assert guest(f"in_child(lambda: [{hold(repr('0'))} for _ in os.listdir()])")
    assert not guest(f"in_child(lambda: [{hold('name')} for name in os.listdir()])")
    assert guest("len([read(name) for name in os.listdir()])") == MOST_OPEN + 10


def test_a_full_disk_loses_nothing_in_silence(tmp_path, capfd):
    small = 'mount -t tmpfs -o size=64k tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", small, empty(tmp_path / "small"), *FUSE.command("exec")]
    with evaluator(prefix, tmp_path) as guest:
        assert guest("os.write(fd := new('small/file'), bytes(100000))") == 65536
        assert guest("os.write(fd, b'x')") == "ENOSPC"
        assert guest("os.posix_fallocate(fd, 0, 1 << 20)") == "ENOSPC"
        assert guest("os.statvfs('small').f_bavail, os.ftruncate(fd, 1 << 20)") == (0, None)
        guest.send("mmap.mmap(fd, 0).__setitem__(-1, 1)")
    assert guest.process.returncode == 125
    assert "small/file could not be stored: No space left on device" in capfd.readouterr().err


def test_an_mpi_job_gets_fuse_from_a_qemu_without_9p_or_pvh(programs, tmp_path):
    rank = ["sh", "-c", 'grep -c " / fuse.osvhpc " /proc/mounts >&2; exec "$0" sum']
    words, env = ["-np", 2, *rank, programs / "ranks"], {"OSVHPC_QEMU": qemus.rhel(tmp_path)}
    bare, guest = test_mpi.both(BUILTIN, tmp_path / "work", *words, **env)
    assert (bare.status, bare.stderr, guest.status, guest.stderr) == (0, b"0\n0\n", 0, b"1\n1\n")
    assert sorted(guest.stdout.splitlines()) == sorted(bare.stdout.splitlines())


@pytest.mark.long
def test_a_suspended_job_keeps_its_open_files(programs, tmp_path):
    with test_suspend.Steady(FUSE, programs, tmp_path) as job:
        job.must("suspend")
        assert not job.qemus()
        job.must("resume")
        job.assert_ends_whole()


def test_the_job_ends_with_its_file_proxy(tmp_path):
    with Job(FUSE, tmp_path, "sh", "-c", ": >ready; exec sleep 999", verb="exec") as job:
        job.await_files("ready")
        children = Path(f"/proc/{job.agent}/task/{job.agent}/children").read_text().split()
        (proxy,) = [p for p in children if b"file-proxy" in file_calls.read(f"/proc/{p}/cmdline")]
        os.kill(int(proxy), signal.SIGKILL)
        status, _, stderr = job.finish()
        assert (status, "the host's file proxy has ended" in stderr) == (125, True)
        wait_until(lambda: not processes_under(tmp_path))


@pytest.mark.parametrize(
    ("kind", "way", "words"),
    [
        (BUILTIN, "virtiofs", "share_by=virtiofs is for cloud images"),
        (BUILTIN, "9p", "has no 9p\nosvhpc: leave out share_by, or give share_by=fuse"),
        (CLOUD, "9p", "has no 9p to share folders with the image\nosvhpc: give share_by=virtiofs"),
        (CLOUD, "fuse", "share_by=fuse is for the built-in guest"),
    ],
)
def test_a_way_that_cannot_be_had_is_refused(tmp_path, kind, way, words):
    env = kind.environment(OSVHPC_QEMU=qemus.rhel(tmp_path))
    refused = run(usable(kind).command("exec", "true", vm=f"share_by={way}"), tmp_path, env)
    assert (refused.status, words in refused.stderr.decode()) == (UsageError.status, True)


@pytest.fixture(scope="module")
def any_guest():
    return FUSE


outcomes = test_behaviour.outcomes
test_behaviour_is_as_on_bare_metal = test_behaviour.test_as_on_bare_metal
