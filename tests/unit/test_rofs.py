import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.composer.formats import osv_disk, rofs
from osvhpc.core.errors import OsvhpcError
from osvhpc.core.files import Identity
from tests.unit.rofs_reader import FOLDER, Symlink, read_disk, read_rofs

names = (
    st.text(st.characters(codec="utf-8", exclude_characters="/\0"), min_size=1, max_size=6)
    | st.sampled_from(["a b", "計算", "x" * 255, os.fsdecode(b"\xe9")])
).filter(lambda name: name not in (".", ".."))
leaves = (
    st.binary(max_size=20)
    | st.sampled_from([511, 512, 513, 4096]).map(lambda size: b"\xa5" * size)
    | st.builds(Symlink, names | names.map("/../{}".format))
)
nodes = st.recursive(leaves, lambda inner: st.dictionaries(names, inner, max_size=4), max_leaves=8)
trees = st.dictionaries(names, nodes, max_size=4)


def flat(tree, prefix=""):
    paths = {}
    for name, node in tree.items():
        path = f"{prefix}/{name}"
        paths |= {path: FOLDER, **flat(node, path)} if isinstance(node, dict) else {path: node}
    return paths


def as_entry(node):
    if isinstance(node, Symlink):
        return rofs.Link(node.target)
    return node if isinstance(node, bytes) else rofs.Folder()


@pytest.fixture
def written(tmp_path):
    def write(entries):
        with (tmp_path / "rofs").open("wb") as out:
            size = rofs.write(entries, out)
        data = (tmp_path / "rofs").read_bytes()
        assert size == len(data)
        return data

    return write


@given(trees)
def test_every_tree_reads_back_and_order_does_not_matter(written, tree):
    entries = {path: as_entry(node) for path, node in flat(tree).items()}
    data = written(entries)
    assert read_rofs(data) == flat(tree)
    assert written(dict(reversed(entries.items()))) == data


def test_parent_folders_are_implied(written):
    assert read_rofs(written({"a//b/c": b""})) == {"/a": FOLDER, "/a/b": FOLDER, "/a/b/c": b""}


@pytest.mark.parametrize("size", [0, 1, 512, 100_000])
def test_a_copy_equals_its_bytes(written, tmp_path, size):
    source, content = tmp_path / "source", os.urandom(size)
    source.write_bytes(content)
    around = {"/a": b"before", "/z": b"after"}
    copy = rofs.Copy(str(source), Identity.of(source))
    assert written(around | {"/m": copy}) == written(around | {"/m": content})


@pytest.mark.parametrize("new", [b"", b"other", b"much longer"])
def test_a_file_that_changed_since_the_plan_is_refused(written, tmp_path, new):
    source = tmp_path / "source"
    source.write_bytes(b"first")
    copy = rofs.Copy(str(source), Identity.of(source))
    copy.identity.settle()
    source.write_bytes(new)
    with pytest.raises(rofs.FileChangedError):
        written({"/a": copy})


@pytest.mark.parametrize("path", ["/a/../b", "/./a", "/a\0", "/" + "é" * 128])
def test_impossible_paths(written, path):
    with pytest.raises(OsvhpcError, match="cannot be a path"):
        written({path: b""})


@pytest.mark.parametrize(
    "entries",
    [
        {"/a": b"", "/a/b": b""},
        {"/a": rofs.Link("x"), "/a/b": b""},
        {"/a": b"", "a": b""},
        {"/a": b"", "/a/": rofs.Folder()},
    ],
)
def test_clashing_paths(written, entries):
    for ordered in (entries, dict(reversed(entries.items()))):
        with pytest.raises(OsvhpcError, match="clashes"):
            written(ordered)


def test_a_disk_holds_what_osv_needs_to_boot(tmp_path):
    osv_disk.write({"/etc/motd": b"hello"}, tmp_path / "disk")
    tree = read_disk((tmp_path / "disk").read_bytes())
    assert [tree[path] for path in ("/dev", "/proc", "/sys", "/tmp")] == [FOLDER] * 4
    assert tree["/etc/fstab"].startswith(b"/dev/vblk0.1 / rofs ")
    assert tree["/etc/motd"] == b"hello"


@pytest.mark.parametrize(
    "entries",
    [{"/a": rofs.Link(text)} for text in ("", "a\0b", "x" * 4096, "x" * 70000)] + [{"/": b"text"}],
    ids=["empty", "nul", "long", "longer", "root"],
)
def test_what_osv_could_not_read_is_refused(written, entries):
    with pytest.raises(OsvhpcError, match=r"image"):
        written(entries)


def test_a_file_that_has_vanished_is_named(written, tmp_path):
    (source := tmp_path / "source").write_text("text")
    copy = rofs.Copy(str(source), Identity.of(source))
    source.unlink()
    with pytest.raises(rofs.FileChangedError, match="source"):
        written({"/a": copy})
