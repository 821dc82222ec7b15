from pathlib import Path

import pytest

from osvhpc.packages.mpm.manifest import silent
from osvhpc.packages.resolve import tree_merge
from tests.unit.packages.making import resolve


def merged(root):
    """A file's text, a link's target as a Path, or None for a folder."""
    return {
        path: item.source.read_text() if item.source else item.target and Path(item.target)
        for path, item in tree_merge.merge(resolve(root), silent).items()
    }


def test_a_folder_gives_all_but_its_metadata_and_what_is_ignored(folder):
    files = {"metadata.json": "m", "d/meta/a": "", "l": Path("/etc"), "x.o": "", "bin/go": "#!"}
    root = folder("top", files=files | {".capstanignore": "/*.o"})
    (root / "bin/go").chmod(0o755)
    items = tree_merge.merge(resolve(root), silent)
    assert set(items) == {"/metadata.json", "/d", "/d/meta", "/d/meta/a", "/l", "/bin", "/bin/go"}
    assert items["/bin/go"] == tree_merge.Item("file", root / "bin/go", None, True, "top")
    assert items["/l"] == tree_merge.Item("link", None, "/etc", False, "top")
    assert tree_merge.locate(items, "/l/passwd") is None


def test_a_diamond_keeps_the_override(stored):
    stored("base", files={"a": "base"})
    stored("left", require=["base"], files={"a": "left"})
    stored("right", require=["base"])
    assert merged(["left", "right"]) == merged(["right", "left"]) == {"/a": "left"}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": "1"}, {"a": "2"}),
        ({"a": "1"}, {"a": Path("b")}),
        ({"a": "1"}, {"a/b": ""}),
        ({"a/b": ""}, {"a": "1"}),
    ],
)
def test_unrelated_packages_clash_with_both_chains(stored, folder, one, other):
    stored("one", "1", files=one)
    stored("mid", "1", ["one"])
    stored("other", "2", files=other)
    with pytest.raises(tree_merge.ClashError, match="'/a' differs") as raised:
        merged(folder("top", require=["mid", "other"]))
    assert "from top -> mid 1 -> one 1\n" in raised.value.message
    assert raised.value.message.endswith("from top -> other 2")


def test_equal_files_do_not_clash_and_the_top_settles_those_that_differ(stored, folder):
    stored("one", files={"same": "s", "a": "1"})
    stored("other", files={"same": "s", "a": "2"})
    top = folder("top", require=["one", "other"], files={"a": "3"})
    assert merged(top) == {"/same": "s", "/a": "3"}


def test_overriding_one_of_two_equal_files_is_a_clash(stored):
    stored("one", files={"a": "1"})
    stored("other", files={"a": "1"})
    stored("child", require=["other"], files={"a": "2"})
    with pytest.raises(tree_merge.ClashError, match="from one\n"):
        merged(["one", "child"])


@pytest.mark.parametrize("order", [["merged", "plain"], ["plain", "merged"]])
@pytest.mark.parametrize("target", ["usr/lib", "/usr/lib"])
def test_paths_pass_through_linked_folders_in_either_order(stored, order, target):
    stored("merged", files={"lib": Path(target), "usr/lib/c.so": "c"})
    stored("plain", files={"lib/d/a.so": "a"})
    folders = dict.fromkeys(["/usr", "/usr/lib", "/usr/lib/d"])
    files = {"/usr/lib/c.so": "c", "/usr/lib/d/a.so": "a"}
    assert merged(order) == folders | files | {"/lib": Path(target)}


def test_an_override_may_change_the_kind(stored, folder):
    stored("base", files={"a/b": "", "c": "", "e": Path("f"), "f": "kept"})
    top = folder("top", require=["base"], files={"a": "file", "c/d": "1", "e/g": "2"})
    expected = {"/a": "file", "/c": None, "/c/d": "1", "/e": None, "/e/g": "2", "/f": "kept"}
    assert merged(top) == expected
