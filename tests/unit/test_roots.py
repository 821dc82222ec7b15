"""Preparing a root from each kind of source. Nothing boots."""

import bz2
import gzip
import lzma
import os
import random
import stat
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import zstandard
from click.testing import CliRunner

from osvhpc.cli.vmgr import vmgr
from osvhpc.composer.roots import sources
from osvhpc.composer.roots.mounted import Mounted
from osvhpc.core import places
from osvhpc.core.config import settings
from osvhpc.core.errors import OsvhpcError
from osvhpc.guests import view
from tests import roots
from tests.roots import tar

TREE = {
    "usr": None,
    "usr/bin": None,
    "usr/bin/solver": (0o755, b"program"),
    "usr/bin/again": ("hard", "usr/bin/solver"),
    "usr/bin-x": b"sorts between a folder and its files",
    "bin": ("link", "usr/bin"),
    "caf\udce9 \n": b"",
    "empty": None,
}
ARM = b"\x7fELF\2\1\1".ljust(18, b"\0") + b"\xb7\0"


def prepared(path, notices=None):
    return sources.named(str(path), 1 << 30, [].append if notices is None else notices.append)


def contents(root):
    def of(entry):
        if stat.S_ISLNK(entry.mode):
            return "link", root.target(entry)
        return root.open(entry).read() if stat.S_ISREG(entry.mode) else None

    return {path[1:]: of(entry) for path, entry in root.walk()}


def saved(tmp_path, data):
    (path := tmp_path / "source").write_bytes(data)
    return path


def unpacked(tmp_path, members):
    (folder := tmp_path / "folder").mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=tar(members), check=True)
    return folder


def squashed(tmp_path, members):
    return roots.squashfs(unpacked(tmp_path, members), tmp_path / "image")


def cache_files():
    return sorted(path for path in Path(places.cache()).rglob("*") if not path.is_dir())


SOURCES = {
    "folder": unpacked,
    "tar": lambda at, tree: saved(at, tar(tree)),
    "tar.gz": lambda at, tree: saved(at, gzip.compress(tar(tree))),
    "tar.xz": lambda at, tree: saved(at, lzma.compress(tar(tree))),
    "tar.bz2": lambda at, tree: saved(at, bz2.compress(tar(tree))),
    "tar.zst": lambda at, tree: saved(at, zstandard.compress(tar(tree))),
    "oci": lambda at, tree: roots.write(at, roots.oci_files([tar(tree)], pack=zstandard.compress)),
    "oci.tar": lambda at, tree: saved(at, tar(roots.oci_files([tar(tree)]))),
    "docker": lambda at, tree: saved(at, gzip.compress(tar(roots.docker_files([tar(tree)])))),
    "squashfs": squashed,
    "sif": lambda at, tree: saved(at, roots.sif(squashed(at, tree).read_bytes())),
}
FILES = [kind for kind in SOURCES if kind not in ("folder", "oci")]


@pytest.mark.parametrize("kind", SOURCES)
def test_each_kind_gives_the_same_tree_in_one_file_that_is_made_once(tmp_path, kind):
    source, notices = SOURCES[kind](tmp_path, TREE), []
    root = prepared(source, notices)
    assert contents(root) == TREE | {"usr/bin/solver": b"program", "usr/bin/again": b"program"}
    status = Mounted(root).stat("/bin/again")
    assert (status.st_mode, status.st_nlink) == (0o100755, 2)
    assert status.st_ino == root.find("/usr/bin/solver").inode
    assert [*Path(root.path).parent.glob("[!.]*")] == [Path(root.path)]
    assert prepared(source, notices).path == prepared(root.path, notices).path == root.path
    assert len(notices) == 1


def test_an_image_has_one_file_whichever_way_it_comes(tmp_path):
    layers, env = [tar(TREE)], ["A=b=c"]
    first = prepared(roots.write(tmp_path / "oci", roots.oci_files(layers, env)))
    assert prepared(saved(tmp_path, tar(roots.docker_files(layers, env)))).path == first.path
    assert first.record.environment == {"A": "b=c"}


def test_a_changed_folder_and_a_damaged_cache_are_prepared_again(tmp_path):
    prepared(folder := unpacked(tmp_path, TREE))
    (folder / "usr/bin/solver").write_bytes(b"PROGRAM")
    os.truncate(prepared(folder).path, 5000)
    assert contents(prepared(folder))["usr/bin/solver"] == b"PROGRAM"


def test_layers_whiteouts_and_links(tmp_path):
    lower = {"a/gone": b"", "a/kept": b"1", "o/old": b"", "o/deep/old": b"", "was-file": b""}
    lower |= {"was-folder/x": b"", "usr/lib/x": b"old", "lib": ("link", "/usr/lib"), "h": b"old"}
    lower |= {"h2": ("hard", "h")}
    upper = {"a/.wh.gone": b"", "o/deep/new": b"", "o/.wh..wh..opq": b"", "was-file/y": None}
    upper = {"was-file": None, **upper, "was-folder": b"", "lib/x": b"new", "h": b"new"}
    upper |= {"mine": b"", ".wh.mine": b"", "nowhere/.wh.x": b""}
    unclosed = tar({"last": b"z"})[:513]
    root = prepared(roots.write(tmp_path, roots.oci_files([tar(lower), tar(upper), b"", unclosed])))
    assert {path: what for path, what in contents(root).items() if what is not None} == {
        "a/kept": b"1",
        "o/deep/new": b"",
        "was-folder": b"",
        "usr/lib/x": b"new",
        "lib": ("link", "/usr/lib"),
        "h": b"new",
        "h2": b"old",
        "mine": b"",
        "last": b"z",
    }


def test_apptainers_variables_are_read_without_running_its_scripts(tmp_path):
    scripts = {
        "10-docker2singularity.sh": b'#!/bin/sh\nexport PATH="/d"\nexport A="${A:-"a b"}"\n',
        "90-environment.sh": b"export PATH=/opt/bin:$PATH # ours\nB='b'\nC=1\nexport B\n",
        "91-environment.sh": b"export D=1\n. /opt/setup.sh\n",
        "99-base.sh": b"if true; then PS1=x; fi\n",
    }
    tree = {f".singularity.d/env/{name}": text for name, text in scripts.items()}
    record = prepared(saved(tmp_path, tar(tree))).record
    assert record.environment == {"PATH": "/opt/bin:/d", "A": "a b", "B": "b"}
    assert record.scripts == ["/.singularity.d/env/91-environment.sh"]


def test_a_conda_environment_keeps_its_path_and_gets_the_hosts_glibc(tmp_path):
    folder = unpacked(tmp_path, {"conda-meta": None, "bin/solver": (0o755, b"program")})
    files = Mounted(root := prepared(folder))
    assert files.isfile(f"{folder}/bin/solver")
    assert files.access("/lib64/ld-linux-x86-64.so.2", os.X_OK)
    assert root.record.environment["PATH"].startswith(f"{folder}/bin:")


def bomb():
    header = tarfile.TarInfo("zeros")
    header.size = 1 << 40
    return gzip.compress(header.tobuf(tarfile.GNU_FORMAT) + bytes(1 << 20))


def sparse_squashfs(at):
    os.truncate(unpacked(at, {"zeros": b""}) / "zeros", 1 << 30)
    return roots.squashfs(at / "folder", at / "image").read_bytes()


def with_another_layer(files):
    name = next(n for n, data in files.items() if b"ustar" in data or data[:2] == b"\x1f\x8b")
    return tar(files | {name: tar({"other": b""})})


BAD = [
    ("leaves its root", lambda _: tar({"a/../../x": b""})),
    ("leaves its root", lambda _: tar({"a": ("link", "../.."), "a/x": b""})),
    ("leaves its root", lambda at: tar({"a": ("link", str(at)), "a/x": b""})),
    ("leaves its root", lambda _: tar({"a": ("hard", "../x")})),
    ("which it lacks", lambda _: tar({"a": ("hard", "/etc/passwd")})),
    ("form a loop", lambda _: tar({"a": ("link", "a"), "a/x": b""})),
    ("is no folder", lambda _: tar({"a": b"", "a/x": b""})),
    ("200 deep", lambda _: tar({"a/" * 300: None})),
    ("not for x86-64", lambda _: tar({"usr/bin/sh": ARM})),
    ("for linux/arm64", lambda _: tar(roots.oci_files([tar(TREE)], architecture="arm64"))),
    ("for linux/s390x", lambda _: tar(roots.docker_files([tar(TREE)], architecture="s390x"))),
    ("for arm64", lambda _: roots.sif(b"hsqs", b"04")),
    ("expands past its limit of 256 MiB", lambda _: bomb()),
    ("expands past its limit of 256 MiB", sparse_squashfs),
    ("does not have that digest", lambda _: with_another_layer(roots.oci_files([tar(TREE)]))),
    ("does not have that digest", lambda _: with_another_layer(roots.docker_files([tar(TREE)]))),
    ("lacks index.json", lambda _: tar({"oci-layout": b"{}"})),
    ("holds 0 images", lambda _: tar({"manifest.json": b"[]"})),
    ("is empty", lambda _: tar({})),
    ("of no known kind", lambda _: b"<html>Not found</html>" * 99),
    ("of no known kind", lambda _: b"text\n"),
]


@pytest.mark.parametrize(("words", "make"), BAD)
def test_a_bad_image_is_refused_and_the_cache_is_unchanged(tmp_path, words, make):
    with pytest.raises(OsvhpcError, match=f"cannot be a root: .*{words}"):
        prepared(saved(tmp_path, make(tmp_path)))
    assert not cache_files()
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize("kind", FILES)
def test_a_cut_off_file_is_refused(tmp_path, kind):
    source = SOURCES[kind](tmp_path, TREE | {"data": random.Random(1).randbytes(50_000)})
    os.truncate(source, source.stat().st_size * 2 // 3)
    with pytest.raises(OsvhpcError, match="it is cut off"):
        prepared(source)
    assert not cache_files()


@pytest.mark.parametrize("kind", ["tar", "oci.tar", "sif", "prepared"])
def test_a_spoiled_file_gives_a_root_or_an_error_of_ours(tmp_path, kind):
    source = SOURCES.get(kind, SOURCES["tar"])(tmp_path, TREE)
    whole = Path(prepared(source).path if kind == "prepared" else source).read_bytes()
    used, chance, refused = [at for at, byte in enumerate(whole) if byte], random.Random(kind), 0
    for _ in range(30):
        data = bytearray(whole)
        data[chance.choice(used)] = chance.randrange(256)
        try:
            Mounted(prepared(saved(tmp_path, data))).isfile("/bin/solver")
        except OsvhpcError:
            refused += 1
    assert refused


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("kind", ["folder", "oci.tar", "sif"])
def test_100_000_files_take_under_200_mib(tmp_path, kind):
    tree = {f"usr/share/package-{n // 50}/file-number-{n}.txt": b"%d" % n for n in range(100_000)}
    script = (
        "import sys; from resource import *; from osvhpc.composer.roots import sources;"
        "count = sources.named(sys.argv[1], 1 << 30, str).count;"
        "peak = open('/proc/self/status').read().partition('VmHWM:')[2].split()[0];"
        "print(count, int(peak) + getrusage(RUSAGE_CHILDREN).ru_maxrss)"
    )
    words = [sys.executable, "-c", script, SOURCES[kind](tmp_path, tree)]
    count, kib = map(int, subprocess.check_output(words).split())
    print(f"{kind}: {kib >> 10} MiB")
    assert count == 102_003
    assert kib < 200 << 10


def test_a_site_has_a_default_root_and_a_pool(tmp_path, monkeypatch):
    site = "vm: {root: usual}\nsite: {user_images: false}\ncloud: {image_pool: pool}\n"
    sources = {f"{name}.tar": tar({name: b""}) for name in ("usual", "other", "own")}
    roots.write(tmp_path, {"site.yaml": site.encode(), **sources})
    monkeypatch.setenv("OSVHPC_SITE_CONFIG", str(tmp_path / "site.yaml"))
    monkeypatch.chdir(tmp_path)
    for name in ("usual.tar", "other.tar"):
        CliRunner().invoke(vmgr, ["add", "--root", name], catch_exceptions=False)

    def names(*flags):
        root = view.root_of(settings.load(None, flags), pytest.fail)  # the pool's need no preparing
        return root and root.names("/")

    assert (names(), names("root=other"), names("root=/")) == (["usual"], ["other"], None)
    for flag in ("root=own.tar", "root=package", "root=docker://debian"):
        with pytest.raises(OsvhpcError, match="allows only"):
            names(flag)
