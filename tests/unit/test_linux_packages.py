"""Kernels from .rpm and .deb packages in each distribution's layout, and from dnf."""

import contextlib
import json
import lzma
import subprocess
import sys

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from osvhpc.composer.boot import linux_boot
from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.kernels import distro_archives, linux_import, linux_kernels

EL8, EL9 = "4.18.0-553.8.1.el8_10.x86_64", "5.14.0-427.5.1.el9_4.x86_64"
CORE = {"vmlinuz": b"kernel", "modules.builtin": b"kernel/drivers/virtio/virtio_pci.ko\n"}
DRIVERS = {
    "drivers/char/virtio_console.ko": "",
    "drivers/net/virtio_net.ko": "net_failover",
    "drivers/net/net_failover.ko": "failover",
    "net/core/failover.ko": "",
    "fs/fuse/fuse.ko": "",
}
SPEC = """\
Name: {name}
Version: {version}
Release: {release}
Summary: Part of a kernel
License: none
AutoReqProv: no
%global __os_install_post %nil
%global _binary_payload {payload}
%description
%install
cp -a {tree}/. %buildroot
%files
/lib
"""
# Answers as dnf does, from the packages in a folder.
DNF = """\
import pathlib, shutil, sys
verb, *words = [word for word in sys.argv[1:] if not word.startswith("-")]
print("Not root, Subscription Management repositories not updated")
for path in sorted(pathlib.Path({folder!r}).glob("*.rpm"), reverse=True):
    name, rest = path.stem.rsplit("-", 2)[0], "-".join(path.stem.rsplit("-", 2)[1:])
    if {{f"{{name}}-0:{{rest}}", f"{{name}}.x86_64"}} & set(words):
        shutil.copy(path, ".") if verb == "download" else print(f"{{name}}-0:{{rest}}")
        if "--latest-limit=1" in sys.argv:
            break
"""


def modules(suffix=".xz", pack=lzma.compress):
    return {
        f"kernel/{name}{suffix}": pack(f"\0depends={depends}\0".encode())
        for name, depends in DRIVERS.items()
    }


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def rpm(folder, name, uname, files, payload):
    version, release = uname.removesuffix(".x86_64").split("-")
    fill((tree := folder / f"{name}-{uname}") / "lib/modules" / uname, files)
    (tree / "lib/modules" / uname / "build").symlink_to("/usr/src/kernels")
    fields = {"name": name, "version": version, "release": release, "payload": payload}
    (spec := folder / "package.spec").write_text(SPEC.format(tree=tree, **fields))
    places = {"_topdir": folder / "top", "_dbpath": folder / "db", "_rpmdir": folder}
    places["_rpmfilename"] = f"{tree.name}.rpm"
    macros = [f"--define={macro} {value}" for macro, value in places.items()]
    subprocess.run(["rpmbuild", "-bb", *macros, spec], check=True, capture_output=True)
    return folder / f"{tree.name}.rpm"


def deb(root, files, compression):
    fields = b"Package: kernel\nVersion: 1\nArchitecture: amd64\nMaintainer: a\nDescription: b\n"
    fill(root, files | {"DEBIAN/control": fields})
    (root / "DEBIAN").chmod(0o755)
    subprocess.run(["dpkg-deb", f"-Z{compression}", "-b", root], check=True, capture_output=True)
    return root.with_suffix(".deb")


@pytest.fixture(scope="module")
def rhel(tmp_path_factory):
    """RHEL 8 has its drivers in kernel-core, and RHEL 9 in kernel-modules-core."""
    folder, others = tmp_path_factory.mktemp("rpms"), {"kernel/sound/snd.ko.xz": b"sound"}
    eight = {"kernel-core": CORE | modules(), "kernel-modules": others}
    nine = {"kernel-core": CORE, "kernel-modules-core": modules(), "kernel-modules": others}
    return {
        EL8: [rpm(folder, name, EL8, files, "w2.xzdio") for name, files in eight.items()],
        EL9: [rpm(folder, name, EL9, files, "w3.zstdio") for name, files in nine.items()],
    }


def assert_whole(version):
    (kernel,) = linux_kernels.stored()
    assert (kernel.version, kernel.problem()) == (version, None)
    assert kernel.image.read_bytes() == b"kernel"
    assert (kernel.has(linux_kernels.BY_FUSE), kernel.has(linux_kernels.BY_9P)) == (True, False)
    assert not list(kernel.modules.rglob("snd*"))
    names = sorted(linux_boot.modules(kernel, ["virtio_pci", "virtio_net"]))
    assert [name.partition("-")[2] for name in names] == [
        *("failover.ko", "net_failover.ko", "virtio_net.ko")
    ]


@pytest.mark.parametrize("version", [EL8, EL9])
def test_rhels_packages_need_no_rpm(cli, rhel, version, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    assert cli("linux", "import", *rhel[version]).stdout == f"stored Linux {version}\n"
    assert_whole(version)


def test_a_missing_package_is_named(rhel):
    with pytest.raises(OsvhpcError, match=r"lacks .*fuse, virtio_console") as caught:
        linux_import.import_packages(rhel[EL9][:1])
    assert "kernel-modules-core" in caught.value.hint
    with pytest.raises(OsvhpcError, match="there is no vmlinuz"):
        linux_import.import_packages(rhel[EL9][1:])
    assert linux_kernels.stored() == []


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_ubuntus_split_packages(tmp_path, compression):

    version = "6.8.0-45-generic"
    files = modules(".zst", zstandard.compress) | {"modules.builtin": CORE["modules.builtin"]}
    files = {f"lib/modules/{version}/{name}": content for name, content in files.items()}
    image = deb(tmp_path / "image", {f"boot/vmlinuz-{version}": b"kernel"}, compression)
    linux_import.import_packages([image, deb(tmp_path / "modules", files, compression)])
    assert_whole(version)


def test_debian_13s_package(tmp_path):
    version = "6.12.43+deb13-amd64"
    files = {f"usr/lib/modules/{version}/{name}": data for name, data in (CORE | modules()).items()}
    linux_import.import_packages([deb(tmp_path / "image", files, "xz")])
    assert_whole(version)


def test_what_is_no_package_or_too_large(tmp_path, rhel, monkeypatch):
    (page := tmp_path / "kernel.rpm").write_text("<html>")
    with pytest.raises(OsvhpcError, match=r"neither a \.deb nor an \.rpm"):
        linux_import.import_packages([page])
    monkeypatch.setattr(distro_archives, "LARGEST", 10)
    for package in (rhel[EL9][0], deb(tmp_path / "image", {"boot/vmlinuz-6": bytes(99)}, "xz")):
        with pytest.raises(OsvhpcError, match="expands past"):
            linux_import.import_packages([package])


@pytest.fixture(scope="module")
def samples(rhel, tmp_path_factory):
    files = {f"lib/modules/6/{name}": data for name, data in (CORE | modules()).items()}
    debs = [deb(tmp_path_factory.mktemp("deb") / "a", files, kind) for kind in ("xz", "zstd")]
    return [rhel[EL8][0], rhel[EL9][1], *debs]


@settings(max_examples=150)
@given(st.integers(0, 3), st.integers(1, 9000), st.binary(max_size=4))
def test_a_damaged_package_gives_its_true_files_or_an_error(samples, which, back, noise):
    whole = samples[which].read_bytes()
    place = max(len(whole) - back, 0)
    damaged = samples[which].with_suffix(".damaged")
    damaged.write_bytes(whole[:place] + (noise and noise + whole[place + len(noise) :]))
    with contextlib.suppress(OsvhpcError):
        found = dict(distro_archives.files(damaged, bool))
        assert found == dict(distro_archives.files(samples[which], bool))


def test_an_installed_rhel_kernel_is_found(cli, tmp_path, monkeypatch):
    older, debug = "5.14.0-427.el9.x86_64", f"{EL9}+debug"
    for version in (older, debug, EL9):
        fill(tmp_path / "usr/lib/modules" / version, CORE | modules())
    (tmp_path / "lib").symlink_to("usr/lib")
    fill(tmp_path / "boot", {f"vmlinuz-{older}": b"kernel", "vmlinuz-0-rescue-7f3a": b"kernel"})
    monkeypatch.setenv("OSVHPC_LINUX_KERNEL", str(tmp_path))
    rows = json.loads(cli("linux", "list", "--json").stdout)
    assert [(row["version"], row["problem"]) for row in rows] == [
        (version, None) for version in (EL9, debug, older)
    ]
    assert linux_kernels.choose(rows[0]["path"]).version == EL9


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The folder that dnf offers, on a host that has no apt."""
    (folder := tmp_path / "repository").mkdir()
    fill(tmp_path, {"bin/dnf": f"#!{sys.executable}\n{DNF.format(folder=str(folder))}".encode()})
    (tmp_path / "bin/dnf").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("OSVHPC_OFFLINE")
    return folder


@pytest.mark.parametrize("offered", [[EL8], [EL8, EL9]], ids=["8", "9"])
def test_pull_takes_dnfs_newest(cli, rhel, repository, offered):
    for package in (package for version in offered for package in rhel[version]):
        (repository / package.name).symlink_to(package)
    assert cli("linux", "pull").stdout == f"stored Linux {offered[-1]}\n"
    assert_whole(offered[-1])


def test_pull_says_why_it_cannot(cli, repository):
    with pytest.raises(OsvhpcError, match="dnf knows no kernel-core"):
        cli("linux", "pull")
    (dnf := repository.with_name("bin") / "dnf").write_text("#!/bin/sh\necho no mirror >&2; exit 1")
    with pytest.raises(OsvhpcError, match="dnf failed: no mirror"):
        cli("linux", "pull")
    dnf.unlink()
    with pytest.raises(OsvhpcError, match="neither apt nor dnf"):
        cli("linux", "pull")
