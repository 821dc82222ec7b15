import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from osvhpc.composer.boot import library_cache
from osvhpc.composer.elf import closure
from osvhpc.composer.formats import osv_disk, rofs
from osvhpc.core.files import PARTIAL, Identity
from tests.unit import native
from tests.unit.rofs_reader import read_disk

COMPOSER = """
import hashlib, sys
from osvhpc.composer.boot import library_cache
from osvhpc.composer.elf import closure
plan = library_cache.plan([closure.resolve(sys.argv[1], {}, "/")], {})
print(flush=True)
sys.stdin.read()
path = library_cache.compose(plan, 1 << 30)
print(path, path.stat().st_ino, hashlib.sha256(path.read_bytes()).hexdigest())
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    library = native.library(folder / "libword.so", 'char word[] = "word-one";')
    native.program(folder / "app", "int main() {}", library, "-Wl,-rpath,$ORIGIN")
    return folder


@pytest.fixture
def app(built, tmp_path):
    return shutil.copytree(built, tmp_path.resolve() / "büro 1") / "app"


def plan(app, own_files=None):
    return library_cache.plan([closure.resolve(str(app), {}, "/")], own_files or {})


def compose(app, own_files=None, cache_size=1 << 30):
    return library_cache.compose(plan(app, own_files), cache_size)


def test_it_holds_each_member_and_an_index_of_them(app):
    tree = read_disk(compose(app, {"/own": b"ours"}).read_bytes())
    paths = {member.real_path for member in closure.resolve(str(app), {}, "/").members}
    assert {str(app), str(app.with_name("libword.so"))} < paths
    assert all(tree[library_cache.COPIES + path] == Path(path).read_bytes() for path in paths)
    rows = [os.fsdecode(row).split(" ", 4) for row in tree[library_cache.INDEX].split(b"\0")[:-1]]
    assert {row[4]: tuple(map(int, row[:4])) for row in rows} == {p: Identity.of(p) for p in paths}
    assert tree["/own"] == b"ours"


def test_it_is_written_once(app, monkeypatch):
    first = compose(app)
    monkeypatch.delattr(osv_disk, "write")
    assert compose(app) == first


def test_our_own_files_are_part_of_the_key(app):
    for content in (b"1", b"2"):
        assert read_disk(compose(app, {"/own": content}).read_bytes())["/own"] == content


@pytest.mark.parametrize("how", ["in place", "renamed over", "linked"])
def test_it_is_never_stale(app, how):
    library, other = app.with_name("libword.so"), app.with_name("other")
    assert b"word-one" in compose(app).read_bytes()
    shutil.copy2(library, other)
    native.rewrite_unnoticed(library if how == "in place" else other, b"word-one", b"word-two")
    if how == "renamed over":
        other.replace(library)
    elif how == "linked":
        library.unlink()
        library.symlink_to(other)
    assert (
        b"word-two"
        in read_disk(compose(app).read_bytes())[f"{library_cache.COPIES}{library.resolve()}"]
    )


def test_a_change_after_planning_leaves_no_image(app, home):
    planned = plan(app)
    native.rewrite_unnoticed(app.with_name("libword.so"), b"word-one", b"word-two")
    with pytest.raises(rofs.FileChangedError):
        library_cache.compose(planned, 1 << 30)
    assert [path.name for path in (home / "osvhpc/cache/images").iterdir()] == [".locks"]


def test_jobs_that_compose_at_once_share_one_whole_image(app):
    command, pipe = [sys.executable, "-c", COMPOSER, app], subprocess.PIPE
    jobs = [subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) for _ in range(4)]
    for job in jobs:
        job.stdout.readline()
    for job in jobs:
        job.stdin.close()
    answers = set()
    for job in jobs:
        with job:
            answers.add(job.stdout.read())
    assert [job.returncode for job in jobs] == [0] * 4
    (answer,) = answers
    path = compose(app)
    assert answer.startswith(f"{path} ")
    assert read_disk(path.read_bytes())[f"{library_cache.COPIES}{app}"] == app.read_bytes()
    assert not list(path.parent.glob(f"{PARTIAL}*"))


def test_old_images_make_room(app):
    old = compose(app, {"/own": b"1"})
    os.utime(old, (0, 0))
    new = compose(app, {"/own": b"2"}, cache_size=1)
    assert (old.exists(), new.exists()) == (False, True)
