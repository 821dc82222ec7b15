"""The native proxy under sanitizers, with the test as its guest."""

import fcntl
import os
import random
import select
import signal
import struct
import subprocess
from errno import EBADF, EFAULT, EINTR, EINVAL, ENOPROTOOPT, ENOSYS, ENOTTY

import pytest

from osvhpc.runtime.abi import wire
from tests.runtime.guest import HERE, Out, playing, record

PAGE = 4096
BLOCKS = {"flags": wire.CALL_BLOCKS}


@pytest.fixture(scope="module")
def program(runtime):
    return runtime("proxy").link()


@pytest.fixture
def guest(program, tmp_path):
    with playing(program, tmp_path) as found:
        yield found
    assert found.process.returncode == 0


def create(guest, name="file", flags=os.O_RDWR, **options):
    return guest.call("openat", HERE, name, flags | os.O_CREAT, 0o600, **options)


def pipe(guest):
    return struct.unpack("2i", guest.ask("pipe2", Out(8), 0).data)


def test_a_file_is_written_and_read(guest, tmp_path):
    fd = create(guest)
    assert guest.call("write", fd, b"hello", 5) == 5
    assert guest.ask("pread64", fd, Out(99), 99, 1, trimmed=2).data == b"ello"
    assert (guest.call(wire.CALL_CLOSE, fd), guest.call(wire.CALL_CLOSE, fd)) == (0, -EBADF)
    assert (tmp_path / "file").read_bytes() == b"hello"


def test_buffers_are_aligned_for_direct_io(guest):
    if (fd := create(guest, flags=os.O_RDWR | os.O_DIRECT)) == -EINVAL:
        pytest.skip("this file system has no O_DIRECT")
    assert guest.call("write", fd, b"x" * PAGE, PAGE) == PAGE
    assert guest.ask("pread64", fd, Out(PAGE), PAGE, 0).data == b"x" * PAGE


def test_calls_may_arrive_in_any_pieces(guest):
    fd = create(guest)
    for byte in record("write", fd, b"abc", 3, tag=77):
        guest.connection.sendall(bytes([byte]))
    assert guest.hear(wire.MESSAGE_REPLY, 77).value == 3


def test_readiness_comes_before_the_reply_of_the_call_that_changed_it(guest):
    source, sink = pipe(guest)
    guest.call(wire.CALL_WATCH, source, select.POLLIN)
    guest.call("write", sink, b"x", 1, **BLOCKS)
    guest.call("read", source, Out(1), 1, **BLOCKS)
    assert [each.value & 0xFFFF for each in guest.heard] == [0, select.POLLIN, 0]


def test_a_call_that_waits_holds_up_no_other_and_can_be_cancelled(guest):
    source, sink = pipe(guest)
    first, second = (guest.send("read", source, Out(1), 1, **BLOCKS) for _ in range(2))
    guest.send(wire.CALL_CANCEL, first)
    assert guest.hear(wire.MESSAGE_REPLY, first).value == -EINTR
    assert guest.call("write", sink, b"x", 1) == 1
    assert guest.hear(wire.MESSAGE_REPLY, second).data == b"x"


def test_opening_a_named_pipe_waits_on_the_side(guest, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = guest.send("openat", HERE, "pipe", os.O_RDONLY)
    assert guest.call("openat", HERE, "pipe", os.O_WRONLY) > 0
    assert guest.hear(wire.MESSAGE_REPLY, reader).value > 0


def test_a_write_that_waits_after_all_is_finished_on_the_side(program, tmp_path):
    """A terminal says that it is writable when it has room for only part of a write."""
    ours, theirs = os.openpty()
    subprocess.run(["stty", "raw"], stdin=theirs, check=True)
    data = random.Random(0).randbytes(40 * 4000)
    with playing(program, tmp_path, stdout=theirs) as guest, open(ours, "rb", 0) as terminal:
        seen = b""
        for start in range(0, len(data), 4000):
            tag = guest.send("write", 1, data[start : start + 4000], 4000, **BLOCKS)
            assert guest.call("getppid") == os.getpid()
            while tag not in [each.subject for each in guest.heard] and len(seen) < start + 4000:
                seen += terminal.read(PAGE)
            assert guest.hear(wire.MESSAGE_REPLY, tag).value == 4000
        while len(seen) < len(data):
            seen += terminal.read(PAGE)
    os.close(theirs)
    assert seen == data


def test_a_streak_of_writes_that_fills_its_pipe_holds_up_no_other_call(guest):
    source, sink = pipe(guest)
    pages = [
        bytes([n]) * PAGE for n in range(guest.call("fcntl", sink, fcntl.F_GETPIPE_SZ) // PAGE + 1)
    ]
    *fitting, last = (guest.send("write", sink, page, PAGE, **BLOCKS) for page in pages)
    assert [guest.hear(wire.MESSAGE_REPLY, tag).value for tag in fitting] == [PAGE] * len(fitting)
    assert [guest.ask("read", source, Out(PAGE), PAGE, **BLOCKS).data for _ in pages] == pages
    assert guest.hear(wire.MESSAGE_REPLY, last).value == PAGE


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGSTKFLT, 33, signal.SIGRTMAX])
def test_signals_go_to_the_guest(guest, number):
    guest.call("getppid")
    guest.process.send_signal(number)
    assert guest.hear(wire.MESSAGE_SIGNAL).data[:4] == struct.pack("I", number)


@pytest.mark.parametrize(("status", "code"), [(7 << 8, 7), (signal.SIGSEGV, -signal.SIGSEGV)])
def test_it_ends_as_the_rank_did(program, tmp_path, status, code):
    with playing(program, tmp_path) as guest:
        guest.call(wire.CALL_EXIT, status)
    assert guest.process.returncode == code


def test_only_the_runs_of_a_mapped_file_change(guest, tmp_path):
    rng, wanted, runs, data, at = random.Random(0), bytearray(b"." * 5 * PAGE), b"", b"", PAGE
    (tmp_path / "file").write_bytes(wanted)
    for _ in range(2500):
        skip, new = rng.randint(0, 3), rng.randbytes(rng.randint(1, 3))
        wanted[at + skip : at + skip + len(new)] = new
        runs, data = runs + wire.STORE_RUN.pack(skip, len(new)), data + new
        at += skip + len(new)
    fd = create(guest, flags=os.O_RDWR | os.O_APPEND)
    assert guest.call(wire.CALL_STORE, fd, runs, data, PAGE, 2500) == 0
    assert (tmp_path / "file").read_bytes() == wanted


def test_a_truncated_file_does_not_grow_again(guest, tmp_path):
    (tmp_path / "file").write_bytes(b"." * PAGE)
    runs = wire.STORE_RUN.pack(0, 1) + wire.STORE_RUN.pack(2 * PAGE, 1)
    assert guest.call(wire.CALL_STORE, create(guest), runs, b"ab", 0, 2) == 0
    assert (tmp_path / "file").read_bytes() == b"a" + b"." * (PAGE - 1)


def test_a_number_never_becomes_a_pointer(guest, tmp_path):
    """The sanitized proxy is at a fixed address, so this one is readable."""
    fd = create(guest)
    assert guest.call("write", fd, 0x400000, 4) == -EFAULT
    assert (tmp_path / "file").read_bytes() == b""


def test_the_proxys_own_descriptors_are_out_of_reach(guest):
    guest.call("getppid")
    own = [fd for fd in map(int, os.listdir(f"/proc/{guest.process.pid}/fd")) if fd > 2]
    assert len(own) >= 3
    for fd in own:
        assert guest.call("fstat", fd, Out(144)) == guest.call(wire.CALL_CLOSE, fd) == -EBADF


REFUSED = {
    "a call that is not the host's": (ENOSYS, "mmap", 0, PAGE),
    "a size beyond its buffer": (EINVAL, "read", 0, Out(8), 9),
    "a structure cut short": (EINVAL, "fstat", 0, Out(143)),
    "a length beyond its buffer": (EINVAL, "getsockname", 0, Out(4), Out(4, b"\5\0\0\0")),
    "a buffer for a number": (EINVAL, "umask", b"x"),
    "an unknown ioctl": (ENOTTY, "ioctl", 0, 0x5412, b"x"),
    "an unknown fcntl": (EINVAL, "fcntl", 0, 1035, 0x400000),
    "an unknown prctl": (EINVAL, "prctl", 15, 0x400000),
    "a socket filter, with its pointer": (ENOPROTOOPT, "setsockopt", 0, 1, 26, bytes(16), 16),
    "runs without their data": (EINVAL, wire.CALL_STORE, 0, wire.STORE_RUN.pack(0, 9), b"x", 0, 1),
    "more names than results": (EINVAL, wire.CALL_STAT_NAMES, HERE, b"a\0b\0", Out(144)),
    "memory that is not shared": (EINVAL, wire.CALL_READ_BOUNCE, 0, 0, 1, -1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_unsound_call_is_refused(guest, name):
    error, *call = REFUSED[name]
    assert guest.call(*call) == -error


def test_a_call_past_the_limit_ends_the_proxy_with_a_message(program, tmp_path):
    with playing(program, tmp_path, stderr=subprocess.PIPE) as guest:
        guest.send("read", 0, Out(wire.WIRE_MAX_BUFFER + 1))
        assert b"the guest sent nonsense" in guest.process.communicate()[1]
    assert guest.process.returncode == 125


def test_a_forked_proxy_inherits_and_then_goes_its_own_way(guest, tmp_path):
    (tmp_path / "below").mkdir()
    fd = create(guest)
    child = guest.call(wire.CALL_FORK, 5)
    assert guest.call(wire.CALL_FORK, 6, channel=5) > 0
    assert guest.call("getppid", channel=6) == child
    assert guest.call("chdir", "below", channel=5) == 0
    for channel in (5, 0, 6):
        assert guest.ask("write", fd, b"%d" % channel, 1, channel=channel).channel == channel
        create(guest, f"from {channel}", channel=channel)
    assert (tmp_path / "file").read_bytes() == b"506"
    assert os.listdir(tmp_path / "below") == ["from 5"]


def test_a_forked_proxys_locks_are_gone_when_its_exit_returns(guest, tmp_path):
    guest.call(wire.CALL_FORK, 1)
    assert guest.call("flock", create(guest, channel=1), fcntl.LOCK_EX, channel=1) == 0
    assert guest.call(wire.CALL_EXIT, 0, channel=1) == 0
    assert guest.call("flock", create(guest), fcntl.LOCK_EX | fcntl.LOCK_NB) == 0
    assert guest.hear(wire.MESSAGE_GONE).subject == 1
    assert not [each for each in guest.heard if each.kind == wire.MESSAGE_SIGNAL]


def test_a_stopped_or_killed_proxy_harms_no_other(guest):
    fd = create(guest)
    child = guest.call(wire.CALL_FORK, 1)
    os.kill(child, signal.SIGSTOP)
    for _ in range(8):
        guest.send("write", fd, bytes(wire.WIRE_MAX_DATA), wire.WIRE_MAX_DATA, channel=1)
    assert guest.call("write", fd, b"x", 1) == 1
    os.kill(child, signal.SIGKILL)
    assert guest.hear(wire.MESSAGE_GONE).subject == 1
    assert guest.call("lseek", fd, 0, os.SEEK_END) == 1


def test_a_forked_proxy_outlives_its_parent_but_not_the_guest(program, tmp_path):
    with playing(program, tmp_path, stdout=subprocess.PIPE) as guest:
        guest.call(wire.CALL_FORK, 1)
        guest.call(wire.CALL_EXIT, 0)
        assert guest.process.wait() == 0
        assert guest.call("write", 1, b"still here", 10, channel=1) == 10
    with guest.process.stdout as output:
        assert output.read() == b"still here"
