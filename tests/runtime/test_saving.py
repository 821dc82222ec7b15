"""What the native proxy does for saves, with the test as its guest and its agent."""

import contextlib
import fcntl
import os
import random
import signal
import socket
import struct
import subprocess
import sys
from errno import ENOENT

import pytest

from osvhpc.core.errors import OsvhpcError
from osvhpc.guests.freezer import LONGEST_LINE, Freezer
from osvhpc.job.node.launches import Past
from osvhpc.job.snapshot import rollback
from osvhpc.job.snapshot.proxies import transcripts
from osvhpc.job.snapshot.proxies.dumping import Dumper, Served
from osvhpc.job.snapshot.proxies.frozen import FrozenTree
from osvhpc.job.snapshot.proxies.loading import Loader, Successor
from osvhpc.job.state import preemption, saved_ranks, saves
from osvhpc.job.state.ledger import Ledger
from osvhpc.runtime.abi import wire
from tests.runtime.build import ENVIRONMENT
from tests.runtime.guest import HERE, Guest, Out, playing
from tests.vm.harness import empty, snapshot

BLOCKS = {"flags": wire.CALL_BLOCKS}
NAMES = [f"{folder}{name}" for folder in ("", "a/", "b/", "a/b/") for name in "abc"]


@pytest.fixture(scope="module")
def program(runtime):
    return runtime("proxy").link()


@contextlib.contextmanager
def frozen(freezer):
    tree = FrozenTree(freezer)
    try:
        tree.gather()
        yield tree
    finally:
        tree.thaw()


@pytest.fixture
def start(program):
    with contextlib.ExitStack() as stack:

        def one(folder, journal=None):
            freezer = stack.enter_context(contextlib.closing(Freezer({})))
            ours, theirs = socket.socketpair()
            ours.settimeout(60)
            with theirs:
                fds = [theirs.fileno(), *freezer.fds]
                words = map("{}={}".format, ("connection", "freeze", "transcript"), fds)
                options = {"cwd": folder, "env": ENVIRONMENT, "pass_fds": fds}
                process = stack.enter_context(subprocess.Popen([program, *words], **options))
            stack.callback((guest := Guest(ours, process)).hang_up)
            if journal:
                with frozen(freezer) as tree:
                    tree.proxies[0].order("journals", 1, str(journal / saves.JOURNAL))
            return guest, freezer

        yield one


def change_something(guest, fds, chance, links):
    name, other, fd = chance.choice(NAMES), chance.choice(NAMES), chance.choice(fds or [999])
    data = chance.randbytes(chance.randrange(1, 30))
    offset = chance.choice([0, 5, rollback.BLOCK - 3, rollback.BLOCK + 9])
    how = chance.choice([os.O_WRONLY, os.O_RDWR | os.O_TRUNC, os.O_WRONLY | os.O_APPEND])
    call = chance.choice(
        [
            *[("openat", HERE, name, how | os.O_CREAT, 0o644)] * 3,
            *[("write", fd, data, len(data)), ("pwrite64", fd, data, len(data), offset)] * 2,
            *[("rename", name, other), ("unlink", name), ("mkdir", name, 0o755), ("rmdir", name)],
            *[("ftruncate", fd, offset), ("truncate", name, 2), *[("link", name, other)] * links],
            *[("symlink", other, name), ("chmod", name, 0o700), ("fchmod", fd, 0o600)],
            ("renameat2", HERE, name, HERE, other, 2),  # RENAME_EXCHANGE
        ]
    )
    if (result := guest.call(*call)) >= 0 and call[0] == "openat":
        fds.append(result)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.long) for n in range(4, 40))]
)
def test_whatever_two_proxies_do_to_files_is_undone(start, tmp_path, seed):
    chance, work, save = random.Random(seed), empty(tmp_path / "work"), empty(tmp_path / "save")
    proxies = [(*start(work), []) for _ in range(2)]

    def change(count, links=True):
        for guest, _, fds in chance.choices(proxies, k=count):
            change_something(guest, fds, chance, links)

    def state():
        times = {p: p.stat().st_mtime_ns for p in work.rglob("*") if p.is_file() > p.is_symlink()}
        return snapshot(work), times

    change(60, links=False)
    rollback.begin(save)
    for _, freezer, _ in proxies:
        with frozen(freezer) as tree:
            tree.proxies[0].order("journals", 1, str(save / saves.JOURNAL))
    before = state()
    for attempt in range(2):  # a restored job keeps the same journal
        change(60)
        assert state() != before
        originals = rollback.read(save)
        assert not list(rollback.lacking(originals))
        rollback.Rollback(tmp_path / f"aside-{attempt}").run(originals)
        assert state() == before
        proxies = [(*start(work, save), []) for _ in range(2)]


def test_appending_copies_nothing_and_what_is_cut_off_is_kept(start, tmp_path):
    (log := tmp_path / "log").write_bytes(b"before\n")
    rollback.begin(save := empty(tmp_path / "save"))
    guest, _ = start(tmp_path, save)
    assert guest.call(
        "write", guest.call("openat", HERE, "log", os.O_WRONLY | os.O_APPEND), b"a", 1
    )
    assert not list(save.glob("*/*.block"))
    rollback.Rollback(tmp_path / "aside").run(rollback.read(save))
    assert log.read_bytes() == b"before\n"
    assert (tmp_path / f"aside{log}.from-byte-7").read_bytes() == b"a"
    log.write_bytes(b"bef")
    assert list(rollback.lacking(rollback.read(save))) == [f"{log} has been cut short"]


def test_a_file_that_was_changed_by_two_of_its_names_is_refused(start, tmp_path):
    (tmp_path / "one").write_bytes(b"old")
    os.utime(tmp_path / "one", (0, 0))
    os.link(tmp_path / "one", tmp_path / "other")
    rollback.begin(save := empty(tmp_path / "save"))
    guest, _ = start(tmp_path, save)
    assert guest.call("truncate", "one", 1) == guest.call("unlink", "other") == 0
    assert "another hard link" in next(rollback.lacking(rollback.read(save)))


def test_a_journal_that_cannot_be_kept_spoils_its_save_and_not_the_job(start, tmp_path):
    rollback.begin(save := empty(tmp_path / "save"))
    (tmp_path / "file").write_bytes(b"12345")
    guest, _ = start(tmp_path, save)
    fd = guest.call("openat", HERE, "file", os.O_WRONLY)
    assert guest.call("fchmod", fd, 0o600) == 0
    (tmp_path / "file").write_bytes(b"1")  # somebody else does, so the old contents are gone
    assert guest.call("write", fd, b"x", 1) == 1
    with pytest.raises(OsvhpcError, match="could not be kept"):
        rollback.read(save)


@pytest.mark.parametrize(
    ("writes", "held"),
    [
        ([b"one\ntw", b"o"], b"two"),
        ([b"one", b"\n"], b""),
        ([b"a" * (LONGEST_LINE - 24), b"b" * 30], b"b" * 6),
    ],
    ids=["unfinished", "finished", "long"],
)
def test_the_line_that_a_launcher_may_hold_back_is_known(start, tmp_path, writes, held):
    guest, freezer = start(tmp_path)
    for data in writes:
        assert guest.call("write", 2, data, len(data)) == len(data)
    notes = transcripts.read(freezer)
    assert (notes.lines, notes.has_long_line) == ((b"", held), len(writes[0]) > 100)


@pytest.mark.parametrize(
    ("answers", "first"),
    [
        ([preemption.PREEMPTED], signal.SIGRTMAX),
        ([preemption.ENDING], signal.SIGTERM),
        ([preemption.PREEMPTED, preemption.ENDING], signal.SIGTERM),
    ],
)
def test_only_the_sigterm_of_a_grace_time_is_kept_from_the_rank(program, tmp_path, answers, first):
    preemption.expect(ledger := Ledger(tmp_path))
    for name in answers:
        preemption.answer(ledger, name)
    with playing(program, tmp_path, f"preemption={preemption.folder_of(ledger)}") as guest:
        assert guest.call("access", ".", 0) == 0
        guest.process.send_signal(signal.SIGTERM)
        guest.process.send_signal(signal.SIGRTMAX)
        assert guest.hear(wire.MESSAGE_SIGNAL).data[:4] == struct.pack("I", first)


def is_locked(path):
    """By another process."""
    trial = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    return bool(subprocess.run([sys.executable, "-c", trial, path], capture_output=True).returncode)


def dump(freezer, folder):
    contents = {}

    def store(path, _):
        contents[name := str(len(contents))] = path.read_bytes()
        return name

    with frozen(freezer) as tree, contextlib.ExitStack() as copies:
        past = Past(str(empty(folder / "private")), "", {}, {}, {})
        dumper = Dumper([Served(1, 2, None, tree, None)], past, copies)
        dumper.take()
        (folder / "host").write_bytes(saved_ranks.encode(dumper.describe(store, 0, set())))
    return saved_ranks.read(folder / "host"), contents


@pytest.mark.parametrize("forks", [False, True])
def test_new_proxies_have_all_that_the_old_ones_had(start, tmp_path, forks):
    old, freezer = start(empty(work := tmp_path / "w\udcffrk"))
    file, gone = (old.call("openat", HERE, n, os.O_RDWR | os.O_CREAT, 0o600) for n in "fg")
    pipe, idle = (struct.unpack("2i", old.ask("pipe2", Out(8), 0).data) for _ in range(2))
    pair = struct.unpack("2i", old.ask("socketpair", 1, socket.SOCK_STREAM, 0, Out(8)).data)
    for fd in (file, gone, pipe[1], pair[0]):
        assert old.call("write", fd, b"before", 6) == 6
    lock = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 3, 0)
    assert (old.call("unlink", "g"), old.call("fcntl", file, fcntl.F_SETLK, lock)) == (0, 0)
    old.call("umask", 0o27)
    identity, child = old.ask("fstat", gone, Out(wire.STAT_SIZE)).data[:16], 7 * forks
    assert not forks or old.call(wire.CALL_FORK, child, 1) > 0
    waiting = old.send("read", idle[0], Out(9), 9, trimmed=2, channel=child, **BLOCKS)
    assert old.call("mkdir", "inner", 0o700, channel=child) == old.call("chdir", "inner") == 0
    host, contents = dump(freezer, tmp_path)
    old.hang_up()
    old.process.wait()

    new, freezer = start(tmp_path)
    new._tag, new._calling, new._answering = old._tag, old._calling, old._answering
    with frozen(freezer) as tree, contextlib.ExitStack() as copies:
        loader = Loader(host, [Successor(host.trees[0], tree, None)], copies)
        loader.prepare()
        loader.load(lambda path, _, name: path.write_bytes(contents[name]))
    assert is_locked(work / "f")
    assert new.call("write", idle[1], b"late", 4) == 4
    assert new.hear(wire.MESSAGE_REPLY, waiting).data == b"late"
    for fd in (pipe[0], pair[1]):
        assert new.ask("read", fd, Out(9), 9, trimmed=2).data == b"before"
    assert new.ask("pread64", gone, Out(9), 9, 0, trimmed=2).data == b"before"
    assert new.ask("fstat", gone, Out(wire.STAT_SIZE)).data[:16] == identity
    assert (new.call("write", file, b"1", 1), new.call("write", file, b"2", 1, channel=child)) == (
        1,
        1,
    )
    assert (work / "f").read_bytes() == b"before12"
    assert (new.call("umask", 0), new.call("access", "inner", 0)) == (0o27, -ENOENT)
    assert not forks or new.call("access", "inner", 0, channel=child) == 0
