"""Importing, listing and choosing kernels."""

import errno
import fcntl
import hashlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.packages.kernels import osv_import, osv_kernels
from tests.unit import native, releases
from tests.unit.releases import BOOTSTRAP, DISK_HEAD, ELF, LIBRARIES, kept, packed, tar

FORMAT_1 = """{
 "format": 1,
 "version": "v0.57.0",
 "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
 "size": 3
}
"""


@pytest.fixture
def folder(tmp_path_factory):
    def make(files):
        root = tmp_path_factory.mktemp("osv")
        for name, content in files.items():
            if content is not None:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(content)
        return root

    return make


@pytest.fixture
def add(folder):
    def add(version="v0.57.0", name=None, changes=None):
        return osv_import.import_folder(folder(releases.assets(version) | (changes or {})), name)

    return add


@pytest.fixture
def record(home):
    """A stored kernel named old, in format 1."""
    root = home / "osvhpc/store/kernels/old"
    (root / "bootstrap").mkdir(parents=True)
    (root / "bootstrap/libvdso.so").write_bytes(b"vdso")
    (root / "loader.elf").write_bytes(b"abc")
    (root / "kernel.json").write_text(FORMAT_1)
    return root / "kernel.json"


def bootstrap(kernel):
    return {name: path.read_bytes() for name, path in kernel.bootstrap_files().items()}


def test_a_release(add):
    kernel = add()
    assert (kernel.name, kernel.version) == ("v0.57.0", "v0.57.0")
    assert kernel.elf.read_bytes() == releases.kernel()
    assert kernel.sha256 == hashlib.sha256(releases.kernel()).hexdigest()
    assert (kernel.folder / osv_kernels.DISK_HEAD).read_bytes() == releases.BOOT_SECTOR
    assert bootstrap(kernel) == LIBRARIES
    assert osv_kernels.stored() == [kernel]


def test_a_release_that_a_browser_unpacked(add):
    plain = {ELF: None, ELF[:-3]: releases.kernel(), BOOTSTRAP: tar(LIBRARIES), DISK_HEAD: None}
    kernel = add(changes=plain)
    assert (kernel.elf.read_bytes(), bootstrap(kernel)) == (releases.kernel(), LIBRARIES)


@pytest.mark.parametrize("build", ["build/release.x64", "build/last", "."])
def test_a_built_tree(cli, folder, build):
    files = {"/loader-stripped.elf": releases.kernel("v0.57.0-391-g0e34e4dc"), **LIBRARIES}
    tree = folder({build + name: content for name, content in files.items()})
    assert cli("kernel", "import", tree, "--name", "master").stdout == "stored kernel master\n"
    kernel = osv_kernels.choose("master")
    assert (kernel.version, bootstrap(kernel)) == ("v0.57.0-391-g0e34e4dc", LIBRARIES)


def test_folders_with_no_kernel(folder):
    root = folder({"README": b""})
    for path, reason in [(root, "holds no OSv kernel"), (root / "README", "is not a folder")]:
        with pytest.raises(OsvhpcError, match=reason):
            osv_import.import_folder(path)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: releases.PAGE, "not a whole ELF"),
        (lambda: releases.kernel()[:-200], "not a whole ELF|cut off"),
        (lambda: native.foreign(releases.kernel()), "not for x86-64"),
        (lambda: releases.kernel("unknown"), "no OSv version"),
        (lambda: releases.kernel(symbol="other"), "hides the symbols"),
    ],
)
def test_what_is_not_a_kernel(add, home, make, reason):
    with pytest.raises(osv_import.NotAKernelError, match=reason):
        add(changes={ELF: packed(make())})
    assert kept(home) == []


BAD_BOOTSTRAPS = {
    "absent": None,
    "empty": b"",
    "a web page": releases.PAGE,
    "another package": tar({"/other": b""}),
    "climbs out": tar(LIBRARIES | {"../../x": b""}),
    "a file as a folder": tar(LIBRARIES | {"/libvdso.so/x": b""}),
    "a folder as a file": tar(LIBRARIES | {"/a/b": b"", "/a": b""}),
    "a long name": tar(LIBRARIES | {"x" * 300: b""}),
    "cut between members": tar(LIBRARIES)[:1024],
    "cut in its last bytes": packed(tar(LIBRARIES))[:-4],
    "a wrong checksum": packed(tar(LIBRARIES))[:-8] + bytes(8),
}


@pytest.mark.parametrize("kind", BAD_BOOTSTRAPS)
def test_bad_bootstrap_packages(add, home, kind):
    with pytest.raises(OsvhpcError, match=BOOTSTRAP):
        add(changes={BOOTSTRAP: BAD_BOOTSTRAPS[kind]})
    assert kept(home) == []


def test_links_in_the_bootstrap_package_lead_nowhere(add, tmp_path):
    kernel = add(changes={BOOTSTRAP: tar(LIBRARIES | {"out": str(tmp_path), "./out/x": b"x"})})
    assert bootstrap(kernel) == LIBRARIES | {"/out/x": b"x"}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", [ELF, BOOTSTRAP])
def test_expansion_is_bounded(add, monkeypatch, name):
    monkeypatch.setattr(osv_import, "LARGEST_FILE", 1 << 20)
    with pytest.raises(OsvhpcError, match="expands past 1 MiB"):
        add(changes={name: packed(bytes(2 << 20))})


@settings(max_examples=60)
@given(st.sampled_from([ELF, BOOTSTRAP]), st.integers(-900, 1600), st.binary(max_size=8))
def test_damaged_files_give_a_kernel_or_an_error(add, home, name, at, junk):
    data = releases.kernel() if name == ELF else tar(LIBRARIES)
    data = data[:at] + (junk and junk + data[at:][len(junk) :])
    try:
        sound = add(changes={name: packed(data)}).version == "v0.57.0"
    except OsvhpcError as error:
        sound = name in error.message and error.hint
    assert sound
    assert kept(home) in ([], ["v0.57.0"])


@pytest.mark.parametrize("name", ["", "../x", ".lock", "a b", "x" * 101])
def test_bad_names(add, home, name):
    with pytest.raises(UsageError, match="cannot name a kernel"):
        add(name=name)
    assert kept(home) == []


def test_an_import_replaces_its_namesake_unless_it_fails(add, home):
    add("v0.57.0", "mine")
    second = add("v0.58.0", "mine")
    with pytest.raises(OsvhpcError):
        add("v0.59.0", "mine", {ELF: b""})
    assert (osv_kernels.stored(), kept(home)) == ([second], ["mine"])


def test_an_abandoned_import_is_cleared_only_under_the_lock(add, home, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "no locks")

    (home / "osvhpc/store/kernels/.partial-other").mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", no_locks)
        add()
    assert kept(home) == [".partial-other", "v0.57.0"]
    add()
    assert kept(home) == ["v0.57.0"]


def test_the_newest_comes_first(add):
    order = ["v1.0.0", "v0.100.0", "v0.57.0-391-g0e34e4dc", "v0.57.0-40-g99999999", "v0.57.0"]
    for version in sorted(order):
        add(version)
    assert [kernel.name for kernel in osv_kernels.stored()] == order
    assert osv_kernels.choose(None).name == order[0]


def test_an_empty_store(cli):
    assert osv_kernels.choose(None) is None
    assert "kernel pull" in cli("kernel", "list").output
    assert json.loads(cli("kernel", "list", "--json").stdout) == []
    with pytest.raises(OsvhpcError, match="no kernel is named x") as caught:
        osv_kernels.choose("x")
    assert "kernel pull" in caught.value.hint


def test_the_list_marks_the_kernel_in_use(cli, add, monkeypatch):
    old, _ = add("v0.57.0"), add("v0.58.0")
    lines = cli("kernel", "list").stdout.splitlines()
    assert [line[:9] for line in lines] == ["* v0.58.0", "  v0.57.0"]
    monkeypatch.setenv("OSVHPC_KERNEL", old.name)
    rows = json.loads(cli("kernel", "list", "--json").stdout)
    assert rows[0]["default"] is False
    assert rows[1] == {"name": old.name, "version": old.name, "sha256": old.sha256, "default": True}


def test_a_format_1_record_opens(record):
    (record.parent.parent / "notes.txt").write_text("a stray file")
    kernel = osv_kernels.choose(None)
    assert (kernel.name, kernel.version) == ("old", "v0.57.0")
    assert kernel.sha256 == hashlib.sha256(kernel.elf.read_bytes()).hexdigest()
    assert bootstrap(kernel) == {"/libvdso.so": b"vdso"}


def test_a_newer_record_asks_for_an_upgrade(record):
    record.write_text('{"format": 2}')
    with pytest.raises(OsvhpcError, match="newer osvhpc") as caught:
        osv_kernels.choose("old")
    assert "upgrade" in caught.value.hint


@pytest.mark.parametrize(
    "text",
    [
        *("", "[]", "{}", "[" * 100_000),
        FORMAT_1.replace('"v0.57.0"', "57"),
        FORMAT_1.replace('"size": 3', '"size": 4'),
        FORMAT_1.replace('"format": 1', '"format": 0'),
    ],
    ids=range(7),
)
def test_a_damaged_record(record, text):
    record.write_text(text)
    with pytest.raises(OsvhpcError, match="is damaged"):
        osv_kernels.choose(None)


@given(
    st.sampled_from(["format", "version", "sha256", "size"]),
    st.none() | st.integers() | st.floats() | st.text() | st.lists(st.integers()),
)
def test_any_value_in_a_record_can_be_listed(cli, record, key, value):
    record.write_text(json.dumps(json.loads(FORMAT_1) | {key: value}))
    assert "old" in cli("kernel", "list").output


def test_a_damaged_kernel_hides_no_other_and_can_be_replaced(cli, add, record):
    record.unlink()
    good = add()
    output = cli("kernel", "list").output
    assert "old is damaged" in output
    assert good.sha256[:12] in output
    assert osv_kernels.choose(good.name) == good
    assert add(name="old") in osv_kernels.stored()
