"""The cache, and the file operations beneath it."""

import errno
import fcntl
import os
import time

import pytest

from osvhpc.core import cache, files

HOUR = 3600


def making(text):
    return lambda path: path.write_text(text)


def refusing(number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    return refuse


def aged(path, hours, size=100):
    path.write_bytes(bytes(size))
    os.utime(path, (time.time() - hours * HOUR,) * 2)


def test_a_file_is_made_once_for_each_kind_and_key():
    asked = [("a", 1), ("a", 1), ("a", "1"), ("b", 1), ("a", "\udce9")]
    paths = [cache.cached(*each, making(str(n))) for n, each in enumerate(asked)]
    assert [path.read_text() for path in paths] == ["0", "0", "2", "3", "4"]


def test_a_failure_leaves_nothing():
    def fail(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("a", 1, fail)
    assert os.listdir(cache.entry("a", 1).parent) == [".locks"]
    assert cache.cached("a", 1, making("whole")).read_text() == "whole"


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES])
def test_a_read_only_cache_still_serves(monkeypatch, number):
    cache.cached("a", 1, making("kept"))
    monkeypatch.setattr(os, "utime", refusing(number))
    assert cache.cached("a", 1, making("new")).read_text() == "kept"


def test_a_file_system_without_locks_still_serves(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refusing(errno.ENOLCK))
    assert cache.cached("a", 1, making("made")).read_text() == "made"


def test_the_least_recently_used_goes_first():
    used, unused = (cache.cached("a", key, making("\0" * 100)) for key in (1, 2))
    aged(used, 3)
    aged(unused, 2)
    cache.cached("a", 1, making(""))
    new = cache.cached("a", 3, making("x" * 100), limit=200)
    assert (used.exists(), unused.exists(), new.exists()) == (True, False, True)


@pytest.mark.parametrize(("limit", "kept"), [(300, "012"), (299, "01"), (100, "0"), (0, "0")])
def test_pruning_keeps_the_limit_and_what_was_just_used(tmp_path, limit, kept):
    for hours in range(3):
        aged(tmp_path / str(hours), hours)
    cache.prune(tmp_path, limit)
    assert sorted(os.listdir(tmp_path)) == list(kept)


def test_pruning_takes_abandoned_files_and_leaves_what_is_not_its_own(tmp_path):
    aged(tmp_path / f"{files.PARTIAL}abandoned", 2)
    aged(tmp_path / f"{files.PARTIAL}growing", 0.5)
    (tmp_path / "folder").mkdir()
    os.utime(tmp_path / "folder", (0, 0))
    (tmp_path / "link").symlink_to("link")
    cache.prune(tmp_path, 0)
    cache.prune(tmp_path / "absent", 0)
    assert sorted(os.listdir(tmp_path)) == [f"{files.PARTIAL}growing", "folder", "link"]


def test_a_file_is_replaced_in_one_step(tmp_path):
    path = tmp_path / "new/file"
    files.write_text(path, "é\udce9")
    with files.replacing(path) as partial:
        partial.write_text("second")
        assert path.read_bytes() == b"\xc3\xa9\xe9"
    assert (path.read_text(), os.listdir(path.parent)) == ("second", ["file"])


def test_a_lock_excludes_others_until_its_block_ends(tmp_path):
    with (tmp_path / "lock").open("a") as other:
        with files.locked(tmp_path / "lock") as held:
            assert held
            with pytest.raises(BlockingIOError):
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize(
    ("changed", "pauses"),
    [(99.5, []), (100.49, [0.01]), (100, [0.52]), (9000.5, [0.02])],
    ids=["old", "fresh", "whole-second stamps", "the server's clock is ahead"],
)
def test_settling_outlasts_the_time_stamp(monkeypatch, changed, pauses):
    slept = []
    monkeypatch.setattr(time, "time_ns", lambda: 100_500_000_000)
    monkeypatch.setattr(time, "sleep", slept.append)
    files.Identity(1, 1, 0, round(changed * 1e9)).settle()
    assert slept == pytest.approx(pauses)
