import gzip
import os
import subprocess
import tarfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.mpm import archive_reader
from osvhpc.packages.mpm.archive_reader import BadArchiveError
from osvhpc.packages.mpm.manifest import silent
from osvhpc.packages.store import importer, package_store
from tests.unit.packages.making import link, member, mpm, put, snapshot, tar, unpacked


@pytest.fixture
def take(tmp_path):
    def run(data):
        (path := tmp_path / "given.mpm").write_bytes(data)
        return importer.add_archive(path, "import", silent)

    return run


@pytest.mark.parametrize("make", [tar, mpm])
def test_what_capstan_writes_is_unpacked(take, make):
    long = "d/" + "é" * 120
    kept = take(
        make(
            member("no/parents", b"1"),
            member("./metadata.json", b"2"),
            member(long, b"3"),
            member("/hard", kind=tarfile.LNKTYPE, target="no/parents"),
            link("/dangling", "nowhere"),
            link("/absolute", "/etc/passwd"),
            link("/lib", "usr/lib"),
            member("/lib/a.so", b"4"),
            more="homepage: elsewhere",
        )
    )
    names = ("no/parents", "metadata.json", long, "hard", "usr/lib/a.so")
    assert [(kept.root / name).read_text() for name in names] == ["1", "2", "3", "1", "4"]
    assert os.readlink(kept.root / "absolute") == "/etc/passwd"
    assert package_store.current("foreign") == [kept]


WHOLE = mpm(member("a", bytes(range(256)) * 40))
HOSTILE = {
    "path": (mpm(member("../a")), "leads out"),
    "inner path": (mpm(member("/a/../../b")), "leads out"),
    "link": (mpm(link("a/b", "../../c")), "leads out"),
    "links together": (mpm(link("b", "a/.."), link("a", ".")), "leads out"),
    "through a link": (mpm(link("a", ".."), member("a/b")), "leads out"),
    "through an absolute link": (mpm(link("a", "/absent"), member("a/b")), "leads out"),
    "through a loop": (mpm(link("a", "a"), member("a/b")), "loop"),
    "over a link": (mpm(link("a", "/absent"), member("a")), "both a link and a file"),
    "link over a folder": (mpm(member("a/b"), link("a", "/absent")), "both a folder and a link"),
    "under a file": (mpm(member("a"), member("a/b")), "both a folder and a file"),
    "hard link": (mpm(member("a", kind=tarfile.LNKTYPE, target="/absent")), "leads out"),
    "linked metadata": (mpm(link("meta/run.yaml", "/absent")), "wrong kind"),
    "device": (mpm(member("a", kind=tarfile.CHRTYPE)), "not a plain file"),
    "long name": (mpm(member("a" * 256)), "too long"),
    "deep": (mpm(member("a/" * 64 + "a")), "more than 64 levels"),
    "bomb": (mpm(member("a", size=1 << 30)), "expands past its limit of 256 MiB"),
    "header bomb": (mpm(member("a", kind=tarfile.XHDTYPE, size=1 << 30)), "header is too long"),
    "endless headers": (mpm(member("a", kind=tarfile.XHDTYPE) * 100), "header is too long"),
    "large metadata": (mpm(member("meta/run.yaml", size=2 << 20)), "larger than 1 MiB"),
    "cut": (WHOLE[:-60], "cut off"),
    "cut checksum": (WHOLE[:-4], "cut off"),
    "wrong checksum": (WHOLE[:-8] + bytes(4) + WHOLE[-4:], "damaged"),
    "cut between members": (tar(member("a"))[:-1024], "cut off"),
    "two archives": (tar() + tar(), "after its end"),
    "empty": (b"", "cut off"),
    "error page": (b"<!DOCTYPE html><title>Not Found</title>", "a web page"),
    "no manifest": (gzip.compress(member("a") + bytes(1024)), "no meta/package.yaml"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_a_bad_archive_is_refused_with_the_store_unchanged(take, case):
    data, reason = HOSTILE[case]
    take(mpm())
    before = snapshot()
    with pytest.raises(BadArchiveError, match=reason):
        take(data)
    assert snapshot() == before


def test_entries_and_hard_links_count_towards_the_limits(take, monkeypatch):
    monkeypatch.setattr(archive_reader, "MAX_ENTRIES", 20)
    monkeypatch.setattr(archive_reader, "MAX_BYTES", 1 << 20)
    with pytest.raises(BadArchiveError, match="more than 20 entries"):
        take(mpm(member("a") * 30))
    copies = (member(f"{n}", kind=tarfile.LNKTYPE, target="a") for n in range(9))
    with pytest.raises(BadArchiveError, match="expands past"):
        take(mpm(member("a", bytes(200_000)), *copies))


@given(st.integers(0, 3000), st.binary(min_size=1, max_size=4))
def test_damage_gives_a_package_or_a_refusal(tmp_path, at, junk):
    data = tar(member("é" * 60, b"x"))
    (path := tmp_path / "a.mpm").write_bytes(data[:at] + junk + data[at + len(junk) :])
    try:
        assert archive_reader.examine(path, "a.mpm", silent).files
    except OsvhpcError as error:
        message = error.message
    else:
        return
    assert message.startswith("a.mpm")


_names = st.text("aé 名\n'*\udcff", min_size=1, max_size=40)
_leaves = st.none() | st.text("ab", max_size=3) | st.sampled_from([Path("/a/b"), Path("x" * 150)])


@settings(max_examples=25)
@given(st.dictionaries(st.tuples(_names, _names).map("/".join), _leaves, max_size=5))
def test_any_tree_reads_back(folder, files):
    def contents(root):
        found = {str(path.relative_to(root)): each for path, each in snapshot(root).items()}
        return {path: each for path, each in found.items() if not path.startswith("meta")}

    root = folder("app", files=files)
    assert contents(put(root).root) == contents(root)


def test_equal_contents_give_equal_bytes(cli, folder):
    one = folder("app", "1", files={"a": "1", "d/b": "2"})
    other = folder("app", "1", files={"d/b": "2", "a": "1"})
    os.utime(other / "a", (0, 0))
    (other / "d/b").chmod(0o600)
    for root in (one, other, other):
        cli("package", "build", root)
    assert (one / "app.mpm").read_bytes() == (other / "app.mpm").read_bytes()


def test_building_leaves_out_what_is_ignored(cli, folder):
    names = ("a.o", "metadata.json", "logs/1", ".git/HEAD", "mpm-pkg/a", "meta/README.md", "go")
    root = folder("app", files=dict.fromkeys(names, "") | {".capstanignore": "*.o\n/logs/*\n/meta"})
    (root / "go").chmod(0o700)
    os.mkfifo(root / "pipe")
    cli("package", "build", root, "-o", root / "out.mpm")
    assert "pipe' is left out" in cli("package", "build", root, "-o", root / "out.mpm").output
    expected = ["go", "logs", "meta", "meta/README.md", "meta/package.yaml", "metadata.json"]
    assert list(unpacked((root / "out.mpm").read_bytes())) == expected
    listing = subprocess.check_output(["tar", "tvf", root / "out.mpm"], text=True)
    assert listing.startswith("-rwxr-xr-x 0/0")


def test_a_link_out_of_a_folder_is_refused(cli, folder):
    root = folder("app", files={"d/data": Path("../../elsewhere")})
    with pytest.raises(OsvhpcError, match="leads out of the package"):
        cli("package", "build", root)
    assert not list(root.glob("*.mpm"))
