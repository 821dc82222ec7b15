"""Finding, importing and unpacking kernels for the built-in guest."""

import contextlib
import gzip
import json
import lzma
import struct
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.composer.boot import linux_boot
from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.kernels import linux_import, linux_kernels

MODULES = {
    "drivers/virtio/virtio_pci.ko": "virtio-ring",
    "drivers/virtio/virtio_ring.ko": "",
    "drivers/char/virtio_console.ko": "virtio_ring",
    "net/9p/9pnet_virtio.ko": "virtio_ring",
    "fs/9p/9p.ko": "",
    "sound/snd.ko": "",
}
ELF = b"\x7fELF" + bytes(20) + b"\x04\0\0\0\x08\0\0\0\x12\0\0\0Xen\0"


def tree(root, version="6.1.0-9-amd64", without=(), lib="lib"):
    (root / "boot").mkdir(parents=True, exist_ok=True)
    (root / f"boot/vmlinuz-{version}").write_text(version)
    for name, depends in MODULES.items():
        if not name.endswith(without):
            path = root / lib / "modules" / version / "kernel" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"\0depends={depends}\0")
    return root


def package(root):
    (root / "DEBIAN").mkdir(0o755)
    fields = "Package: kernel\nVersion: 1\nArchitecture: amd64\nMaintainer: a\nDescription: b\n"
    (root / "DEBIAN/control").write_text(fields)
    subprocess.run(["dpkg-deb", "-b", root], check=True, capture_output=True)
    return root.with_suffix(".deb")


def bz_image(payload):
    head = bytearray(1024)
    head[0x1F1], head[0x202:0x206] = 1, b"HdrS"
    struct.pack_into("<II", head, 0x248, 0, len(payload))
    return bytes(head) + payload


def test_the_newest_fit_kernel_is_chosen(tmp_path):
    tree(tmp_path, "6.1.0-9-amd64")
    tree(tmp_path, "6.1.0-10-amd64", lib="usr/lib")
    tree(tmp_path, "6.2.0-1-cloud-amd64", without="9p.ko")
    assert linux_kernels.choose(str(tmp_path)).version == "6.1.0-10-amd64"
    named = tmp_path / "boot/vmlinuz-6.1.0-9-amd64"
    assert linux_kernels.choose(str(named)).image == named


def test_a_driver_may_be_built_in(tmp_path):
    tree(tmp_path, "6", without="9p.ko")
    with pytest.raises(OsvhpcError, match="lacks 9p"):
        linux_kernels.choose(str(tmp_path))
    (tmp_path / "lib/modules/6/modules.builtin").write_text("kernel/fs/9p/9p.ko\n")
    assert linux_kernels.choose(str(tmp_path)).version == "6"


def test_a_setting_that_names_nothing(tmp_path):
    with pytest.raises(OsvhpcError, match=r"linux_kernel setting.*cannot be read"):
        linux_kernels.choose(str(tmp_path / "absent"))


def test_modules_follow_those_that_they_need(tmp_path):
    kernel = linux_kernels.choose(str(tree(tmp_path)))
    names = sorted(linux_boot.modules(kernel, ["virtio_pci", "virtio_console"]))
    assert [name.partition("-")[2] for name in names] == [
        *("virtio_ring.ko", "virtio_pci.ko", "virtio_console.ko")
    ]


def test_import_keeps_what_a_guest_can_use(tmp_path, cli):
    deb = package(tree(tmp_path / "kernel"))
    for _ in range(2):
        assert cli("linux", "import", deb).stdout == "stored Linux 6.1.0-9-amd64\n"
    (kernel,) = linux_kernels.stored()
    kept = {path.name for path in kernel.modules.rglob("*.ko")}
    assert kept == {name.rpartition("/")[2] for name in MODULES} - {"snd.ko"}
    row = {"version": kernel.version, "origin": "store", "path": str(kernel.image), "problem": None}
    assert row in json.loads(cli("linux", "list", "--json").stdout)


def test_import_refuses_an_unfit_or_cut_off_package(tmp_path):
    with pytest.raises(OsvhpcError, match="lacks 9p"):
        linux_import.import_packages([package(tree(tmp_path / "cloud", without="9p.ko"))])
    deb = package(tree(tmp_path / "kernel"))
    deb.write_bytes(deb.read_bytes()[:-100])
    with pytest.raises(OsvhpcError, match="not a whole Debian package"):
        linux_import.import_packages([deb])
    assert linux_kernels.stored() == []


@pytest.mark.parametrize(("text", "words"), [("{", "damaged"), ('{"format": 99}', "newer osvhpc")])
def test_a_record_that_cannot_be_believed(tmp_path, text, words):
    kernel = linux_import.import_packages([package(tree(tmp_path / "kernel"))])
    (kernel.image.parents[1] / linux_kernels.RECORD).write_text(text)
    with pytest.raises(OsvhpcError, match=words):
        linux_kernels.stored()


@pytest.mark.parametrize("words", [["pull"], ["build-image", "image.qcow2"]], ids=lambda w: w[0])
def test_offline_nothing_is_fetched(cli, words):
    with pytest.raises(OsvhpcError, match="OSVHPC_OFFLINE"):
        cli("linux", *words)


def test_a_kernel_is_unpacked_only_if_qemu_can_start_it():
    assert linux_boot.unpack_kernel(bz_image(gzip.compress(ELF))) == ELF
    assert linux_boot.unpack_kernel(bz_image(lzma.compress(ELF) + bytes(4))) == ELF
    without_note = bz_image(gzip.compress(ELF[:10]))
    assert linux_boot.unpack_kernel(without_note) == without_note


@given(st.integers(0, 1100), st.binary(max_size=4))
def test_a_damaged_kernel_never_gives_a_traceback(tmp_path_factory, place, noise):
    whole = bz_image(lzma.compress(ELF) + bytes(4))
    image = whole[:place] + (noise and noise + whole[place + len(noise) :])
    kernel = linux_kernels.choose(str(tree(tmp_path_factory.mktemp("tree"))))
    kernel.image.write_bytes(image)
    with contextlib.suppress(OsvhpcError):
        assert linux_boot.kernel_file(kernel).read_bytes() in (ELF, image)
